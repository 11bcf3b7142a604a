"""One try at bringing every rank, group and model back in step."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

from ddpkernel.cluster.cluster import Cluster
from ddpkernel.front.supervise.watch import look
from ddpkernel.protocol.errors import KernelError, RankDied
from ddpkernel.protocol.incidents import Incident
from ddpkernel.protocol.ranksets import format_ranks, name_ranks
from ddpkernel.protocol.requests import Examine, Mend, Request, Survey
from ddpkernel.protocol.snapshots import Snapshot
from ddpkernel.protocol.verdicts import Mismatch
from ddpkernel.recovery.diagnosis import diagnose
from ddpkernel.recovery.plan import (
    discarded_steps,
    diverged_models,
    plan_repair,
    restarted,
    shards_to_reset,
    uneven_scalers,
    uneven_schedules,
)
from ddpkernel.render.hosts import unreachable

T = TypeVar("T")

_EVIDENCE_SECONDS = 5.0
_RIFT_SECONDS = 0.25


async def _survey(cluster: Cluster, request: Callable[[], Request]) -> dict[int, Survey]:
    present = cluster.present
    surveys = await asyncio.gather(*(member.ask(request(), Survey) for member in present))
    found = {member.rank: survey for member, survey in zip(present, surveys, strict=True)}
    return {member.rank: found.get(member.rank) or Survey(Snapshot()) for member in cluster.members}


async def _unless_a_rift_opens(cluster: Cluster, work: Awaitable[T]) -> T:
    """Ranks would try for ever to connect across it."""
    task = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([task], timeout=_RIFT_SECONDS))[0]:
            if opened := [rift for rift in cluster.rifts() if rift not in cluster.known_rifts]:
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
    vacant = [member for member in cluster.members if member.vacant]
    try:
        await cluster.open(note)
    except RankDied as error:
        left = format_ranks(member.rank for member in cluster.present)
        raise RankDied(
            f"{name_ranks(m.rank for m in vacant)} can't be replaced, because {error}\n"
            f"This cell was not run. Cells under `%%rank {left}` still run, and `%ddp restart` "
            "starts afresh."
        ) from None
    for member in vacant:
        member.vacant = False


async def gather_evidence(cluster: Cluster, incident: Incident) -> None:
    """From the ranks' records, before a repair wipes them."""
    await look(cluster, patience=_EVIDENCE_SECONDS, last=True)
    diagnosis = diagnose(cluster.snapshots(), incident.activity)
    if isinstance(diagnosis.verdict, Mismatch):
        await look(cluster, deep=True, patience=_EVIDENCE_SECONDS, last=True)
        incident.verdict = diagnose(cluster.snapshots(), incident.activity).verdict
    elif not (incident.failed or incident.interrupted):
        incident.verdict = diagnosis.verdict
    incident.waits = diagnosis.unmatched


async def repair(cluster: Cluster, incident: Incident, token: str, communicated: bool) -> None:
    """Raises KernelError if a rank fails or dies in it."""
    record_deaths(cluster, incident)
    for member in cluster.dead() if cluster.failure is None else ():
        if member.host.loss:
            member.vacant, member.joined, member.snapshot = True, False, Snapshot()
        else:
            cluster.replace(member.rank)
    vacant = tuple(member.rank for member in cluster.members if member.vacant)
    await cluster.reached()
    surveys = await _survey(cluster, lambda: Examine(incident.cell))
    fresh = [member.rank for member in cluster.members if not member.joined]
    rifts = incident.rifts = cluster.known_rifts = cluster.rifts()
    plan = plan_repair(surveys, fresh, whole=not vacant, rifts=rifts)
    cluster.unrepaired = {*plan.rebuild, *plan.retire, *plan.suspend}
    groups = (group for survey in surveys.values() for group in survey.snapshot.groups)
    incident.aborted_nccl |= any(
        "nccl" in g.backend and g.key in cluster.unrepaired for g in groups
    )
    incident.lost_groups.update(plan.lost)
    cluster.epoch += bool(cluster.unrepaired)
    failed = incident.failed or incident.interrupted
    # The same typo on every rank can't have moved the replicas apart, and hashing takes time.
    places = {failure.path for failure in incident.failures.values()}
    uneven = len(incident.failures) < len(surveys) or len(places) > 1 or incident.interrupted
    # Kept until a try succeeds, since the evidence goes with the first.
    cluster.unreset.update(plan.reset_replicas, shards_to_reset(surveys, communicated) * failed)
    incident.uneven = uneven_schedules(surveys) if uneven else {}
    incident.discarded |= discarded_steps(surveys, cluster.unreset)
    again = restarted(surveys, cluster.unreset)
    incident.static_graphs |= {replica.name for replica in again if replica.static_graph}
    incident.power_sgd |= {replica.name for replica in again if replica.power_sgd}
    mend = Mend(
        token=token,
        epoch=cluster.epoch,
        rebuild=plan.rebuild,
        retire=plan.retire,
        suspend=plan.suspend,
        groups_named=cluster.groups_named,
        reset=tuple(cluster.unreset),
        checksums=failed and (communicated or uneven),
    )
    surveys = await _unless_a_rift_opens(cluster, _survey(cluster, lambda: mend))
    for member in cluster.present:
        member.joined |= not plan.suspend
    incident.rebuilt = (incident.rebuilt or bool(cluster.unrepaired)) and not plan.suspend
    incident.replaced, incident.vacant = incident.deaths.keys() - set(vacant), vacant
    incident.diverged, incident.uneven_scalers = diverged_models(surveys), uneven_scalers(surveys)
    cluster.unrepaired, cluster.unreset = set(plan.suspend), set()
