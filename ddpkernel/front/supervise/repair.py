"""One try at bringing every rank, group and model back in step."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

from ddpkernel.cluster.cluster import Cluster
from ddpkernel.front.supervise.watch import take_snapshots
from ddpkernel.protocol.errors import KernelError, RankDied
from ddpkernel.protocol.incidents import Incident
from ddpkernel.protocol.ranksets import format_ranks, name_ranks
from ddpkernel.protocol.repair import GetState, RankState, Repair
from ddpkernel.protocol.requests import Request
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
_PARTITION_SECONDS = 0.25


async def _ask_all(cluster: Cluster, request: Callable[[], Request]) -> dict[int, RankState]:
    present = cluster.present
    rank_states = await asyncio.gather(*(member.ask(request(), RankState) for member in present))
    found = {
        member.rank: rank_state for member, rank_state in zip(present, rank_states, strict=True)
    }
    return {
        member.rank: found.get(member.rank) or RankState(Snapshot()) for member in cluster.members
    }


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
    host_lost = [member for member in cluster.members if member.host_lost]
    try:
        await cluster.open(note)
    except RankDied as error:
        left = format_ranks(member.rank for member in cluster.present)
        raise RankDied(
            f"{name_ranks(m.rank for m in host_lost)} can't be replaced, because {error}\n"
            f"This cell was not run. Cells under `%%rank {left}` still run, and `%ddp restart` "
            "starts afresh."
        ) from None
    for member in host_lost:
        member.host_lost = False


async def gather_evidence(cluster: Cluster, incident: Incident) -> None:
    """From the ranks' records, before a repair wipes them."""
    await take_snapshots(cluster, patience=_EVIDENCE_SECONDS, last=True)
    diagnosis = diagnose(cluster.snapshots(), incident.activity)
    if isinstance(diagnosis.verdict, Mismatch):
        await take_snapshots(cluster, deep=True, patience=_EVIDENCE_SECONDS, last=True)
        incident.verdict = diagnose(cluster.snapshots(), incident.activity).verdict
    elif not (incident.failed or incident.interrupted):
        incident.verdict = diagnosis.verdict
    incident.waits = diagnosis.unmatched


async def repair(cluster: Cluster, incident: Incident, token: str, communicated: bool) -> None:
    """Raises KernelError if a rank fails or dies in it."""
    record_deaths(cluster, incident)
    for member in cluster.dead() if cluster.failure is None else ():
        if member.host.loss:
            member.host_lost, member.joined, member.snapshot = True, False, Snapshot()
        else:
            cluster.replace(member.rank)
    host_lost = tuple(member.rank for member in cluster.members if member.host_lost)
    await cluster.reached()
    rank_states = await _ask_all(cluster, lambda: GetState(incident.cell))
    fresh = [member.rank for member in cluster.members if not member.joined]
    partitions = incident.partitions = cluster.known_partitions = cluster.partitions()
    plan = plan_repair(rank_states, fresh, whole=not host_lost, partitions=partitions)
    cluster.unrepaired = {*plan.rebuild, *plan.discard, *plan.disable}
    groups = (group for rank_state in rank_states.values() for group in rank_state.snapshot.groups)
    incident.aborted_nccl |= any(
        "nccl" in g.backend and g.key in cluster.unrepaired for g in groups
    )
    incident.lost_groups.update(plan.lost)
    cluster.epoch += bool(cluster.unrepaired)
    failed = incident.failed or incident.interrupted
    # The same typo on every rank can't have moved the replicas apart, and hashing takes time.
    places = {failure.path for failure in incident.failures.values()}
    uneven = len(incident.failures) < len(rank_states) or len(places) > 1 or incident.interrupted
    # Kept until a try succeeds, since the evidence goes with the first.
    cluster.unreset.update(plan.reset_replicas, shards_to_reset(rank_states, communicated) * failed)
    incident.uneven = uneven_schedules(rank_states) if uneven else {}
    incident.discarded |= discarded_steps(rank_states, cluster.unreset)
    again = restarted(rank_states, cluster.unreset)
    incident.static_graphs |= {replica.name for replica in again if replica.static_graph}
    incident.power_sgd |= {replica.name for replica in again if replica.power_sgd}
    repair = Repair(
        token=token,
        epoch=cluster.epoch,
        rebuild=plan.rebuild,
        discard=plan.discard,
        disable=plan.disable,
        groups_named=cluster.groups_named,
        reset=tuple(cluster.unreset),
        checksums=failed and (communicated or uneven),
    )
    rank_states = await _unless_partitioned(cluster, _ask_all(cluster, lambda: repair))
    for member in cluster.present:
        member.joined |= not plan.disable
    incident.rebuilt = (incident.rebuilt or bool(cluster.unrepaired)) and not plan.disable
    incident.replaced, incident.host_lost = incident.deaths.keys() - set(host_lost), host_lost
    incident.diverged, incident.uneven_scalers = (
        diverged_models(rank_states),
        uneven_scalers(rank_states),
    )
    cluster.unrepaired, cluster.unreset = set(plan.disable), set()
