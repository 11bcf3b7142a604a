"""One try at bringing every rank, group and model back in step."""

import asyncio
from collections.abc import Callable

from ddpkernel.cluster.cluster import Cluster
from ddpkernel.front.watch import look
from ddpkernel.hang.diagnosis import diagnose
from ddpkernel.hang.plan import diverged_models, plan_repair
from ddpkernel.model.incidents import Incident
from ddpkernel.model.requests import Examine, Mend, Request, Survey
from ddpkernel.model.verdicts import Mismatch


async def _survey(cluster: Cluster, request: Callable[[], Request]) -> dict[int, Survey]:
    surveys = await asyncio.gather(*(member.ask(request(), Survey) for member in cluster.members))
    return dict(enumerate(surveys))


async def gather_evidence(cluster: Cluster, incident: Incident) -> None:
    """From the ranks' records, before a repair wipes them."""
    await look(cluster, patience=1.0)
    diagnosis = diagnose(cluster.snapshots(), incident.activity)
    if isinstance(diagnosis.verdict, Mismatch):
        await look(cluster, deep=True, patience=1.0)
        incident.verdict = diagnose(cluster.snapshots(), incident.activity).verdict
    elif not (incident.failed or incident.interrupted):
        incident.verdict = diagnosis.verdict
    incident.waits = diagnosis.unmatched


async def repair(cluster: Cluster, incident: Incident, token: str, communicated: bool) -> None:
    """Raises KernelError if a rank fails or dies in it."""
    for member in cluster.dead():
        assert member.death is not None
        incident.deaths.setdefault(member.rank, member.death)
        if cluster.failure is None:
            cluster.replace(member.rank)
    await cluster.reached()
    surveys = await _survey(cluster, Examine)
    fresh = [member.rank for member in cluster.members if not member.joined]
    plan = plan_repair(surveys, fresh)
    cluster.unrepaired = {*plan.rebuild, *plan.retire}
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
    mend = Mend(
        token=token,
        epoch=cluster.epoch,
        rebuild=plan.rebuild,
        retire=plan.retire,
        groups_named=cluster.groups_named,
        reset_replicas=plan.reset_replicas,
        reset_sharded=failed and (communicated or any(s.sharded_torn for s in surveys.values())),
        checksums=failed and (communicated or uneven),
    )
    surveys = await _survey(cluster, lambda: mend)
    for member in cluster.members:
        member.joined = True
    incident.rebuilt |= bool(cluster.unrepaired)
    incident.replaced = incident.deaths.keys() & set(range(len(surveys)))
    incident.diverged = diverged_models(surveys)
    cluster.unrepaired = set()
