"""Between Jupyter's messages and the front's own types."""

from typing import Any

from jupyter_client.jsonutil import squash_dates

from ddpkernel.front.cell.execution import Result
from ddpkernel.protocol.events import Relay


def header_of(message: dict[str, Any]) -> dict[str, Any]:
    """As plain JSON."""
    return dict(squash_dates(message.get("header", {})))


def relay_of(message: dict[str, Any]) -> Relay:
    buffers = tuple(bytes(buffer) for buffer in message["buffers"])
    parts = (message["msg_type"], message["content"], message["metadata"], buffers)
    return Relay(*parts, header_of(message))


def execute_reply(result: Result, count: int) -> dict[str, Any]:
    reply: dict[str, Any] = {"execution_count": count, "payload": result.payload}
    if result.error is None:
        return {**reply, "status": "ok", "user_expressions": result.user_expressions}
    return {**reply, "status": "error", "user_expressions": {}, **result.error._asdict()}
