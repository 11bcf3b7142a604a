"""Brings the ranks of a job to one whole optimizer step, and out of any import, before a halt."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from ddpkernel.cluster.cluster import Cluster
from ddpkernel.front.supervise.job import Job
from ddpkernel.protocol.errors import KernelError
from ddpkernel.protocol.training import MeetAt, Progress
from ddpkernel.recovery import stop_at_step

_ANSWER_SECONDS = 0.3
_POLL_SECONDS = 0.02
_NOTE_SECONDS = 1.0


class StopAtStep:
    def __init__(
        self, cluster: Cluster, job: Job, stuck: Callable[[], set[int]], healthy: bool
    ) -> None:
        """While the job is `healthy`, its ranks can still take a step together."""
        self._cluster, self._job, self._stuck, self._healthy = cluster, job, stuck, healthy
        self._began = time.monotonic()
        self._progress: dict[int, Progress] = {}
        self._awaited = set(job.running())
        self._given_up: set[int] = set()  # too far behind to catch up
        self.unanswered = False  # no rank is known to train, and some can't even say
        self.task = asyncio.ensure_future(self._run())
        self.task.add_done_callback(lambda _: cluster.changed.set())

    @property
    def awaited(self) -> tuple[int, ...]:
        """The ranks that are taking long enough for the user to be told."""
        slow = self._seconds > _NOTE_SECONDS
        return tuple(sorted(self._awaited & self._job.running())) if slow else ()

    @property
    def awaits_only_imports(self) -> bool:
        return self._importing().issuperset(self.awaited)

    def _importing(self) -> set[int]:
        importing = {rank for rank, one in self._progress.items() if one.importing}
        return importing & self._job.running() - self._stuck()

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._began

    async def _run(self) -> None:
        holding = asyncio.ensure_future(self._ask(None))
        try:
            await asyncio.wait([holding], timeout=_ANSWER_SECONDS + 0.01 * len(self._job.ranks))
            seen = any(self._cluster.members[rank].snapshot.training for rank in self._job.ranks)
            if not (seen or stop_at_step.furthest(self._progress) or self._importing()):
                self.unanswered = not holding.done()
                return
            await holding
        finally:
            holding.cancel()
        while importing := self._importing():
            self._awaited = importing
            await asyncio.sleep(_POLL_SECONDS)
            await self._ask(None)
        if stop_at_step.furthest(self._progress):
            await self._level()

    async def _level(self) -> None:
        progress = self._progress
        patient = (
            stop_at_step.in_lockstep(progress)
            if any(one.communicated for one in progress.values())
            else set()
        )
        limit = stop_at_step.furthest(progress) + (
            self._healthy and stop_at_step.worth_one_more(progress)
        )
        while True:
            await self._ask(limit)
            reached = stop_at_step.furthest(progress)
            limit = max(limit, reached)  # an iteration with several optimizers goes on
            too_slow = reached < limit and self._seconds > stop_at_step.EXTRA_STEP_SECONDS
            if too_slow or not self._still_awaited(limit, patient):
                # Held again, or one could begin a step between its answer and the Halt.
                await self._ask(None)
                limit = stop_at_step.furthest(progress)
                if not self._still_awaited(limit, patient):
                    return
            else:
                await asyncio.sleep(_POLL_SECONDS)

    def _still_awaited(self, limit: int, patient: set[int]) -> set[int]:
        overdue, self._awaited = self._seconds > stop_at_step.CATCH_UP_SECONDS, set()
        for rank in (self._job.running() - self._stuck()) & self._progress.keys():
            if overdue and rank not in patient:
                self._given_up.add(rank)
            if not stop_at_step.may_be_halted(
                self._progress[rank], limit * (rank not in self._given_up)
            ):
                self._awaited.add(rank)
        return self._awaited

    async def _ask(self, limit: int | None) -> None:
        async def ask(rank: int) -> None:
            own = limit if limit is None or rank not in self._given_up else 0
            with contextlib.suppress(KernelError):  # it has died
                request = MeetAt("stop", self._job.token, own)
                self._progress[rank] = await self._cluster.members[rank].ask(request, Progress)

        await asyncio.gather(*map(ask, self._job.ranks))
