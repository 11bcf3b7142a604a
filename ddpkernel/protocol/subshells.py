"""Running code on a thread beside a rank's cell, as a subshell does."""

from typing import Any

from msgspec import Struct

from ddpkernel.protocol.events import Relay
from ddpkernel.protocol.execute import Failure


class RunInSubshell(Struct, frozen=True):
    """Start a thread. It emits SubshellOutput events, and then its Outcome in a SubshellEnded."""

    token: str
    code: str = ""
    count: int = 0
    parent: dict[str, Any] = {}  # the header of the front end's request
    show_result: bool = True
    user_expressions: dict[str, str] = {}
    message: Relay | None = None  # a comm's, or a question about code, to serve in its place


class Outcome(Struct, frozen=True):
    failure: Failure | None = None
    reply: dict[str, Any] = {}  # the answer to a question, or the user expressions
    payload: list[dict[str, Any]] = []


class StopSubshell(Struct, frozen=True):
    token: str
