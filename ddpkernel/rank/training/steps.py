"""Counts optimizer steps, and stops a rank between two of them.

A stop has three phases, which front/supervise/stop_at_step.py drives with MeetAt:

1. Hold. The rank waits before any further step, and reports how many it has begun.
2. Level. The limit is the largest count, or one more if a quick iteration is under way. A rank
   that is behind runs on to it. It can, since whoever began a step has passed rank/gate.py.
3. Stop. Past the limit, the rank runs what follows a step (the scheduler, `step += 1`), and gets
   its KeyboardInterrupt at the top of the next iteration. If it has passed that, or its loop is not
   known (rank/loops), it gets it at the next training forward, backward or step. The front halts
   one that takes too long to get there.

An iteration may step several optimizers. It lasts until one of them comes round again, and a rank
past the limit finishes it.
"""

import functools
import math
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, MutableMapping, Sequence
from types import FrameType
from typing import Any, Protocol

import torch

from ddpkernel.protocol.training import MeetAt, Progress
from ddpkernel.rank import frames, patches, profile_function
from ddpkernel.rank.compat import cuda, modules
from ddpkernel.rank.compat.c10d import not_inlined, untraced
from ddpkernel.rank.interrupts import Interrupts
from ddpkernel.rank.training.optimizers import Optimizers

_PACED_OVER = 20  # iterations
_LOOK_AHEAD_SIGNAL = 41  # only the main thread can set its own profile function
_counter: "Steps | None" = None  # not in a closure, since a cell's optimizer class gets pickled


class Listener(Protocol):
    """May take its time, and may raise before a step to keep it from beginning."""

    def step_begins(self, optimizer: Any) -> None: ...
    def step_ends(self, optimizer: Any) -> None: ...


class Gate(Protocol):
    """See rank/gate.py."""

    @property
    def is_holding(self) -> bool: ...
    def await_operations(self) -> None: ...
    def await_peers(self, optimizer: Any, sleep: Callable[[float], object]) -> None: ...
    def note_queued(self, optimizer: Any) -> None: ...


