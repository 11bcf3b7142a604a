"""Enters the training of a running cell in the notebook's runs, and draws its panel."""

import asyncio
import hashlib
import time
from collections.abc import Callable
from functools import partial

from ddpkernel.analysis.pace import ByRank, Gathering, Speed
from ddpkernel.analysis.panel import panel
from ddpkernel.analysis.runs import Curve, MarkKind, Run
from ddpkernel.front.cell.rank_requests import Request
from ddpkernel.front.context import Context
from ddpkernel.front.supervise.job import Job
from ddpkernel.protocol.events import IS_THE_PANEL
from ddpkernel.protocol.progress import Sample

_PANEL_AFTER_SECONDS, _REDRAW_SECONDS = 10.0, 1.0


class CellProgress:
    def __init__(
        self, context: Context, request: Request, job: Job, warnings: Callable[[], int]
    ) -> None:
        """`warnings` counts those of the cell so far."""
        self._context, self._request, self._size = context, request, len(job.ranks)
        self._history, self._warnings, self._warned = context.saves.history, warnings, 0
        self._gathering, self._speed = Gathering(job.ranks), Speed()
        self._runs: list[Run] = []  # of this cell
        self._number = -1  # as the ranks count them
        self._seconds_before = self._first_time = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._has_panel = False
        for member in job.members:
            member.feed.on_sample = partial(self._on_sample, member.rank)

    def _on_sample(self, rank: int, sample: Sample) -> None:
        for by_rank in self._gathering.add(rank, sample, time.monotonic()):
            self._add(by_rank)

    def _add(self, by_rank: ByRank) -> None:
        first, now = next(iter(by_rank.values())), time.monotonic()
        if first.ends_the_run:
            for run in self._runs[-1:]:
                run.outcome = "finished"
            return
        if first.run > self._number:
            self._begin_run(first)
        elif first.run < self._number:
            return
        run = self._runs[-1]
        run.seconds, run.ended = self._seconds_before + first.seconds, time.time()
        run.curves.setdefault(first.optimizer, Curve(first.step)).add(by_rank, run.seconds)
        if first.settings is not None and not self._seconds_before:
            run.settings = first.settings
        if run.curves[first.optimizer] is run.main:
            self._speed.add(by_rank, now)
        self._first_time = self._first_time or now
        trained = self._seconds_before + now - self._first_time
        if not self._has_panel and trained >= _PANEL_AFTER_SECONDS:
            self._has_panel = (
                self._request.is_from_a_page and self._context.session.settings().panel
            )
            self._first_time = now
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_REDRAW_SECONDS, self._tick)

    def _begin_run(self, first: Sample) -> None:
        runs, lineage = self._history.runs, self._context.session.journal.run
        code = hashlib.sha256(self._request.code.encode(errors="replace")).hexdigest()[:16]
        run = next(
            (one for one in reversed(runs) if (one.code, one.lineage) == (code, lineage)), None
        )
        if self._request.go_on and run and not self._runs and _is_part_of(run, first):
            run.outcome, run.ranks, self._seconds_before = (
                "running",
                self._size,
                run.seconds or 1e-9,
            )
            run.mark("continue", first.step - 1)
        else:
            for earlier in self._runs[-1:] or ([run] if run and self._request.go_on else []):
                earlier.outcome = "finished"
            run = Run(runs[-1].number + 1 if runs else 1, lineage, code, self._size, time.time())
            runs.append(run)
            self._seconds_before = 0.0
        self._runs, self._number = [*self._runs[-4:], run], first.run

    def mark(self, kind: MarkKind, step: int | None = None) -> None:
        if self._runs:
            self._runs[-1].mark(kind, step)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_REDRAW_SECONDS, self._tick)
        self._draw()

    def _draw(self) -> None:
        if (warnings := self._warnings()) > self._warned:
            self._warned = warnings
            self.mark("warning")
        if self._has_panel:
            speed, (*earlier, run) = self._speed, self._runs
            rate = speed.per_second(time.monotonic())
            data = panel(run, earlier, rate, speed.seconds_left, speed.uses())
            self._context.publisher.pin(data, {IS_THE_PANEL: True})

    def end(self, outcome: str) -> None:
        for by_rank in self._gathering.rest():
            self._add(by_rank)
        if self._timer:
            self._timer.cancel()
        if self._runs and self._runs[-1].outcome == "running":
            self._runs[-1].outcome = outcome
            if outcome.startswith("failed"):
                self.mark("failure")

    def store(self) -> None:
        if self._runs:
            self._draw()
            self._history.store()


def _is_part_of(run: Run, first: Sample) -> bool:
    """A sweep may go on with its next trial."""
    return run.outcome != "finished" and (
        first.step > run.main.first_step or run.settings.items() <= (first.settings or {}).items()
    )
