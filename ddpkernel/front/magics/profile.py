"""`%%ddp profile`."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Mapping
from types import NoneType
from typing import BinaryIO

from ddpkernel.analysis.profile_report import profile_bundle
from ddpkernel.cluster.rank_handle import RankHandle
from ddpkernel.front.publish.publisher import Publisher
from ddpkernel.protocol.errors import KernelError
from ddpkernel.protocol.insights import AskTime, Profile, StartProfile, StopProfile


class Profiling:
    def __init__(self, publisher: Publisher, count: int) -> None:
        self._publisher, self._count = publisher, count
        self._members: list[RankHandle] = []

    async def start(self, members: list[RankHandle]) -> None:
        self._members, self._origin_ns = members, time.time_ns()
        remote = {member.host: member for member in members if member.spec.store}
        leads = await asyncio.gather(*map(_clock_lead, remote.values()))
        self._leads = dict(zip(remote, leads, strict=True))
        await asyncio.gather(*(member.ask(StartProfile(), NoneType) for member in members))

    async def finish(self) -> None:
        # Also after a failure, with the ranks that are left.
        profiles: dict[RankHandle, Profile] = {}

        async def stop(member: RankHandle) -> None:
            with contextlib.suppress(KernelError) if member.death else contextlib.nullcontext():
                origin_ns = self._origin_ns + self._leads.get(member.host, 0)
                profiles[member] = await member.ask(StopProfile(origin_ns), Profile)

        await asyncio.gather(*map(stop, self._members))
        if not (ran := {member.rank: p for member, p in profiles.items() if p.start > 0}):
            return
        try:
            with self._new_file() as file:
                await _write_trace(file, profiles)
            footer = f"Open {file.name} in Perfetto for the whole trace."
        except OSError as error:
            footer = f"The trace could not be written: {error}"
        self._publisher.show(profile_bundle(ran, footer))

    def _new_file(self) -> BinaryIO:
        """Beside the notebook, and never over an earlier one."""
        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        while True:
            with contextlib.suppress(FileExistsError):
                return open(f"ddp-trace-cell{self._count}{next(suffixes)}.json", "xb")


async def _clock_lead(member: RankHandle) -> int:
    """How far its host's clock is ahead of ours, from the quickest of a few round trips."""
    trips = []
    for _ in range(8):
        sent = time.time_ns()
        theirs = await member.ask(AskTime(), int)
        trip = time.time_ns() - sent
        trips.append((trip, theirs - sent - trip // 2))
    return min(trips)[1]


async def _write_trace(file: BinaryIO, profiles: Mapping[RankHandle, Profile]) -> None:
    file.write(b'{"displayTimeUnit": "ms", "traceEvents": [')
    for at, member in enumerate(sorted(profiles, key=lambda member: member.rank)):
        file.write(b",\n" if at else b"")
        async for _, data in member.download(profiles[member].trace_bytes):
            file.write(data)
    file.write(b"]}\n")