class Steps:
    def __init__(self, interrupts: Interrupts, optimizers: Optimizers, gate: Gate) -> None:
        global _counter
        _counter = self
        self._interrupts, self._optimizers = interrupts, optimizers
        self._gate = gate
        self.captured: MutableMapping[Any, None] = {}  # by the latest CUDA graph
        self.listeners: Sequence[Listener] = ()
        self.scaler: Any = None  # that the step under way goes through
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._order: MeetAt | None = None
        self._entered = False  # some step() is on the stack, though it may not have begun to update
        self._pauses: dict[str, tuple[int, float]] = {}  # each with its limit and its end
        self._paused = False
        self.knows_the_loop: Callable[[], bool] = lambda: False
        self.begin("")
        signal.signal(_LOOK_AHEAD_SIGNAL, lambda *_: self._look_ahead())
        # So that a child counts no step.
        os.register_at_fork(after_in_child=lambda: setattr(self, "_entered", True))
        patches.wrap("torch.optim:Optimizer.profile_hook_step", _inside_the_hooks)
        patches.wrap("torch.amp:GradScaler.step", _around_a_scaled_step)

    def begin(self, token: str) -> None:
        with self._lock:
            self._token, self.begun, self._in_step = token, 0, False
            self._iteration: dict[int, None] = {}  # the optimizers stepped in it, by id
            self.save_at: int | None = None  # the step that the front has named
            self._per_iteration = 0  # how many the last one had
            self._ended, self._pace, self._first = -math.inf, math.inf, math.inf
            self._beginnings = deque([-math.inf], _PACED_OVER)  # of the last iterations

    def end(self) -> bool:
        """Returns whether the cell has outrun a stop."""
        if sys.getprofile() == self._stop_at_training:
            profile_function.remove()
        profile_function.resume_collecting()
        return self._stopping and self.begun > 0 and not self._interrupts.halted

    @property
    def _stopping(self) -> bool:
        return self._order is not None and self._order.token == self._token

    def meet_at(self, order: MeetAt) -> Progress:
        # From the control thread.
        with self._lock:
            is_running = self._interrupts.token == self._token
            if order.purpose == "pause":
                limit, now = self.begun if order.step is None else order.step, time.monotonic()
                pauses = {**self._pauses, order.token: (limit, now + order.seconds)}
                self._pauses = {token: pause for token, pause in pauses.items() if pause[1] > now}
            elif order.purpose == "save" and order.token == self._token:
                self.save_at = order.step
            elif order.purpose == "stop":
                news, self._order = order != self._order, order
                if news and is_running and self._past_the_limit():
                    signal.pthread_kill(threading.main_thread().ident or 0, _LOOK_AHEAD_SIGNAL)
            self._changed.notify_all()
            is_meant = is_running if order.purpose == "pause" else order.token == self._token
            return self._progress() if is_meant else Progress()  # or its cell has yet to begin

    def _progress(self) -> Progress:
        return Progress(
            begun=self.begun,
            in_step=self._in_step,
            scheduler_due=self._optimizers.scheduler_is_due(),
            idle=min(time.monotonic() - self._ended, 1e9),
            pace=min(self._pace, 1e9),
            per_iteration=max(self._per_iteration, len(self._iteration)),
            per_second=self.per_second,
            seconds=self.seconds,
            halted=self._interrupts.halted,
            paused=self._paused or self._gate.is_holding,
        )

    def _must_wait(self) -> bool:
        if self._order and self._stopping:
            return self._order.step is None
        now = time.monotonic()
        return any(self.begun >= limit and now < end for limit, end in self._pauses.values())

    def _wait_while_held(self) -> None:
        try:
            while self._must_wait():
                self._paused = True
                self._interrupts.give_up_if_halted()
                self._changed.wait(0.05)
        finally:
            self._paused = False

    def recent_rate(self) -> float:
        """Iterations a second. It falls while the next one is overdue."""
        with self._lock:
            times = [began for began in self._beginnings if began > -math.inf]
        if len(times) < 2:
            return 0.0
        mean = (times[-1] - times[0]) / (len(times) - 1)
        return 1 / max(mean, time.monotonic() - times[-1], 1e-6)

    @property
    def seconds(self) -> float:
        """From the beginning of the cell's first step to the end of its last."""
        return max(self._ended - self._first, 0.0)

    @property
    def began(self) -> float:
        """When the last iteration's first step did, which is about alike on all ranks."""
        return self._beginnings[-1]

    @property
    def is_between_steps(self) -> bool:
        return not (self._in_step or frames.in_user_thread() or cuda.capturing())

    @property
    def per_second(self) -> float:
        return max(self._per_iteration, 1) / max(self._pace, 1e-6)

    @property
    def iteration_is_over(self) -> bool:
        all_stepped = len(self._iteration) >= self._per_iteration
        return all_stepped and not self._optimizers.scheduler_is_due()

    def comes_round(self, optimizer: Any) -> bool:
        """Whether its step would begin an iteration."""
        return id(optimizer) in self._iteration or not self._iteration

    def _past_the_limit(self) -> bool:
        limit = self._order.step if self._order and self._stopping else None
        return limit is not None and self.begun >= limit and not self._in_step

    def run(self, step: Callable[[], object], optimizer: Any) -> None:
        """Has the function count as a step of the optimizer."""
        _step(step, optimizer, (), {})

    @untraced
    def enter(self, optimizer: Any) -> bool:
        """Whether this is an outermost step() of the cell's own."""
        if self._entered or self._interrupts.token != self._token or frames.in_user_thread():
            return False
        if cuda.capturing():  # it is taken when the graph is replayed
            self.captured[optimizer] = None
            return False
        self._entered = True
        return True

    @untraced
    def begin_update(self, optimizer: Any) -> None:
        """It raises where the rank is to stop, and past it the step must be finished."""
        self._gate.await_operations()
        if not self._in_step:  # or LBFGS has called its closure again
            self._begin_step(optimizer)
        self._gate.note_queued(optimizer)

    def _begin_step(self, optimizer: Any) -> None:
        for listener in self.listeners:
            listener.step_begins(optimizer)
        with self._lock:
            comes_round = self.comes_round(optimizer)
            if self._order or self._pauses:
                self._wait_while_held()
                if self._past_the_limit() and comes_round and not self._interrupts.halted:
                    self._interrupts.raise_now()
            # Under the lock, so the last rank to arrive has begun before it can be held.
            self._gate.await_peers(optimizer, self._changed.wait)
            if comes_round:
                now, self._per_iteration = time.monotonic(), len(self._iteration)
                self._pace = now - self._beginnings[-1]
                self._beginnings.append(now)
                self._first = min(self._first, now)
                self._iteration = {}
            self._iteration[id(optimizer)] = None
            self._optimizers.step_begins(optimizer, self.begun + 1)
            self.begun, self._in_step = self.begun + 1, True

    @untraced
    def leave(self, optimizer: Any, whole: bool) -> None:
        self._entered = False
        if self._in_step:
            self._optimizers.step_ends(optimizer, whole)
            self._ended, self._in_step = time.monotonic(), False
            for listener in self.listeners if whole else ():
                listener.step_ends(optimizer)
            if self._order is not None and not self.knows_the_loop():
                self._look_ahead()

    def stops_here(self) -> bool:
        """Between two iterations."""
        is_due = self._order is not None and self._past_the_limit()
        return is_due and self.iteration_is_over and not self._interrupts.halted

    def stop(self) -> None:
        self._interrupts.raise_now()

    def _look_ahead(self) -> None:
        running = self._interrupts.token == self._token and not self._interrupts.halted
        if running and self._past_the_limit() and sys.getprofile() is None:
            profile_function.install(self._stop_at_training)

    @untraced
    def _stop_at_training(self, frame: FrameType, event: str, _: Any) -> None:
        """A profile function, so that models need no hook, and compiled ones no new graph."""
        if event == "call" and modules.starts_training(frame) and self.stops_here():
            self.stop()


