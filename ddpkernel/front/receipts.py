"""Finds out when a page has dealt with all that was published before some point.

Jupyter's channels don't keep order among themselves, and nothing is acknowledged. But a client must
answer a `comm_open` for a target that it doesn't know with a `comm_close`. That comes on the shell
channel, behind every request that it sent before.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from ddpkernel.protocol.events import Relay

_TARGET = "ddpkernel.receipt"
_PATIENCE_SECONDS, _FIRST_PATIENCE_SECONDS = 15.0, 5.0


class Receipts:
    def __init__(self, publish: Callable[[Relay], None]) -> None:
        self._publish = publish
        self._answers: dict[str, bool] = {}  # whether each client does, as far as is known
        self._awaited: dict[tuple[str, str], Callable[[bool], None]] = {}  # by client and comm
        self._count = 0

    def ask(self, request: dict[str, Any], then: Callable[[bool], None]) -> None:
        """Calls `then` once, with whether the request's sender has answered."""
        client, metadata = str(request["header"].get("session")), request.get("metadata") or {}
        # Only pages name their cells. Under the extension, the host is too busy to pass it on.
        if (
            "cellId" not in metadata
            or "ddpkernel" in metadata
            or not self._answers.get(client, True)
        ):
            then(False)
            return
        self._count += 1
        key = client, f"{_TARGET}-{request['header']['msg_id']}-{self._count}"
        self._awaited[key] = then
        content = {"comm_id": key[1], "target_name": _TARGET, "data": {}}
        self._publish(Relay("comm_open", content, parent=request["header"]))
        patience = _PATIENCE_SECONDS if client in self._answers else _FIRST_PATIENCE_SECONDS
        asyncio.get_running_loop().call_later(patience, self._give_up, key)

    async def wait(self, request: dict[str, Any]) -> None:
        answered = asyncio.Event()
        self.ask(request, lambda _: answered.set())
        await answered.wait()

    def takes(self, client: str, comm_id: str) -> bool:
        """Whether that `comm_close` is a receipt. Every page that is open sends one."""
        if is_ours := comm_id.startswith(_TARGET):
            self._answers[client] = True
            if then := self._awaited.pop((client, comm_id), None):
                then(True)
        return is_ours

    def _give_up(self, key: tuple[str, str]) -> None:
        if then := self._awaited.pop(key, None):
            if not self._answers.pop(key[0], False):  # one that used to gets another chance
                self._answers[key[0]] = False
            then(False)
