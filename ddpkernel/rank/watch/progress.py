"""Reports the loss, rate and pace of a few steps a second. It never waits for the device."""

import functools
import sys
import time
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
from msgspec.structs import replace

from ddpkernel.protocol.progress import Pace, Sample
from ddpkernel.rank import frames, patches
from ddpkernel.rank.collectives.op_log import OpLog
from ddpkernel.rank.compat import c10d, cuda, modules
from ddpkernel.rank.compat.c10d import not_inlined
from ddpkernel.rank.loops.tracker import Tracker
from ddpkernel.rank.state.cursors import Cursor
from ddpkernel.rank.state.find import is_a, parameter_groups
from ddpkernel.rank.training.optimizers import steps_of
from ddpkernel.rank.training.steps import Steps
from ddpkernel.rank.watch import settings
from ddpkernel.rank.watch.observer import observer
from ddpkernel.rank.watch.reporter import Reporter

_SAMPLES_A_SECOND, _OF_ALL_RANKS = 10.0, 400.0
_PACES_A_SECOND = 2.0
_MOST_LOSSES, _MOST_OPERATIONS, _MOST_OPTIMIZERS, _MOST_RUNS = 1024, 256, 4, 500


@dataclass
class _Stepper:
    name: str
    site: object  # of its step() in the user's code
    last: int  # its count
    taken: int = 0  # in this run
    described: int = 0  # `taken`, when the variables were last looked at
    unreported: tuple[Any, ...] | None = None  # its last step, if that was no sampled one
    stride: int = 1  # between its sampled steps
    stride_holds_until: float = 0.0


@dataclass
class _Run:
    number: int
    began: float
    steppers: weakref.WeakKeyDictionary[Any, _Stepper] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    all: list[_Stepper] = field(default_factory=list)  # also of optimizers that are gone
    variables: dict[str, str] | None = None  # that have stayed the same
    options: dict[str, str] = field(default_factory=dict)
    is_over: bool = False


