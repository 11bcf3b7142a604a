"""Follows a running cell, writes each save that its ranks stage, and saves at its end."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable

from ddpkernel.config import Interval
from ddpkernel.front.saves import messages
from ddpkernel.front.saves.directory import Save, remove
from ddpkernel.front.saves.saves import Saves
from ddpkernel.front.saves.time_limit import TimeLimit
from ddpkernel.front.saves.writing import Writing
from ddpkernel.front.session.session import Session
from ddpkernel.front.supervise.job import Job
from ddpkernel.protocol.errors import KernelError
from ddpkernel.protocol.journal import Entry
from ddpkernel.protocol.saves import DropSave, Kind
from ddpkernel.protocol.training import MeetAt, Progress
from ddpkernel.recovery.continuing import obstacle_of
from ddpkernel.render.continuing import cannot_from_a_save

DEFAULT_SECONDS = 600.0
_MOST_STALL = 0.01  # of the time between two saves that nobody asked for
_POLL_SECONDS = 0.02


class AutomaticSaves:
    def __init__(
        self,
        session: Session,
        saves: Saves,
        job: Job,
        every: Interval,
        cells: Callable[[], list[Entry]],
        say: Callable[[str, str], None],
        on_save: Callable[[int], None],
    ) -> None:
        """`say` takes a warning's category and its text, and `on_save` a step."""
        self._session, self._saves, self._job, self._every = session, saves, job, every
        self._cells, self._say, self._on_save = cells, say, on_save
        self._kind: Kind = "default" if every.is_default else "periodic"
        self._seconds = DEFAULT_SECONDS if every.is_default else every.seconds or math.inf
        self._next_time = time.monotonic() + self._seconds
        self._seen: dict[str, bool] = {}  # labels, and whether each has been dealt with
        self._said = saves.said if every.is_default else set()
        self._last: Save | None = None
        self._slowest = 0.0  # seconds that a save has taken
        self._lead = 0.2  # seconds from naming a step until the ranks come to it
        self._ended = asyncio.Event()
        self._remote = session.cluster.remote
        self._time_limit = TimeLimit(self._remote)
        self._is_urgent = False  # the job is about to end
        # So that a short cell costs nothing.
        delay = min(self._seconds, self._time_limit.first_look) if every.is_default else 0
        self._start = asyncio.get_running_loop().call_later(delay, self._begin)
        self._has_begun = False
        if self._remote:
            self._remote.last_save = self._save_at_once

    def _begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun, task = True, asyncio.ensure_future(self._follow())
        self._saves.in_background.add(task)
        task.add_done_callback(self._saves.in_background.discard)

    def end(self) -> None:
        """The job has. What is staged is still written."""
        self._start.cancel()
        self._ended.set()
        if self._remote:
            self._remote.last_save = None

    async def _save_at_once(self) -> None:
        """Returns when the save is whole, or if nothing trains."""
        with contextlib.suppress(KernelError):
            if any(pace.begun for pace in await self._meet_at(None)):
                self._is_urgent, self._next_time = True, 0.0
                self._begin()
        while self._is_urgent and not self._ended.is_set():
            await asyncio.sleep(_POLL_SECONDS)

    @property
    def wants_a_last_save(self) -> bool:
        done = self._job.results.values()
        long_enough = any(one.trained_seconds >= self._seconds for one in done) or self._seen
        return any(one.steps for one in done) and bool(long_enough or not self._every.is_default)

    async def save_at_the_end(self) -> None:
        await self._saves.settle()
        try:
            last, save = self._last, await self._saves.save_now(self._kind)
        except KernelError as error:
            self._failed(str(error))
            return
        if last and last.manifest.step == save.manifest.step:  # this one has all that followed too
            remove(last.path)
            save = Save(save.path.rename(last.path), save.manifest)
        await self._written(save)

    async def _follow(self) -> None:
        while True:
            ended = self._ended.is_set()
            if await self._write_what_is_staged(ended):
                continue
            if ended:
                return
            if self._time_limit.is_near(self._slowest):
                self._is_urgent, self._next_time = True, 0.0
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
        staged, stall = {rank for rank in labels if labels[rank] == label}, 0.0
        others = set(job.ranks) - staged
        if not staged:
            self._failed("the ranks did not all come to the same step.")
        elif not ended and any(m.feed.ended != job.token for m in job.members if m.rank in others):
            return False
        elif others and (job.failures or job.halted or others - job.results.keys()):
            for member in job.members:  # the cell was cut short before they came to it
                member.post(DropSave(label))
        else:
            began = time.monotonic()
            stall = await self._write(label, staged)
            self._slowest, self._is_urgent = max(self._slowest, time.monotonic() - began), False
        self._seen[label] = True
        stretched = stall / _MOST_STALL if self._every.is_default else 0
        self._next_time = time.monotonic() + max(self._seconds, stretched)
        return True

    async def _write(self, label: str, staged: set[int]) -> float:
        """Returns the seconds for which training waited."""
        kind: Kind = "first" if label.startswith("first") else self._kind
        catalogue = self._saves.catalogue
        writing = Writing(self._session, catalogue, kind, label, self._cells(), staged)
        try:
            save = await writing.write(catalogue.directory)
        except KernelError as error:
            self._failed(str(error))
        else:
            self._last = save if kind != "first" else None
            await self._written(save)
        return writing.stall

    async def _written(self, save: Save) -> None:
        self._on_save(save.manifest.step)
        if self._every.is_default:
            self._once("Note", "first", messages.first_default_save(str(save.path)))
        contents, said = save.manifest.contents, self._saves.said
        if news := {*contents.lacks, *contents.remarks} - said:
            said |= news
            lines = messages.incomplete(contents, news)
            self._say(
                "UserWarning", "\n".join([f"The save `{save.name}` is not complete.", *lines])
            )
        if (obstacle := obstacle_of(contents)) and self._job.running() and obstacle not in said:
            said.add(obstacle)
            self._say("UserWarning", cannot_from_a_save(save.name, obstacle))
        await self._saves.prune()

    def _failed(self, why: str) -> None:
        text = f"An automatic save failed, and the earlier ones are kept: {why}"
        self._once("UserWarning", why[:16], text)

    def _once(self, category: str, key: str, text: str) -> None:
        if f"<{key}>" not in self._said:
            self._said.add(f"<{key}>")
            self._say(category, text)

    async def _meet_at(self, begun: int | None) -> list[Progress]:
        running = (m for m in self._job.members if m.rank in self._job.running())
        return await asyncio.gather(
            *(m.ask(MeetAt("save", self._job.token, begun), Progress) for m in running)
        )

    async def _name_a_step(self) -> None:
        paces = await self._meet_at(None)
        to_go = self._seconds - max((pace.seconds for pace in paces), default=0.0)
        if not any(pace.begun for pace in paces) or (
            self._every.is_default and to_go > 0 and not self._is_urgent
        ):
            wait = 1.0 if self._is_urgent else max(to_go, self._seconds / 100)
            self._next_time = time.monotonic() + wait
            return
        step = max(pace.begun + math.ceil(pace.per_second * self._lead) for pace in paces) + 1
        if all(pace.begun < step for pace in await self._meet_at(step)):
            self._next_time = math.inf
        else:
            self._lead *= 2
