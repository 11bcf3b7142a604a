"""Decides which process groups have to be repaired after a cell."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ddpkernel.protocol.incidents import Partition
from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.repair import default_group_key
from ddpkernel.protocol.snapshots import GroupStatus, Snapshot
from ddpkernel.protocol.verdicts import Activity
from ddpkernel.recovery.diagnosis import diagnose
from ddpkernel.recovery.mismatch import by_channel, first_mismatch


class Plan(NamedTuple):
    rebuild: tuple[str, ...]  # in one order for all ranks, so that rebuilding can't deadlock
    discard: tuple[str, ...]
    lost: tuple[Ranks, ...]  # the members of discarded groups that somebody still holds
    disable: tuple[str, ...] = ()  # until all ranks are there, reach each other and have GPUs


def plan_repair(
    snapshots: Mapping[int, Snapshot],
    fresh: Collection[int],
    whole: bool = True,
    partitions: Collection[Partition] = (),
) -> Plan:
    """What to do with each group.

    `fresh` ranks stand for dead ones, and belong to no group yet. Unless the world is `whole`, some
    of them have no process either.
    """
    holders: dict[str, dict[int, GroupStatus]] = {}
    for rank, snapshot in snapshots.items():
        for group in snapshot.groups:
            holders.setdefault(group.key, {})[rank] = group
    groups = {key: next(iter(held.values())) for key, held in holders.items()}
    default = default_group_key(len(snapshots))

    broken = _out_of_step(snapshots, fresh)
    broken |= {
        key
        for key, held in holders.items()
        if any(g.aborted or g.faulted or g.bypassed for g in held.values())
    }
    broken |= {key for key, group in groups.items() if set(group.members) & set(fresh)}
    broken |= {default} if fresh else set()
    divided = {
        key
        for key, g in groups.items()
        if any(partition.divides(g.members) for partition in partitions)
    }
    lost_gpus = {rank for rank, snapshot in snapshots.items() if snapshot.gpu_error}
    divided |= {k for k, g in groups.items() if "nccl" in g.backend and lost_gpus & set(g.members)}
    broken |= divided
    # One stuck NCCL kernel can hold up any other on its GPU.
    on_nccl = {key for key, group in groups.items() if "nccl" in group.backend}
    if broken & on_nccl:
        broken |= on_nccl

    intact = {key for key, group in groups.items() if holders[key].keys() == set(group.members)}
    discard = broken - intact - {default}
    disable = (divided - discard) | (set() if whole and not partitions else {default})
    rebuild = broken - discard - disable
    return Plan(
        rebuild=tuple(sorted(rebuild, key=lambda key: (key != default, key))),
        discard=tuple(sorted(discard)),
        lost=tuple(sorted({groups[key].members for key in discard if key in groups})),
        disable=tuple(sorted(disable)),
    )


def _out_of_step(snapshots: Mapping[int, Snapshot], fresh: Collection[int]) -> set[str]:
    summaries = by_channel(snapshots)
    diagnosis = diagnose(snapshots, dict.fromkeys(snapshots, Activity.LEFT))
    stuck = [wait for wait in diagnosis.waits if wait.rank in diagnosis.stuck]
    return {wait.channel.group for wait in (*diagnosis.unmatched, *stuck)} | {
        channel.group
        for channel, members in summaries.items()
        if first_mismatch(channel, members) or set(channel.members) & set(fresh)
    }


def aborted_in_backward(snapshots: Mapping[int, Snapshot], fresh: Collection[int]) -> set[str]:
    """The keys of the groups on which a backward pass has an operation with no result."""
    found = set()
    aborted = {(rank, g.key) for rank, s in snapshots.items() for g in s.groups if g.aborted}
    for channel, summaries in by_channel(snapshots).items():
        # A fresh rank has no count, and no model that could be out of step.
        members = (rank for rank in channel.members if rank not in fresh)
        matched = min((summaries[r].count if r in summaries else 0 for r in members), default=0)
        for rank, summary in summaries.items():
            sound = min(matched, summary.count - ((rank, channel.group) in aborted))
            if any(op.backward and op.seq > sound for op in summary.ops):
                found.add(channel.group)
    return found