class Progress:
    def __init__(
        self,
        namespace: Mapping[str, Any],
        steps: Steps,
        op_log: OpLog,
        tracker: Tracker,
        reporter: Reporter,
        no_settings: Callable[[], tuple[Collection[str], Collection[str]]],
    ) -> None:
        self._steps, self._op_log, self._tracker = steps, op_log, tracker
        self._namespace, self._reporter, self._no_settings = namespace, reporter, no_settings
        self._device = reporter.device
        self._rate = min(_SAMPLES_A_SECOND, _OF_ALL_RANKS / len(reporter.everyone))
        self._process = psutil.Process()
        self._run: _Run | None = None
        self.begin(False)
        patches.wrap("torch.autograd:backward", self._noting_losses)

    def begin(self, is_on: bool) -> None:
        self._is_on, self._run = is_on, None
        self._losses: list[torch.Tensor] = []
        self._paced: tuple[float, float] | None = None  # when, and the loaders' seconds by then
        self._last_step: tuple[float, int] = (time.monotonic(), self._op_log.issued)

    def _noting_losses(self, real: Any) -> Any:
        @not_inlined
        @functools.wraps(real)
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_on:
                self._note_loss(tensors, args[0] if args else kwargs.get("grad_tensors"))
            return real(tensors, *args, **kwargs)

        return backward

    @observer
    def _note_loss(self, loss: Any, gradient: Any) -> None:
        is_scalar = gradient is None and is_a(loss, torch.Tensor) and loss.numel() == 1
        if is_scalar and len(self._losses) < _MOST_LOSSES and self._steps.is_between_steps:
            # A copy, since people all-reduce or divide it in place for their log.
            self._losses.append(c10d.local_part(loss.detach()).clone())

    def step_ends(self, optimizer: Any) -> None:
        if not self._is_on:
            return
        losses, self._losses, now, step = self._losses, [], time.monotonic(), steps_of(optimizer)
        if not (found := self._stepper_of(optimizer, step, now)):
            return
        run, stepper = found
        stepper.last, stepper.taken = step, stepper.taken + 1
        scaler, rate = self._steps.scaler, parameter_groups(optimizer)[0].get("lr")
        scale = modules.scale_of(scaler).clone() if scaler and losses else None
        stepper.unreported = (run.number, step, now - run.began, losses, scale, rate)
        before, is_main = self._last_step, stepper is run.all[0]
        if is_main:
            self._last_step = self._steps.began, self._op_log.issued
        if step % stepper.stride and now < stepper.stride_holds_until:
            return
        pace = self._steps.recent_rate()
        stepper.stride = stride_within(pace / self._rate)
        stepper.stride_holds_until = now + 1 / self._rate
        if stepper.taken == 1 or step % stepper.stride == 0:
            between_paces = stride_within(pace / min(self._rate, _PACES_A_SECOND))
            has_pace = is_main and step % between_paces == 0
            news = None
            if stepper.taken > 2 * stepper.described:
                stepper.described, news = stepper.taken, self._settings(run)
            self._report(stepper, self._pace(now, *before) if has_pace else None, news)

    def end(self) -> None:
        if self._run:
            self._end_run(self._run)

    def note_load(self) -> None:
        """What trains from here on is another run, even if its steps don't go back."""
        if (run := self._run) and not run.is_over:
            self._end_run(run)
            run.is_over, main = True, run.all[0]
            end = Sample(
                run.number, main.name, main.last + 1, 0.0, "", 0, False, None, None, None, True
            )
            self._reporter.sample(lambda: end)

    def _end_run(self, run: _Run) -> None:
        for stepper in (one for one in run.all if one.unreported):
            self._report(stepper, None, None)

    def _stepper_of(self, optimizer: Any, step: int, now: float) -> tuple[_Run, _Stepper] | None:
        """A run ends when its steps go back, or another optimizer takes the place of one."""
        run = self._run
        if run and (known := run.steppers.get(optimizer)) and step > known.last and not run.is_over:
            return run, known
        site = frames.site_of(frames.cell_frame(sys._getframe()))
        if (
            run is None
            or known
            or run.is_over
            or any(one.site == site and one.taken > 1 for one in run.all)
        ):
            if run:
                self._end_run(run)
            if (number := run.number + 1 if run else 0) >= _MOST_RUNS:
                self._is_on = False
                return None
            run = self._run = _Run(number, now)
        if len(run.all) >= _MOST_OPTIMIZERS:
            return None
        name = settings.name_of(optimizer, self._namespace)
        name += f" {len(run.all) + 1}" * any(one.name == name for one in run.all)
        run.all.append(run.steppers.setdefault(optimizer, _Stepper(name, site, step)))
        run.options |= settings.of_optimizer(len(run.all), optimizer)
        return run, run.all[-1]

    def _settings(self, run: _Run) -> dict[str, str]:
        now = settings.of_variables(self._namespace, *self._no_settings())
        first = now if run.variables is None else run.variables
        run.variables = {path: text for path, text in first.items() if now.get(path) == text}
        return run.options | run.variables

    def _pace(self, now: float, last_began: float, issued: int) -> Pace | None:
        paced, self._paced = self._paced, (now, Cursor.seconds_loading)
        if paced is None:
            return None
        (then, loaded), began = paced, self._steps.began
        operations = [
            (key, when - began) for key, when in self._op_log.issued_after(issued, _MOST_OPERATIONS)
        ]
        on_cpu = self._device.type == "cpu"
        memory = self._process.memory_info().rss if on_cpu else cuda.memory(self._device).current
        loading, done = Cursor.seconds_loading - loaded, self._tracker.share_done()
        return Pace(now - then, loading, began - last_began, operations, memory, done)

    def _report(self, stepper: _Stepper, pace: Pace | None, news: dict[str, str] | None) -> None:
        assert stepper.unreported is not None
        (run, step, seconds, losses, scale, rate), stepper.unreported = stepper.unreported, None
        count, tensors = len(losses), []
        if losses:
            total = functools.reduce(lambda a, b: a.float() + b.to(a.device), losses)
            tensors.append(total if scale is None else total / scale.to(total.device))
        if is_a(rate, torch.Tensor):
            tensors.append(rate)
        known = Sample(
            run, stepper.name, step, seconds, "", count, scale is not None, None, pace, news
        )

        def make(*values: torch.Tensor) -> Sample:
            lr = values[-1] if is_a(rate, torch.Tensor) else rate
            loss = repr(values[0].item()) if count else ""
            return replace(known, loss=loss, rate=None if lr is None else float(lr))

        self._reporter.sample(make, *tensors)


def stride_within(steps: float) -> int:
    # A power of two, so that ranks which judge their pace differently still meet.
    return 1 << max(int(steps).bit_length() - 1, 0)
