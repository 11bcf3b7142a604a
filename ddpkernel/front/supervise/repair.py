"""One try at bringing everything back in step: first ranks, then groups, then models."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

from ddpkernel.cluster.cluster import Cluster
from ddpkernel.cluster.rank_handle import RankError, RankHandle
from ddpkernel.front.supervise.polling import take_snapshots
from ddpkernel.protocol.copy import Allocate, Dump, Dumped
from ddpkernel.protocol.errors import KernelError, RankDied
from ddpkernel.protocol.incidents import Damage, Differences, Incident
from ddpkernel.protocol.ranksets import format_ranks, name_ranks
from ddpkernel.protocol.repair import CheckGroups, RepairGroups
from ddpkernel.protocol.requests import Request
from ddpkernel.protocol.snapshots import Snapshot
from ddpkernel.protocol.training import GetTrainingState, ModelError, ResetModels, TrainingState
from ddpkernel.protocol.verdicts import Mismatch
from ddpkernel.recovery import models
from ddpkernel.recovery.diagnosis import diagnose
from ddpkernel.recovery.differences import find_differences
from ddpkernel.recovery.plan import aborted_in_backward, plan_repair
from ddpkernel.render import deaths
from ddpkernel.render.hosts import unreachable

T = TypeVar("T")

_EVIDENCE_SECONDS = 5.0
_START_SECONDS = 90.0
_PACKING_SECONDS = 10.0
_PARTITION_SECONDS = 0.25


async def _ask_all(cluster: Cluster, request: Request, kind: type[T]) -> dict[int, T]:
    present = cluster.present
    replies = await asyncio.gather(*(member.ask(request, kind) for member in present))
    return {member.rank: reply for member, reply in zip(present, replies, strict=True)}


async def _unless_partitioned(cluster: Cluster, work: Awaitable[T]) -> T:
    """Ranks would try for ever to connect across it."""
    task = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([task], timeout=_PARTITION_SECONDS))[0]:
            if opened := [
                partition
                for partition in cluster.partitions()
                if partition not in cluster.known_partitions
            ]:
                raise KernelError(unreachable(opened))
    finally:
        task.cancel()
    return task.result()


def record_deaths(cluster: Cluster, incident: Incident) -> None:
    for member in cluster.dead():
        assert member.death is not None
        death = incident.deaths.setdefault(member.rank, member.death)
        # A job's end signals its ranks a moment before its hosts are missed.
        incident.deaths[member.rank] = replace(death, lost=member.host.loss or death.lost)


async def regain_hosts(cluster: Cluster, note: Callable[[str], None]) -> None:
    """Afterwards their ranks count as dead again, so that the next repair replaces them."""
    unreplaced = [member for member in cluster.members if member.unreplaced]
    try:
        await cluster.open(note)
    except RankDied as error:
        left = format_ranks(member.rank for member in cluster.present)
        raise RankDied(
            f"{name_ranks(m.rank for m in unreplaced)} can't be replaced, because {error}\n"
            f"This cell was not run. Cells under `%%rank {left}` still run. `%ddp resume` "
            "takes other hosts, as `%ddp start` does, and `%ddp restart` starts afresh."
        ) from None
    for member in unreplaced:
        member.unreplaced = False


async def gather_evidence(cluster: Cluster, incident: Incident) -> None:
    # From the ranks' records, before a repair wipes them.
    await take_snapshots(cluster, patience=_EVIDENCE_SECONDS, last=True)
    diagnosis = diagnose(cluster.snapshots(), incident.activity)
    if isinstance(diagnosis.verdict, Mismatch):
        await take_snapshots(cluster, deep=True, patience=_EVIDENCE_SECONDS, last=True)
        incident.verdict = diagnose(cluster.snapshots(), incident.activity).verdict
    elif not (incident.failed or incident.interrupted):
        incident.verdict = diagnosis.verdict
    incident.waits = diagnosis.unmatched + diagnosis.meetings
    incident.held_up = {m.rank for m in cluster.members if m.snapshot.held_up_at is not None}


async def repair(cluster: Cluster, incident: Incident, token: str, damage: Damage) -> None:
    """Raises KernelError if a rank fails or dies in it. A model that fails is only noted."""
    record_deaths(cluster, incident)
    latest, damage = damage, cluster.unfinished or damage
    cluster.unfinished = damage
    damage.communicated |= latest.communicated
    damage.stepped |= latest.stepped
    damage.failed |= incident.failed or incident.interrupted
    await _replace_dead(cluster, incident)
    await _repair_groups(cluster, incident, token, damage)
    await _repair_models(cluster, incident, token, damage)
    cluster.unfinished = None


async def _replace_dead(cluster: Cluster, incident: Incident) -> None:
    # A rank that can't be replaced is left out, so that the others can go on.
    for member in cluster.dead() if cluster.failure is None else ():
        if member.host.loss:
            member.leave_unreplaced()
        else:
            cluster.replace(member.rank)
    starting = [member for member in cluster.present if not (member.reachable or member.death)]
    started = cluster.fleet.until(lambda: all(m.reachable or m.death for m in starting))
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(started, _START_SECONDS)
    for member in (member for member in starting if not member.reachable):
        incident.start_errors[member.rank] = _why_not_started(member)
        cluster.kill([member])
        member.leave_unreplaced()
    incident.unreplaced = tuple(member.rank for member in cluster.members if member.unreplaced)
    incident.replaced = incident.deaths.keys() - set(incident.unreplaced)
    await cluster.reached()


def _why_not_started(member: RankHandle) -> str:
    if member.death is None:
        return f"it was not ready in {_START_SECONDS:.0f} s"
    last_line = member.death.last_words.strip().rpartition("\n")[2]
    return f"it {deaths.how(member.death)}" + (last_line and f": {last_line}")


async def _repair_groups(cluster: Cluster, incident: Incident, token: str, damage: Damage) -> None:
    found = await _ask_all(cluster, CheckGroups(), Snapshot)
    snapshots = {member.rank: found.get(member.rank, Snapshot()) for member in cluster.members}
    fresh = [member.rank for member in cluster.members if not member.joined]
    incident.lost_gpus = {rank: one.gpu_error for rank, one in found.items() if one.gpu_error}
    partitions = incident.partitions = cluster.known_partitions = cluster.partitions()
    plan = plan_repair(snapshots, fresh, whole=not incident.unreplaced, partitions=partitions)
    told = cluster.unrepaired  # their logs are still those of an earlier failure
    broken = cluster.unrepaired = {*plan.rebuild, *plan.discard, *plan.disable}
    incident.lost_groups.update(plan.lost)
    damage.aborted_in_backward |= aborted_in_backward(snapshots, fresh) - told  # now, before a wipe
    if broken:
        cluster.epoch += 1
        keys = plan.rebuild, plan.discard, plan.disable
        request = RepairGroups(
            token, cluster.epoch, *keys, cluster.groups_named, cluster.generation
        )
        await _unless_partitioned(cluster, _ask_all(cluster, request, Snapshot))
    for member in cluster.present:
        member.joined |= not plan.disable
    incident.rebuilt = (incident.rebuilt or bool(broken)) and not plan.disable
    cluster.unrepaired = set(plan.disable)


async def _repair_models(cluster: Cluster, incident: Incident, token: str, damage: Damage) -> None:
    # The same typo on every rank can't have moved the replicas apart, and hashing takes time.
    places = {failure.path for failure in incident.failures.values()}
    uneven = (
        len(incident.failures) < len(cluster.members) or len(places) > 1 or incident.interrupted
    )
    request = GetTrainingState(
        token,
        damage.cell_id,
        damage.failed,
        damage.communicated,
        tuple(damage.aborted_in_backward),
        checksums=damage.failed and (damage.communicated or uneven),
        optimizers=damage.failed and (damage.stepped or damage.communicated or uneven),
        memory=any(failure.out_of_memory for failure in incident.failures.values()),
    )
    states = await _ask_all(cluster, request, TrainingState)
    errors = {rank: set(state.errors) for rank, state in states.items()}
    if keys := models.models_to_reset(states):
        replies = await _ask_all(
            cluster, ResetModels(token, keys, models.out_of_phase(states)), tuple[ModelError, ...]
        )
        errors = {rank: errors[rank].union(replies[rank]) for rank in errors}
    incident.model_errors = {rank: found for rank, found in errors.items() if found}
    not_reset = {error.name for found in errors.values() for error in found}
    incident.discarded |= models.discarded_steps(states, keys) - not_reset
    incident.caveats |= models.caveats(states, keys)
    incident.launch_blocking = any(state.launch_blocking for state in states.values())
    incident.memory = {rank: state.memory for rank, state in states.items() if state.memory}
    incident.reset_graphs.update(name for state in states.values() for name in state.reset_graphs)
    if damage.failed:
        inside = (states[wait.rank].failed_in for wait in incident.waits if wait.rank in states)
        cut = {name for name in inside if name is not None}
        cut.update([""] if damage.aborted_in_backward else [])
        incident.unknown_models = set() if incident.discarded or not_reset else cut
        culprits = [rank for rank, failure in incident.failures.items() if not failure.halted]
        incident.differences = find_differences(states, culprits, damage.loop_variables, uneven)
        incident.ran_past = models.untrusted_results(states, bool(incident.differences.diverged))
        await _try_the_copy(cluster, incident.differences)


async def _try_the_copy(cluster: Cluster, differences: Differences) -> None:
    # So that no command is advised that would be refused. Packing moves no tensor.
    if differences.names:
        source = cluster.members[differences.source]
        try:
            await asyncio.wait_for(source.ask(Dump(differences.names), Dumped), _PACKING_SECONDS)
        except RankError as error:
            differences.obstacle = f"No copy can even them: {error}"
        except asyncio.TimeoutError:
            pass  # slow, but not refused
        source.post(Allocate())
