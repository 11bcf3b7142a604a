"""Routes widgets' messages. One widget on the page may stand for a copy on each rank."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ddpkernel.cluster.rank_handle import RankHandle
from ddpkernel.protocol.events import Relay

# Refused, so that a reloaded page asks each widget for its state, and not one rank for all.
_WIDGET_CONTROL = "jupyter.widget.control"


@dataclass
class _Comm:
    target: str
    holders: list[RankHandle] = field(default_factory=list)
    speaker: tuple[str, int] | None = None  # a request's id, and the rank heard during it


class Comms:
    def __init__(
        self, members: Callable[[], list[RankHandle]], publish: Callable[[Relay], None]
    ) -> None:
        self._members, self._publish = members, publish
        self._comms: dict[str, _Comm] = {}

    def from_rank(self, rank: int, relay: Relay) -> None:
        member, comm_id = self._members()[rank], relay.content["comm_id"]
        comm = self._comms.get(comm_id)
        if relay.msg_type == "comm_open":
            self._comms.setdefault(comm_id, _Comm(relay.content["target_name"])).holders.append(
                member
            )
            passes = comm is None
        elif comm is None:
            passes = False
        elif relay.msg_type == "comm_close":
            comm.holders = [h for h in comm.holders if h is not member and not h.death]
            passes = not comm.holders and bool(self._comms.pop(comm_id))
        else:
            passes = _is_heard(comm, rank, relay)
        if passes:
            self._publish(relay)

    def recipients(self, relay: Relay) -> list[RankHandle]:
        """The ranks that a message from the front end is for."""
        comm_id, target = relay.content.get("comm_id", ""), relay.content.get("target_name", "")
        if relay.msg_type == "comm_open":
            first = [] if target == _WIDGET_CONTROL else self._members()[:1]
            self._comms[comm_id] = _Comm(target, first)
        holders = [h for h in self._comms.get(comm_id, _Comm("")).holders if not h.death]
        if not holders and comm_id in self._comms:
            self._publish(
                Relay("comm_close", {"comm_id": comm_id, "data": {}}, parent=relay.parent)
            )
        if not holders or relay.msg_type == "comm_close":
            self._comms.pop(comm_id, None)
        return holders

    def info(self, target: str | None) -> dict[str, Any]:
        self._comms = {i: c for i, c in self._comms.items() if any(not h.death for h in c.holders)}
        return {
            i: {"target_name": c.target}
            for i, c in self._comms.items()
            if target in (None, c.target)
        }


def _is_heard(comm: _Comm, rank: int, relay: Relay) -> bool:
    """One rank speaks for a widget in each request. A lower rank's state takes over."""
    request, data = relay.parent.get("msg_id", ""), relay.content.get("data")
    is_state = isinstance(data, dict) and data.get("method") == "update"
    if comm.speaker is None or comm.speaker[0] != request or (is_state and rank < comm.speaker[1]):
        comm.speaker = (request, rank)
    return comm.speaker[1] == rank
