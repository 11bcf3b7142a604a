"""Finds the first operation on which the members of a channel disagree."""

from collections.abc import Mapping

from ddpkernel.protocol.snapshots import Channel, ChannelSummary, Op, Snapshot
from ddpkernel.protocol.verdicts import Mismatch, Row, SizeMismatch

Summaries = Mapping[Channel, Mapping[int, ChannelSummary]]


def by_channel(snapshots: Mapping[int, Snapshot]) -> Summaries:
    summaries: dict[Channel, dict[int, ChannelSummary]] = {}
    for rank in sorted(snapshots):
        for summary in snapshots[rank].summaries:
            summaries.setdefault(summary.channel, {})[rank] = summary
    return summaries


def find_mismatch(summaries: Summaries) -> Mismatch | None:
    """The oldest one, since a mismatch on one channel can cause others."""
    found = list(filter(None, (first_mismatch(*item) for item in summaries.items())))
    return max(found, key=lambda mismatch: _age(mismatch, summaries), default=None)


def first_mismatch(channel: Channel, summaries: Mapping[int, ChannelSummary]) -> Mismatch | None:
    if not all(summary.ordered for summary in summaries.values()):
        return None
    by_seq: dict[int, dict[int, Op]] = {}
    for rank, summary in summaries.items():
        for op in summary.ops:
            by_seq.setdefault(op.seq, {})[rank] = op
    for seq, ops in sorted(by_seq.items()):
        # An op's digest is that of all before it, plus its own code: see Op.digest.
        if len({op.digest - op.call.code for op in ops.values() if op.digest is not None}) > 1:
            return Mismatch(channel, seq - 1, ())
        if len({op.call.code for op in ops.values()}) > 1:
            return Mismatch(channel, seq, _rows(ops))
        if pair := _size_mismatch(channel, ops):
            return Mismatch(channel, seq, _rows(ops), pair)
        balances = [op.balance for op in ops.values() if op.digest is not None]
        if len(balances) == len(channel.members) and sum(balances) != 0:
            return Mismatch(channel, seq - 1, ())
    return None


def _size_mismatch(channel: Channel, ops: Mapping[int, Op]) -> SizeMismatch | None:
    exchanges = {rank: op.call for rank, op in ops.items() if op.call.sends}
    members = enumerate(channel.members if exchanges else ())
    calls = [(at, rank, exchanges[rank]) for at, rank in members if rank in exchanges]
    pairs = (
        SizeMismatch(sender, receiver, out.sends[to], into.receives[source])
        for source, sender, out in calls
        for to, receiver, into in calls
        if out.sends[to] != into.receives[source]
    )
    return next(pairs, None)


def _rows(ops: Mapping[int, Op]) -> tuple[Row, ...]:
    groups: dict[object, list[int]] = {}
    for rank, op in sorted(ops.items()):
        groups.setdefault((op.call, op.site), []).append(rank)
    return tuple(Row(tuple(r), ops[r[0]].call, ops[r[0]].site) for r in groups.values())


def _age(mismatch: Mismatch, summaries: Summaries) -> float:
    ops = (op for summary in summaries[mismatch.channel].values() for op in summary.ops)
    return max((op.age for op in ops if op.seq == mismatch.seq), default=float("inf"))
