"""Finds the moments in a running cell at which an automatic save is staged.

That is where Stop would stop: past a whole step and what follows it, at the next training forward.
By then the loop may have drawn its next batch, so the random states are from the top of the loop.
"""

import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from ddpkernel.protocol.saves import Kind, Pace, SaveAt
from ddpkernel.rank import frames
from ddpkernel.rank.compat import modules
from ddpkernel.rank.compat.c10d import untraced
from ddpkernel.rank.saves.staging import Stager
from ddpkernel.rank.training import optimizers
from ddpkernel.rank.training.steps import Steps

Earlier = Mapping[str, Any]  # parts of the rank's own file, from before the moment of staging


class Automatic:
    def __init__(
        self, steps: Steps, stager: Stager, stage: Callable[[Kind, int, Earlier], None]
    ) -> None:
        self._steps, self._stager, self._stage = steps, stager, stage
        self.begin("", None)

    def begin(self, token: str, every: int | None) -> None:
        self._token, self.every = token, every
        self._named_step: int | None = None
        self._due: int | None = None  # the count of steps at which a save fell due
        self._loop: dict[types.FrameType, list[int]] = {}  # its place at the step, and since
        self._generators: Mapping[Any, Any] = {}
        self._earlier: Earlier = {}
        self._profile: Any = None

    def end(self, finished: bool) -> None:
        if finished:
            self._earlier = {}  # no iteration is left to draw anything again
            self._take()
        self._stop_looking()
        self.begin("", None)

    def save_at(self, request: SaveAt) -> Pace:
        # From the control thread.
        if request.token != self._token:
            return Pace(0, 0.0)
        self._named_step = request.begun
        return Pace(self._steps.begun, self._steps.per_second)

    def step_begins(self, optimizer: Any) -> None:
        if self._due is not None and self._steps.comes_round(optimizer):
            self._take()  # no forward was seen

    def step_ends(self, optimizer: Any) -> None:
        periodic = self.every and optimizers.steps_of(optimizer) % self.every == 0
        if self._due is None and (periodic or self._steps.begun == self._named_step):
            self._due, self._generators = self._steps.begun, self._stager.generators()
            self._profile = sys.getprofile()
            sys.setprofile(self._look_for_the_next_iteration)
        if self._due is not None:
            self._earlier = {}
            self._loop = {f: [f.f_lasti] * 2 for f in frames.users_stack(sys._getframe())}

    @untraced
    def _look_for_the_next_iteration(self, frame: types.FrameType, event: str, _: Any) -> None:
        caller = frame.f_back if event == "call" else frame if event == "c_call" else None
        if caller is not None and (places := self._loop.get(caller)):
            at_step, last = places
            places[1] = caller.f_lasti
            if last >= at_step >= caller.f_lasti:  # it has jumped back past the step
                self._earlier = self._stager.randomness(self._generators)
        if event == "call" and modules.starts_training(frame) and self._steps.iteration_is_over:
            self._take()

    def _stop_looking(self) -> None:
        if sys.getprofile() == self._look_for_the_next_iteration:
            sys.setprofile(self._profile)
        self._due, self._loop = None, {}

    def _take(self) -> None:
        due = self._due
        self._stop_looking()
        if due is not None:
            self._stage("periodic", due, self._earlier)
