"""Routes widgets' messages. One widget on the page may stand for a copy on each rank."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ddpkernel.cluster.rank_handle import RankHandle
from ddpkernel.output.widgets import Outputs, merged_outputs
from ddpkernel.protocol.events import WIDGET_CONTROL, Relay
from ddpkernel.render.report import Error

_GATHER_SECONDS = 0.2  # for the other ranks to write the same


@dataclass
class _Comm:
    target: str
    holders: list[RankHandle] = field(default_factory=list)
    speaker: tuple[str, int] | None = None  # a request's id, and the rank heard during it
    outputs: dict[int, Outputs] | None = None  # of each rank, for an Output widget
    written_for: dict[str, Any] = field(default_factory=dict)  # the request that last changed them

    def merged(self) -> Outputs:
        ranks = tuple(sorted(holder.rank for holder in self.holders))
        return merged_outputs(self.outputs or {0: []}, ranks)


class Comms:
    def __init__(
        self, members: Callable[[], list[RankHandle]], publish: Callable[[Relay], None]
    ) -> None:
        self._members, self._publish = members, publish
        self._comms: dict[str, _Comm] = {}
        self._unpublished: set[str] = set()  # Output widgets that have changed

    def from_rank(self, rank: int, relay: Relay) -> None:
        member, comm_id = self._members()[rank], relay.content["comm_id"]
        comm = self._comms.get(comm_id)
        if relay.msg_type == "comm_open":
            self._comms.setdefault(comm_id, _Comm(relay.content["target_name"])).holders.append(
                member
            )
            passes = comm is None
            if (state := _state(relay)).get("_model_name") == "OutputModel":
                opened = self._comms[comm_id]
                opened.outputs = {**(opened.outputs or {}), rank: state.get("outputs", [])}
        elif comm is None:
            passes = False
        elif relay.msg_type == "comm_close":
            comm.holders = [h for h in comm.holders if h is not member and not h.death]
            passes = not comm.holders and bool(self._comms.pop(comm_id))
        elif comm.outputs is not None and "outputs" in (state := _state(relay)):
            comm.outputs[rank], comm.written_for = state["outputs"], relay.parent
            if not self._unpublished:
                asyncio.get_running_loop().call_later(_GATHER_SECONDS, self.flush)
            self._unpublished.add(comm_id)
            if passes := len(state) > 1 and _is_heard(comm, rank, relay):
                state["outputs"] = comm.merged()
        else:
            passes = _is_heard(comm, rank, relay)
        if passes:
            self._publish(relay)

    def flush(self) -> None:
        changed, self._unpublished = self._unpublished, set()
        for comm_id in changed & self._comms.keys():
            self._publish_outputs(comm_id, [])

    def show_error(self, error: Error, parent: dict[str, Any]) -> bool:
        """Whether an Output widget was written to for that request, and now shows the error."""
        for comm_id, comm in reversed(self._comms.items()):
            if parent and comm.written_for.get("msg_id") == parent.get("msg_id"):
                self._publish_outputs(comm_id, [{"output_type": "error", **error._asdict()}])
                return True
        return False

    def _publish_outputs(self, comm_id: str, more: Outputs) -> None:
        comm = self._comms[comm_id]
        data = {"method": "update", "state": {"outputs": comm.merged() + more}, "buffer_paths": []}
        self._publish(
            Relay("comm_msg", {"comm_id": comm_id, "data": data}, parent=comm.written_for)
        )

    def recipients(self, relay: Relay) -> list[RankHandle]:
        """The ranks that a message from the front end is for."""
        comm_id, target = relay.content.get("comm_id", ""), relay.content.get("target_name", "")
        if relay.msg_type == "comm_open":
            first = [] if target == WIDGET_CONTROL else self._members()[:1]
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


def _state(relay: Relay) -> dict[str, Any]:
    data = relay.content.get("data")
    state = data.get("state") if isinstance(data, dict) else None
    return state if isinstance(state, dict) else {}


def _is_heard(comm: _Comm, rank: int, relay: Relay) -> bool:
    """One rank speaks for a widget in each request. A lower rank's state takes over."""
    request, data = relay.parent.get("msg_id", ""), relay.content.get("data")
    is_state = isinstance(data, dict) and data.get("method") == "update"
    if comm.speaker is None or comm.speaker[0] != request or (is_state and rank < comm.speaker[1]):
        comm.speaker = (request, rank)
    return comm.speaker[1] == rank
