"""The training that last did not finish: having the ranks note its place, and finding that."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Iterable

from ddpkernel.cluster.cluster import Cluster
from ddpkernel.cluster.rank_handle import RankHandle
from ddpkernel.front.saves.saves import until_idle
from ddpkernel.front.session.session import Session
from ddpkernel.front.supervise.job import Job
from ddpkernel.front.syntax import parse_cell
from ddpkernel.protocol.continuing import NO_FIT, GetStanding, Settle, Standing
from ddpkernel.protocol.errors import KernelError, UsageError
from ddpkernel.protocol.incidents import Incident
from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.requests import Request
from ddpkernel.recovery import continuing
from ddpkernel.render import continuing as render

_ANSWER_SECONDS = 60.0


async def settle(session: Session, job: Job, incident: Incident, has_trained: bool) -> None:
    """After a failed cell, and its repair."""
    done = {rank: one for rank, one in job.results.items() if rank not in incident.deaths}
    if not (has_trained or any(one.is_training for one in done.values())):
        return
    # A Stop may come too late for all ranks, and leave nothing to go on with.
    session.journal.is_unfinished = bool(job.unfinished()) or incident.needs_resume
    if not session.journal.is_unfinished and not incident.verdict:
        return
    members = [session.cluster.members[rank] for rank in sorted(done)]
    places = {}
    for member in members:
        # On NCCL a rank runs on past an operation that never gets its result.
        limit, own = member.snapshot.held_up_at, done[member.rank].places
        places[member.rank] = [one for one in own if limit is None or one.issued < limit]
    chosen = continuing.choose(places, job.issued_before) if places else None
    obstacle = _spoiled(incident)
    if not (chosen or obstacle) and any(places.values()):
        obstacle = NO_FIT
    layouts = next((one.layouts for one in done.values() if one.layouts), {})
    serials, token = (chosen or {}) if not obstacle else {}, uuid.uuid4().hex
    await until_idle(session.cluster)
    alive = [m for m in members if m.rank not in incident.lost_gpus]
    standings = await _ask(alive, lambda rank: Settle(token, serials.get(rank), obstacle, layouts))
    leader = continuing.leading(standings.values())
    is_whole = len(standings) == len(job.ranks) and not continuing.obstacle_in(standings.values())
    if leader and is_whole and not incident.needs_resume:
        incident.continue_offer = render.offer(leader, standings.values())


def _spoiled(incident: Incident) -> str:
    differences = incident.differences
    if differences.spoiled:
        return "its last step may have run on unreduced gradients"
    uneven = (part for one in differences.uneven for part in one.values())
    if differences.diverged or any(part.torn or part.sharded for part in uneven):
        return "its last step did not end evenly"
    return ""


async def on_the_ranks(session: Session) -> tuple[list[Standing], bool]:
    """What those that answer have, and whether they are all that the run needs."""
    cluster = session.cluster
    if not session.used or cluster.failure:
        return [], False
    await until_idle(cluster)
    found = await _standings(cluster)
    with contextlib.suppress(UsageError):
        if leader := continuing.leading(found.values()):
            needed = parse_cell(leader.cell).selected(len(cluster.members))
            own = [found.get(rank, Standing()) for rank in needed]
            return own, all((one.cell, one.count) == (leader.cell, leader.count) for one in own)
    return list(found.values()), False


async def newcomers(session: Session) -> Ranks:
    """Those that took a dead rank's place after the run stopped. No copy gives them its loop."""
    if not session.used or session.cluster.failure:
        return ()
    members, found = session.cluster.members, await _standings(session.cluster)
    placeless = (rank for rank, one in found.items() if not one.cell and members[rank].replacement)
    return tuple(placeless) if continuing.leading(found.values()) else ()


async def _standings(cluster: Cluster) -> dict[int, Standing]:
    token = uuid.uuid4().hex
    alive = [m for m in cluster.members if not m.snapshot.gpu_error]
    return await _ask(alive, lambda _: GetStanding(token))


async def _ask(
    members: Iterable[RankHandle], request: Callable[[int], Request]
) -> dict[int, Standing]:
    async def ask(member: RankHandle) -> Standing:
        try:
            return await asyncio.wait_for(
                member.ask(request(member.rank), Standing), _ANSWER_SECONDS
            )
        except (KernelError, asyncio.TimeoutError) as error:
            return Standing(obstacle=str(error) or f"rank {member.rank} does not answer")

    idle = [m for m in members if not (m.death or m.unreplaced or m.busy)]
    return dict(zip((m.rank for m in idle), await asyncio.gather(*map(ask, idle)), strict=True))
