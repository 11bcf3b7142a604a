"""Follows a running cell, and writes each save that its ranks stage."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from typing import cast

from ddpkernel.config import Interval
from ddpkernel.front.saves.saves import Saves
from ddpkernel.front.supervise.job import Job
from ddpkernel.protocol.errors import KernelError
from ddpkernel.protocol.journal import Entry
from ddpkernel.protocol.saves import DropSave, Kind, Pace, SaveAt

_POLL_SECONDS = 0.02


class AutomaticSaves:
    def __init__(
        self,
        saves: Saves,
        job: Job,
        every: Interval,
        cells: Callable[[], list[Entry]],
        warn: Callable[[str], None],
    ) -> None:
        self._saves, self._job, self._every, self._cells, self._warn = (
            saves,
            job,
            every,
            cells,
            warn,
        )
        self._seen: dict[str, bool] = {}  # labels, and whether each has been dealt with
        self._next_time = time.monotonic() + (every.seconds or math.inf)
        self._lead = 0.2  # seconds from naming a step until the ranks come to it
        self._ended = asyncio.Event()
        self._task = asyncio.ensure_future(self._follow())
        saves.in_background.add(self._task)
        self._task.add_done_callback(saves.in_background.discard)

    def end(self) -> None:
        """The job has. What is staged is still written."""
        self._ended.set()

    async def _follow(self) -> None:
        while True:
            ended = self._ended.is_set()
            if await self._write_what_is_staged(ended):
                continue
            if ended:
                return
            if time.monotonic() > self._next_time:
                with contextlib.suppress(KernelError):
                    await self._name_a_step()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._ended.wait(), _POLL_SECONDS)

    async def _write_what_is_staged(self, ended: bool) -> bool:
        job = self._job
        labels = {m.rank: m.feed.staged for m in job.members if m.feed.staged.endswith(job.token)}
        self._seen |= {label: False for label in labels.values() if label not in self._seen}
        if (label := next((one for one, done in self._seen.items() if not done), None)) is None:
            return False
        staged = {rank for rank in labels if labels[rank] == label}
        others = set(job.ranks) - staged
        if not staged:
            self._failed("the ranks did not all come to the same step.")
        elif others & job.running() and not ended:
            return False
        elif others and (job.failures or job.halted or others - job.results.keys()):
            for member in job.members:  # the cell was cut short before they came to it
                member.post(DropSave(label))
        else:
            await self._write(label, staged)
        self._seen[label] = True
        self._next_time = time.monotonic() + (self._every.seconds or math.inf)
        return True

    async def _write(self, label: str, staged: set[int]) -> None:
        try:
            await self._saves.write(cast(Kind, label.split()[0]), "", label, self._cells(), staged)
        except KernelError as error:
            self._failed(str(error))
        await self._saves.prune()

    def _failed(self, why: str) -> None:
        self._warn(f"An automatic save failed, and the earlier ones are kept: {why}")

    async def _name_a_step(self) -> None:
        async def ask(begun: int | None) -> list[Pace]:
            running = (m for m in self._job.members if m.rank in self._job.running())
            return await asyncio.gather(
                *(m.ask(SaveAt(self._job.token, begun), Pace) for m in running)
            )

        paces = await ask(None)
        if not any(pace.begun for pace in paces):
            self._next_time = time.monotonic() + (self._every.seconds or math.inf)
            return
        step = max(pace.begun + math.ceil(pace.per_second * self._lead) for pace in paces) + 1
        if all(pace.begun < step for pace in await ask(step)):
            self._next_time = math.inf
        else:
            self._lead *= 2
