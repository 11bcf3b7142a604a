"""A small model of ranks that issue operations, to generate snapshots from."""

import zlib
from typing import NamedTuple

from ddpkernel.protocol.snapshots import (
    Call,
    Channel,
    ChannelSummary,
    GroupStatus,
    Op,
    Snapshot,
    chain,
)
from ddpkernel.protocol.verdicts import Activity


class Step(NamedTuple):
    channel: Channel
    op: str = "all_reduce"
    blocks: bool = True


def valid_programs(chance, size, length):
    """Every rank follows one global order, so nothing can deadlock."""
    groups = [tuple(range(size))]
    groups += [tuple(sorted(chance.sample(range(size), chance.randint(2, size)))) for _ in range(2)]
    programs = [[] for _ in range(size)]
    for _ in range(length):
        index = chance.randrange(len(groups))
        channel = Channel(str(index), groups[index])
        if chance.random() < 0.3:
            channel = Channel(
                str(index), tuple(chance.sample(groups[index], 2)), chance.randint(0, 1)
            )
        op = chance.choice(["all_reduce", "broadcast"])
        for rank in channel.members:
            programs[rank].append(Step(channel, op, chance.random() < 0.7))
    return programs


class Simulation:
    """With streams, as on NCCL, a rank runs ahead and its stream does the blocking."""

    def __init__(self, programs, streams=False):
        self.programs, self.streams = programs, streams
        self.issued = [[] for _ in programs]  # (step, seq)
        self.done = [set() for _ in programs]
        self.left = set()

    def started(self, rank):
        """The issued ops up to the first that blocks."""
        for index, (step, _) in enumerate(self.issued[rank]):
            if step.blocks and index not in self.done[rank]:
                return self.issued[rank][: index + 1], True
        return self.issued[rank], False

    def moves(self):
        for rank in range(len(self.programs)):
            started, blocked = self.started(rank)
            if rank not in self.left and (self.streams or not blocked):
                yield rank, None
            for index, (step, seq) in enumerate(started):
                if index not in self.done[rank] and all(
                    any((s.channel, n) == (step.channel, seq) for s, n in self.started(member)[0])
                    for member in step.channel.members
                ):
                    yield rank, index

    def advance(self, chance):
        moves = list(self.moves())
        if not moves:
            return False
        rank, index = chance.choice(moves)
        issued = self.issued[rank]
        if index is not None:
            self.done[rank].add(index)
        elif len(issued) == len(self.programs[rank]):
            self.left.add(rank)
        else:
            step = self.programs[rank][len(issued)]
            issued.append((step, 1 + sum(s.channel == step.channel for s, _ in issued)))
        return True

    def activity(self, rank):
        return Activity.LEFT if rank in self.left else Activity.RUNNING

    def snapshot(self, rank):
        ops, queued = {}, {}
        for index, (step, seq) in enumerate(self.issued[rank]):
            earlier = ops.setdefault(step.channel, [])
            call, done = Call(step.op, "", zlib.crc32(step.op.encode())), index in self.done[rank]
            digest = chain(earlier[-1].digest if earlier else 0, call.code)
            waits = {"blocking": step.blocks and not done, "awaited": self.streams and not done}
            earlier.append(Op(seq, call, None, digest, done, on_stream=self.streams, **waits))
            queued[step.channel] = queued.get(step.channel, 0) + (
                index >= len(self.started(rank)[0])
            )
        summaries = tuple(
            ChannelSummary(channel, tuple(ops[channel]), queued[channel]) for channel in ops
        )
        groups = tuple(GroupStatus(c.group, c.members, "gloo") for c in ops if c.tag is None)
        return Snapshot(summaries=summaries, groups=groups)
