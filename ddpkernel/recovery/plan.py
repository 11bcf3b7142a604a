"""Decides which groups and models have to be mended after a cell."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ddpkernel.protocol.incidents import Rift
from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.requests import Replica, Shard, Survey, home_group
from ddpkernel.protocol.snapshots import Group
from ddpkernel.protocol.verdicts import Activity
from ddpkernel.recovery.diagnosis import diagnose
from ddpkernel.recovery.mismatch import by_channel, first_mismatch
from ddpkernel.render.labels import alike


class Plan(NamedTuple):
    rebuild: tuple[str, ...]  # in one order for all ranks, so that rebuilding can't deadlock
    retire: tuple[str, ...]
    lost: tuple[Ranks, ...]  # the members of retired groups that somebody still holds
    reset_replicas: tuple[str, ...]
    suspend: tuple[str, ...] = ()  # to stay cut until all ranks are there, and reach each other


def plan_repair(
    surveys: Mapping[int, Survey],
    fresh: Collection[int],
    whole: bool = True,
    rifts: Collection[Rift] = (),
) -> Plan:
    """`fresh` ranks stand for dead ones, and belong to no group yet. Unless the world is `whole`,
    some of them have no process either."""
    holders: dict[str, dict[int, Group]] = {}
    for rank, survey in surveys.items():
        for group in survey.snapshot.groups:
            holders.setdefault(group.key, {})[rank] = group
    groups = {key: next(iter(held.values())) for key, held in holders.items()}
    home = home_group(len(surveys))

    broken = _out_of_step(surveys, fresh)
    broken |= {
        key for key, held in holders.items() if any(g.cut or g.faulted for g in held.values())
    }
    broken |= {key for key, group in groups.items() if set(group.members) & set(fresh)}
    broken |= {home} if fresh else set()
    divided = {key for key, g in groups.items() if any(rift.divides(g.members) for rift in rifts)}
    broken |= divided
    # One stuck NCCL kernel can hold up any other on its GPU.
    on_nccl = {key for key, group in groups.items() if "nccl" in group.backend}
    if broken & on_nccl:
        broken |= on_nccl

    intact = {key for key, group in groups.items() if holders[key].keys() == set(group.members)}
    retire = broken - intact - {home}
    suspend = (divided - retire) | (set() if whole and not rifts else {home})
    rebuild = broken - retire - suspend
    return Plan(
        rebuild=tuple(sorted(rebuild, key=lambda key: (key != home, key))),
        retire=tuple(sorted(retire)),
        lost=tuple(sorted({groups[key].members for key in retire if key in groups})),
        reset_replicas=_replicas_to_reset(surveys, fresh),
        suspend=tuple(sorted(suspend)),
    )


def _out_of_step(surveys: Mapping[int, Survey], fresh: Collection[int]) -> set[str]:
    snapshots = {rank: survey.snapshot for rank, survey in surveys.items()}
    tallies = by_channel(snapshots)
    diagnosis = diagnose(snapshots, dict.fromkeys(snapshots, Activity.LEFT))
    stuck = [wait for wait in diagnosis.waits if wait.rank in diagnosis.stuck]
    return {wait.channel.group for wait in (*diagnosis.unmatched, *stuck)} | {
        channel.group
        for channel, members in tallies.items()
        if first_mismatch(channel, members) or set(channel.members) & set(fresh)
    }


def _by_key(surveys: Mapping[int, Survey]) -> dict[str, dict[int, Replica]]:
    models: dict[str, dict[int, Replica]] = {}
    for rank in sorted(surveys):
        for replica in surveys[rank].replicas:
            models.setdefault(replica.key, {})[rank] = replica
    return models


def _groups_left_in_backward(surveys: Mapping[int, Survey], fresh: Collection[int]) -> set[str]:
    """DDP counts a backward as done even if its all-reduce failed, or on NCCL never ran."""
    torn = set()
    cut = {(rank, g.key) for rank, s in surveys.items() for g in s.snapshot.groups if g.cut}
    for channel, tallies in by_channel({rank: s.snapshot for rank, s in surveys.items()}).items():
        # A fresh rank has no count, and no model that could be out of step.
        counts = (
            tallies[r].count if r in tallies else 0 for r in channel.members if r not in fresh
        )
        matched = min(counts, default=0)
        for rank, tally in tallies.items():
            sound = min(matched, tally.count - ((rank, channel.group) in cut))
            if any(op.backward and op.seq > sound for op in tally.ops):
                torn.add(channel.group)
    return torn


def _replicas_to_reset(surveys: Mapping[int, Survey], fresh: Collection[int]) -> tuple[str, ...]:
    torn = _groups_left_in_backward(surveys, fresh)
    models = _by_key(surveys)
    ran = {key for key, replicas in models.items() if any(r.ran for r in replicas.values())}
    # An untouched model is left alone: a forward from an earlier cell may await its backward.
    return tuple(
        key
        for key, replicas in sorted(models.items())
        if any(r.torn or (r.group in torn and key in ran) for r in replicas.values())
        or len({replica.phase for replica in replicas.values()}) > 1
    )


def shards_to_reset(surveys: Mapping[int, Survey], communicated: bool) -> tuple[str, ...]:
    """After a failure. A step that an earlier cell began, and this one left alone, can go on."""
    shards = [shard for survey in surveys.values() for shard in survey.shards]
    touched = {shard.key for shard in shards if shard.touched}
    at_rest = {shard.key for shard in shards} - {shard.key for shard in shards if shard.half_done}
    return tuple(
        sorted(touched | (at_rest if communicated or any(s.torn for s in shards) else set()))
    )


def discarded_steps(surveys: Mapping[int, Survey], keys: Collection[str]) -> set[str]:
    """The names of the models, among those being reset, whose step is lost. Some have none."""
    replicas = [r for survey in surveys.values() for r in survey.replicas if r.name or r.ran]
    shards = [shard for survey in surveys.values() for shard in survey.shards if shard.half_done]
    models: list[Replica | Shard] = [*replicas, *shards]
    return {model.name for model in models if model.key in keys}


def restarted(surveys: Mapping[int, Survey], keys: Collection[str]) -> list[Replica]:
    """The named DDP models among those being reset."""
    return [r for survey in surveys.values() for r in survey.replicas if r.name and r.key in keys]


def uneven_schedules(surveys: Mapping[int, Survey]) -> dict[str, tuple[Ranks, ...]]:
    """The optimizers and schedulers that differ, by name, with the sets of ranks that agree."""
    # One that the cell left alone may be meant to differ.
    changed = {name for s in surveys.values() for name, one in s.schedules.items() if one.changed}
    return _uneven(
        {
            rank: {name: one.state for name, one in survey.schedules.items() if name in changed}
            for rank, survey in surveys.items()
        }
    )


def uneven_scalers(surveys: Mapping[int, Survey]) -> dict[str, tuple[Ranks, ...]]:
    return _uneven({rank: survey.scalers for rank, survey in surveys.items()})


def _uneven(variables: Mapping[int, Mapping[str, str]]) -> dict[str, tuple[Ranks, ...]]:
    states: dict[str, dict[int, str]] = {}
    for rank in sorted(variables):
        for name, state in variables[rank].items():
            states.setdefault(name, {})[rank] = state
    agreeing = {name: _agreeing(by_rank) for name, by_rank in states.items()}
    return {name: sets for name, sets in agreeing.items() if len(sets) > 1}


def diverged_models(surveys: Mapping[int, Survey]) -> dict[str, tuple[Ranks, ...]]:
    """The DDP models whose replicas differ, by name, with the sets of ranks that agree."""
    diverged = {}
    for replicas in _by_key(surveys).values():
        agreeing = _agreeing({rank: replica.checksum for rank, replica in replicas.items()})
        name = next((replica.name for replica in replicas.values() if replica.name), None)
        # One that was replaced lingers until it is collected, and is not worth telling again.
        if len(agreeing) > 1 and (name or any(replica.changed for replica in replicas.values())):
            diverged[name or ""] = agreeing
    return diverged


def _agreeing(values: Mapping[int, object]) -> tuple[Ranks, ...]:
    return tuple(ranks for ranks, value in alike(values) if value is not None)
