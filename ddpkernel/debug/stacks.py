"""Gathers every rank's stacks, from the rank itself or else from outside."""

import asyncio
import contextlib
from typing import cast

from ddpkernel.cluster.cluster import Cluster
from ddpkernel.cluster.rank_handle import RankHandle
from ddpkernel.protocol.debug import FindBlocker, Stacks
from ddpkernel.protocol.errors import KernelError
from ddpkernel.protocol.snapshots import Blocker
from ddpkernel.protocol.stacks import Probe, Thread
from ddpkernel.render.labels import alike, label
from ddpkernel.render.notes import blocked
from ddpkernel.render.sources import Sources
from ddpkernel.render.stacks import stack_tree

_STACK_SECONDS, _ANSWER_SECONDS = 0.3, 1.0
_PROBE_SECONDS = 60.0
_PROBES_AT_ONCE = 4


async def describe_stacks(
    cluster: Cluster, sources: Sources, native: bool, all_threads: bool
) -> str:
    if not cluster.members:
        return "No ranks are running yet."
    threads: dict[int, tuple[Thread, ...]] = {}
    problems: dict[int, str] = {}
    blockers: dict[int, Blocker] = {}
    turns = asyncio.Semaphore(_PROBES_AT_ONCE)

    async def from_inside(member: RankHandle) -> bool:
        with contextlib.suppress(KernelError, asyncio.TimeoutError):
            asking = member.ask(Stacks(), tuple[Thread, ...])
            patience = _STACK_SECONDS + 0.02 * len(cluster.members)
            threads[member.rank] = await asyncio.wait_for(asking, patience)
        return member.rank in threads

    async def find_blocker(member: RankHandle) -> None:
        with contextlib.suppress(KernelError, asyncio.TimeoutError):
            asking = member.ask(FindBlocker(), cast(type[Blocker], Blocker | None))
            if blocker := await asyncio.wait_for(asking, _ANSWER_SECONDS):
                blockers[member.rank] = blocker

    async def from_outside(member: RankHandle) -> bool:
        async with turns:
            finding = None
            with contextlib.suppress(asyncio.TimeoutError):
                probe = cluster.probe(member, Probe(native))
                finding = await asyncio.wait_for(probe.next(), _PROBE_SECONDS)
        if finding and finding.threads:
            threads[member.rank] = finding.threads
        else:
            problem = finding.problem if finding else "the probe gave no answer"
            problems[member.rank] = f"could not be read from outside: {problem}."
        return member.rank in threads

    async def read(member: RankHandle) -> None:
        if member.death:
            problems[member.rank] = "dead."
            return
        for attempt in (from_outside, from_inside) if native else (from_inside, from_outside):
            if await attempt(member):
                return

    await asyncio.gather(*map(read, cluster.members))
    await asyncio.gather(*(find_blocker(m) for m in cluster.members if m.busy and m.answering))
    notes = blocked(blockers, sources) + [
        f"{label(ranks)} {text}" + (" Only Python frames are shown." if ranks[0] in threads else "")
        for ranks, text in alike(problems)
    ]
    return "\n".join(filter(None, [stack_tree(threads, all_threads, sources), *notes]))
