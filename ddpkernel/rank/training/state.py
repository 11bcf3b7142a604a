"""All that a rank knows of its training, behind one object."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

from ddpkernel.boundary import contained
from ddpkernel.protocol.training import Counter, GetTrainingState, OptimizerState, TrainingState
from ddpkernel.rank.compat import modules
from ddpkernel.rank.state.find import module_names
from ddpkernel.rank.training.counters import Counters
from ddpkernel.rank.training.ddp import DdpHandler
from ddpkernel.rank.training.fsdp import FsdpHandler
from ddpkernel.rank.training.fsdp1 import Fsdp1Handler
from ddpkernel.rank.training.models import MODEL_SECONDS, Handler, Models
from ddpkernel.rank.training.optimizers import Optimizers
from ddpkernel.rank.training.pipelines import PipelineHandler
from ddpkernel.rank.training.scalers import discard_scaled_steps


class Training:
    def __init__(
        self,
        namespace: Mapping[str, Any],
        position: Callable[[Any], tuple[str, str]],
        run_with_deadline: Callable[[Callable[[], Any], float], Any],
    ) -> None:
        self._namespace, self._run = namespace, run_with_deadline
        self.ddp = DdpHandler(position)
        self._fsdp, self.fsdp1 = FsdpHandler(), Fsdp1Handler()
        handlers = (self.ddp, self._fsdp, self.fsdp1, PipelineHandler())
        self.models = Models(handlers, namespace, run_with_deadline)
        self._counters = Counters(namespace)
        self.optimizers = Optimizers(namespace, self._counters)
        self.cell_id = ""
        self._failed_in: Callable[[], Any] = lambda: None

    def begin_cell(self, cell_id: str) -> None:
        if cell_id != self.cell_id:
            self.cell_id, self._failed_in = cell_id, lambda: None
            self.models.begin_cell()
            self.optimizers.begin_cell()
            self._counters.begin_cell()

    def note_failure(self, passed: Sequence[FrameType]) -> None:
        self.models.note_failure(passed)
        if (module := modules.outermost_module_on(passed)) is not None:
            self._failed_in = weakref.ref(module)

    def before_load(self, untrained: bool) -> None:
        """Lets go of gathered weights. A first step needs DDP's first layout of buckets, too."""
        handlers: list[Handler] = [self._fsdp, self.fsdp1, *[self.ddp] * untrained]
        for handler in handlers:
            for model in handler.models():
                with contained:  # one that is broken has been named
                    handler.reset(model, False)

    def state(self, request: GetTrainingState) -> TrainingState:
        in_cell = request.cell_id == self.cell_id  # or this rank sat it out
        models, errors = self.models.states(request, in_cell)
        optimizers, counters = [], {}
        with contained:  # then nothing is claimed of them
            if request.optimizers:
                optimizers, counters = self._run(
                    lambda: self._optimizers_and_counters(in_cell), MODEL_SECONDS
                )
        module = self._failed_in() if in_cell else None
        failed_in = (
            None if module is None else module_names(self._namespace, [module]).get(id(module), "")
        )
        return TrainingState(tuple(models), tuple(errors), tuple(optimizers), counters, failed_in)

    def _optimizers_and_counters(
        self, in_cell: bool
    ) -> tuple[list[OptimizerState], dict[str, Counter]]:
        discard_scaled_steps(self._namespace)
        replicated: set[int] = set()
        with contained:
            replicated = self.ddp.replicated_parameters()
        return self.optimizers.states(in_cell, replicated), self._counters.states(in_cell)
