"""Finds the moments in a running cell at which an automatic save is staged.

That is where Stop would stop: at the top of the iteration after a step. In a loop that is not
known, it is at the next training forward. By then that loop may have drawn its next batch, so the
random states are from where it came round.
"""

import sys
import types
from collections.abc import Mapping
from typing import Any

import torch

from ddpkernel.boundary import contained
from ddpkernel.protocol.execute import Execute
from ddpkernel.protocol.saves import Kind
from ddpkernel.rank import frames, profile_function
from ddpkernel.rank.compat import modules
from ddpkernel.rank.compat.c10d import untraced
from ddpkernel.rank.saves.saver import Saver
from ddpkernel.rank.saves.staging import Earlier, Staged, Stager
from ddpkernel.rank.state import live, randomness
from ddpkernel.rank.state.find import by_path, is_a
from ddpkernel.rank.statements.uses import Uses
from ddpkernel.rank.training import optimizers
from ddpkernel.rank.training.steps import Steps


class Automatic:
    def __init__(
        self, namespace: Mapping[str, Any], steps: Steps, stager: Stager, saver: Saver
    ) -> None:
        self._namespace, self._steps, self._stager, self._saver = namespace, steps, stager, saver
        self.begin(None)

    def begin(self, request: Execute | None) -> None:
        self._token, self._every = (request.token, request.save_every) if request else ("", None)
        self._first_is_due = bool(request and request.save_first)
        self._at_start: Staged | None = None
        self._last: Any = None  # the optimizer that stepped
        self._due: int | None = None  # the count of steps at which a save fell due
        self._loop: dict[types.FrameType, list[int]] = {}  # its place at the step, and since
        self._generators: list[Any] = []
        self._earlier: Earlier | None = None

    def end(self) -> None:
        """A save that is still due is left to the one at the cell's end."""
        self._stop_looking()
        self.begin(None)

    def statement_begins(self, uses: Uses, code: types.CodeType) -> None:
        """By a cell's first step a forward has run, so that save is of how its statement began."""
        self._at_start = None
        if self._first_is_due:
            read = {name: self._namespace[name] for name in uses.reads if name in self._namespace}
            if any(is_a(one, torch.optim.Optimizer) for one in by_path(read).values()):
                with contained:  # the step will try again, and say why
                    self._at_start = self._saver.copy(code)

    def step_begins(self, optimizer: Any) -> None:
        if self._first_is_due:
            start, self._at_start, self._first_is_due = self._at_start, None, False
            known = start.training.optimizers.values() if start else ()
            start = start if any(optimizer in live.layers(one) for one in known) else None
            self._stage("first", 0, optimizer, start)
        if self._due is not None and self._steps.comes_round(optimizer):
            self.take()  # no forward was seen

    def step_ends(self, optimizer: Any) -> None:
        periodic = self._every and optimizers.steps_of(optimizer) % self._every == 0
        if self._due is None and (periodic or self._steps.begun == self._steps.save_at):
            self._due, self._last = self._steps.begun, optimizer
            if self._steps.knows_the_loop():
                return
            self._generators = [*self._stager.generators(_stack()).values()]
            if sys.getprofile() is None:
                profile_function.install(self._look)
            elif sys.gettrace() is None:  # the user's profiler stays in its place
                sys.settrace(self._look)
        if self._due is not None:
            self._last = optimizer
            self._earlier, self._loop = None, {frame: [frame.f_lasti] * 2 for frame in _stack()}
            for frame in self._loop if sys.gettrace() == self._look else ():
                frame.f_trace = self._look

    def is_due(self) -> bool:
        return self._due is not None and self._steps.iteration_is_over

    @untraced
    def _look(self, frame: types.FrameType, event: str, _: Any) -> None:
        caller = frame.f_back if event == "call" else frame if event in ("c_call", "line") else None
        if caller is not None and (places := self._loop.get(caller)):
            at_step, last = places
            places[1] = caller.f_lasti
            if last >= at_step >= caller.f_lasti:  # it has jumped back past the step
                states = [(one, randomness.state_of(one)) for one in self._generators]
                self._earlier = Earlier(randomness.default_states(self._stager.device), states)
        if event == "call" and modules.starts_training(frame) and self._steps.iteration_is_over:
            self.take()

    def _stop_looking(self) -> None:
        if sys.getprofile() == self._look:
            profile_function.remove()
        if sys.gettrace() == self._look:
            sys.settrace(None)
            for frame in self._loop:
                frame.f_trace = None
        self._due, self._loop, self._generators, self._last = None, {}, [], None

    def take(self) -> None:
        due, last = self._due, self._last
        self._stop_looking()
        if due is not None:
            self._stage("periodic", due, last, None)

    def _stage(self, kind: Kind, begun: int, optimizer: Any, copy: Staged | None) -> None:
        earlier, self._earlier = self._earlier, None
        label = f"{kind} {begun} {self._token}"
        self._saver.stage_in_training(label, optimizer, _stack(), earlier, copy)


def _stack() -> list[types.FrameType]:
    return frames.callers()[::-1]