@not_inlined
def _step(function: Any, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    steps = _counter
    if steps is None or not steps.enter(optimizer):
        return function(*args, **kwargs)
    whole = False
    try:
        if (kwargs or args[1:]) and (gated := _with_gated_closure(steps, function, args, kwargs)):
            args, kwargs = gated
        else:
            steps.begin_update(optimizer)
        result = function(*args, **kwargs)
        whole = True
        return result
    finally:
        steps.leave(optimizer, whole)


@untraced
def _with_gated_closure(
    steps: Steps, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Torch's optimizers change nothing before their closure returns, so the step begins there.

    Lightning runs the whole forward and backward in one.
    """
    closure = kwargs.get("closure", args[1] if len(args) == 2 else None)
    if closure is None or not callable(closure) or not function.__module__.startswith("torch."):
        return None

    @not_inlined
    def gated() -> Any:
        loss = closure()
        steps.begin_update(args[0])
        return loss

    return (args[0],), {**kwargs, "closure": gated}


def _inside_the_hooks(add_hooks: Any) -> Any:
    # So that a hook of the user's that raises is not taken for a torn step.

    def count_then_add_hooks(function: Any) -> Any:
        @functools.wraps(function)
        def step(*args: Any, **kwargs: Any) -> Any:
            return _step(function, args[0], args, kwargs)

        return add_hooks(step)

    return staticmethod(count_then_add_hooks)


def _around_a_scaled_step(real: Any) -> Any:
    """One that the scaler skips counts too, since it changes the scale."""

    @functools.wraps(real)
    def step(scaler: torch.amp.GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if _counter is None or not scaler.is_enabled():
            return real(scaler, optimizer, *args, **kwargs)
        _counter.scaler = scaler
        try:
            return _step(real, optimizer, (scaler, optimizer, *args), kwargs)
        finally:
            _counter.scaler = None

    return step
