"""Decides which groups and models have to be repaired after a cell."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ddpkernel.protocol.incidents import Partition
from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.repair import RankState, Replica, Shard, default_group_key
from ddpkernel.protocol.snapshots import GroupStatus
from ddpkernel.protocol.verdicts import Activity
from ddpkernel.recovery.diagnosis import diagnose
from ddpkernel.recovery.mismatch import by_channel, first_mismatch
from ddpkernel.render.labels import alike


class Plan(NamedTuple):
    rebuild: tuple[str, ...]  # in one order for all ranks, so that rebuilding can't deadlock
    discard: tuple[str, ...]
    lost: tuple[Ranks, ...]  # the members of discarded groups that somebody still holds
    reset_replicas: tuple[str, ...]
    disable: tuple[str, ...] = ()  # until all ranks are there, and reach each other


def plan_repair(
    rank_states: Mapping[int, RankState],
    fresh: Collection[int],
    whole: bool = True,
    partitions: Collection[Partition] = (),
) -> Plan:
    """`fresh` ranks stand for dead ones, and belong to no group yet. Unless the world is `whole`,
    some of them have no process either."""
    holders: dict[str, dict[int, GroupStatus]] = {}
    for rank, rank_state in rank_states.items():
        for group in rank_state.snapshot.groups:
            holders.setdefault(group.key, {})[rank] = group
    groups = {key: next(iter(held.values())) for key, held in holders.items()}
    default = default_group_key(len(rank_states))

    broken = _out_of_step(rank_states, fresh)
    broken |= {
        key for key, held in holders.items() if any(g.aborted or g.faulted for g in held.values())
    }
    broken |= {key for key, group in groups.items() if set(group.members) & set(fresh)}
    broken |= {default} if fresh else set()
    divided = {
        key
        for key, g in groups.items()
        if any(partition.divides(g.members) for partition in partitions)
    }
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
        reset_replicas=_replicas_to_reset(rank_states, fresh),
        disable=tuple(sorted(disable)),
    )


def _out_of_step(rank_states: Mapping[int, RankState], fresh: Collection[int]) -> set[str]:
    snapshots = {rank: rank_state.snapshot for rank, rank_state in rank_states.items()}
    summaries = by_channel(snapshots)
    diagnosis = diagnose(snapshots, dict.fromkeys(snapshots, Activity.LEFT))
    stuck = [wait for wait in diagnosis.waits if wait.rank in diagnosis.stuck]
    return {wait.channel.group for wait in (*diagnosis.unmatched, *stuck)} | {
        channel.group
        for channel, members in summaries.items()
        if first_mismatch(channel, members) or set(channel.members) & set(fresh)
    }


def _by_key(rank_states: Mapping[int, RankState]) -> dict[str, dict[int, Replica]]:
    models: dict[str, dict[int, Replica]] = {}
    for rank in sorted(rank_states):
        for replica in rank_states[rank].replicas:
            models.setdefault(replica.key, {})[rank] = replica
    return models


def _groups_left_in_backward(
    rank_states: Mapping[int, RankState], fresh: Collection[int]
) -> set[str]:
    """DDP counts a backward as done even if its all-reduce failed, or on NCCL never ran."""
    torn = set()
    aborted = {
        (rank, g.key) for rank, s in rank_states.items() for g in s.snapshot.groups if g.aborted
    }
    for channel, summaries in by_channel(
        {rank: s.snapshot for rank, s in rank_states.items()}
    ).items():
        # A fresh rank has no count, and no model that could be out of step.
        counts = (
            summaries[r].count if r in summaries else 0 for r in channel.members if r not in fresh
        )
        matched = min(counts, default=0)
        for rank, summary in summaries.items():
            sound = min(matched, summary.count - ((rank, channel.group) in aborted))
            if any(op.backward and op.seq > sound for op in summary.ops):
                torn.add(channel.group)
    return torn


def _replicas_to_reset(
    rank_states: Mapping[int, RankState], fresh: Collection[int]
) -> tuple[str, ...]:
    torn = _groups_left_in_backward(rank_states, fresh)
    models = _by_key(rank_states)
    ran = {key for key, replicas in models.items() if any(r.ran for r in replicas.values())}
    # An untouched model is left alone: a forward from an earlier cell may await its backward.
    return tuple(
        key
        for key, replicas in sorted(models.items())
        if any(r.torn or (r.group in torn and key in ran) for r in replicas.values())
        or len({replica.phase for replica in replicas.values()}) > 1
    )


def shards_to_reset(rank_states: Mapping[int, RankState], communicated: bool) -> tuple[str, ...]:
    """After a failure. A step that an earlier cell began, and this one left alone, can go on."""
    shards = [shard for rank_state in rank_states.values() for shard in rank_state.shards]
    touched = {shard.key for shard in shards if shard.touched}
    at_rest = {shard.key for shard in shards} - {shard.key for shard in shards if shard.mid_step}
    return tuple(
        sorted(touched | (at_rest if communicated or any(s.torn for s in shards) else set()))
    )


def discarded_steps(rank_states: Mapping[int, RankState], keys: Collection[str]) -> set[str]:
    """The names of the models, among those being reset, whose step is lost. Some have none."""
    replicas = [
        r for rank_state in rank_states.values() for r in rank_state.replicas if r.name or r.ran
    ]
    shards = [
        shard
        for rank_state in rank_states.values()
        for shard in rank_state.shards
        if shard.mid_step
    ]
    models: list[Replica | Shard] = [*replicas, *shards]
    return {model.name for model in models if model.key in keys}


def restarted(rank_states: Mapping[int, RankState], keys: Collection[str]) -> list[Replica]:
    """The named DDP models among those being reset."""
    return [
        r
        for rank_state in rank_states.values()
        for r in rank_state.replicas
        if r.name and r.key in keys
    ]


def uneven_schedules(rank_states: Mapping[int, RankState]) -> dict[str, tuple[Ranks, ...]]:
    """The optimizers and schedulers that differ, by name, with the sets of ranks that agree."""
    # One that the cell left alone may be meant to differ.
    changed = {
        name for s in rank_states.values() for name, one in s.schedules.items() if one.changed
    }
    return _uneven(
        {
            rank: {name: one.state for name, one in rank_state.schedules.items() if name in changed}
            for rank, rank_state in rank_states.items()
        }
    )


def uneven_scalers(rank_states: Mapping[int, RankState]) -> dict[str, tuple[Ranks, ...]]:
    return _uneven({rank: rank_state.scalers for rank, rank_state in rank_states.items()})


def _uneven(variables: Mapping[int, Mapping[str, str]]) -> dict[str, tuple[Ranks, ...]]:
    states: dict[str, dict[int, str]] = {}
    for rank in sorted(variables):
        for name, state in variables[rank].items():
            states.setdefault(name, {})[rank] = state
    agreeing = {name: _agreeing(by_rank) for name, by_rank in states.items()}
    return {name: sets for name, sets in agreeing.items() if len(sets) > 1}


def diverged_models(rank_states: Mapping[int, RankState]) -> dict[str, tuple[Ranks, ...]]:
    """The DDP models whose replicas differ, by name, with the sets of ranks that agree."""
    diverged = {}
    for replicas in _by_key(rank_states).values():
        agreeing = _agreeing({rank: replica.checksum for rank, replica in replicas.items()})
        name = next((replica.name for replica in replicas.values() if replica.name), None)
        # One that was replaced lingers until it is collected, and is not worth telling again.
        if len(agreeing) > 1 and (name or any(replica.changed for replica in replicas.values())):
            diverged[name or ""] = agreeing
    return diverged


def _agreeing(values: Mapping[int, object]) -> tuple[Ranks, ...]:
    return tuple(ranks for ranks, value in alike(values) if value is not None)
