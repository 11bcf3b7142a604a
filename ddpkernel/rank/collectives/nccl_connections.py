"""Waits for a rank's peers where it can be halted, whenever NCCL is about to connect to them.

NCCL connects on first use, in a wait on the host that no abort ends. It does so for a group's
communicator, for each direction between two ranks, and for collectives that are made of messages.
"""

import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from ddpkernel.protocol.snapshots import Call, Channel
from ddpkernel.rank import frames
from ddpkernel.rank.collectives.groups import COMMUNICATOR, Group, Groups
from ddpkernel.rank.collectives.op_log import OpLog, OpRecord, Waiting
from ddpkernel.rank.collectives.rendezvous import Rendezvous
from ddpkernel.rank.collectives.signatures import Schema
from ddpkernel.rank.compat import c10d, cuda

_FIRST_CALL = Call("its group's first call", "", 0)


class NcclConnections:
    def __init__(self, groups: Groups, op_log: OpLog, rendezvous: Rendezvous) -> None:
        self._groups, self._op_log, self._rendezvous = groups, op_log, rendezvous
        self._came_to: set[tuple[int, str]] = set()  # groups' first calls, each with its epoch

    def positions(self) -> dict[str, int]:
        """As in Snapshot."""
        return {key: 1 for epoch, key in list(self._came_to) if epoch == self._rendezvous.epoch}

    def meet(self, group: Group, entries: list[OpRecord]) -> None:
        batched = group.batch is not None
        needs = (_connection_for(entry, batched) for entry in entries)
        wanted = {name: size for name, size in filter(None, needs) if name not in group.connected}
        first = COMMUNICATOR not in group.connected and any(e.log.peers_key for e in entries)
        if not (wanted or first):
            return
        # What the caller will wait for can't finish behind a peer's stream that is held up.
        on_stream = cuda.on_default_stream() and c10d.caller_will_wait(sys._getframe())
        for entry in entries:
            entry.blocking, entry.holds_host, entry.on_stream = True, True, on_stream
        if first:
            self._connect(group)
        if wanted:
            self._rendezvous.meet_all({f"{group.key}/{n}": size for n, size in wanted.items()})
            group.connected.update(wanted)
        for entry in entries if batched else ():
            entry.blocking = entry.holds_host = False
            entry.on_stream = cuda.on_default_stream()

    def make_communicator(self, group: Group) -> None:
        """Before a call that needs all members for it, but is no collective on record."""
        if group.nccl and not group.aborted and COMMUNICATOR not in group.connected:
            others = tuple(member for member in group.members if member != group.rank)
            channel, now = Channel("", group.members), time.monotonic()
            site = frames.site_of(frames.cell_frame(sys._getframe()))
            with self._op_log.waits(Waiting(group.key, 1, channel, others, _FIRST_CALL, now, site)):
                self._connect(group)

    def _connect(self, group: Group) -> None:
        self._came_to.add((self._rendezvous.epoch, group.key))
        try:
            self._rendezvous.meet(f"{group.key}/{COMMUNICATOR}", len(group.members))
            self._rendezvous.run_abandonable(partial(self._groups.make_communicator, group))
        except BaseException:
            group.faulted = True  # the meeting has counted this rank, and only a repair forgets it
            raise

    def in_its_own_pair(
        self, group: Group, entry: OpRecord, schema: Schema, args: Sequence[Any]
    ) -> Sequence[Any]:
        """Where torch needs it, gives a message a backend with no other communicator to abort."""
        if not c10d.ABORTS_ONE_BY_ONE or schema.peer is None:
            return args
        pair = tuple(sorted(set(entry.log.channel.members)))
        if len(pair) != 2:
            return args
        own, name = pair.index(group.rank), f"{group.key}/{pair}"
        if pair not in group.pairs:
            arguments = {**group.arguments, "store": self._rendezvous.store(name)}
            arguments.update(
                group_size=2, group_rank=own, global_ranks_in_group=list(pair), group_name=name
            )
            made, _ = c10d.create_group(**arguments)
            c10d.unlist(made)
            group.pairs[pair] = made
            group.nccl += c10d.nccl_backends_of(made)
        changed = list(args)
        changed[schema.group], changed[schema.peer] = group.pairs[pair].boxed(), 1 - own
        return changed


def _connection_for(entry: OpRecord, batched: bool) -> tuple[str, int] | None:
    """A name for what NCCL connects on the operation's first use, and how many ranks take part."""
    channel, call = entry.log.channel, entry.origin.call
    if channel.tag is not None:
        return (f"{channel.members} {batched}", 2) if len(set(channel.members)) == 2 else None
    # Rings and trees are connected with the communicator.
    if call.op.startswith(("all_to_all", "gather", "scatter")):
        return f"{call.op} {call.details.partition('root')[2]}", len(channel.members)
    return None
