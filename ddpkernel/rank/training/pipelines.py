"""The handler for the schedules of torch.distributed.pipelining."""

from collections.abc import Sequence
from types import FrameType
from typing import Any

from ddpkernel.protocol.training import GetTrainingState, ModelState
from ddpkernel.rank.compat import pipelining


class PipelineHandler:
    kind = "pipeline"
    spans_cells = False

    def __init__(self) -> None:
        self._cut: set[int] = set()  # the schedules that the cell's error passed through, by id

    def models(self) -> list[Any]:
        return pipelining.schedules()

    def key(self, model: Any) -> str:
        return pipelining.describe(model)

    def begin_cell(self, model: Any) -> None:
        pass

    def note_failure(self, passed: Sequence[FrameType]) -> None:
        self._cut = set(map(id, pipelining.schedules_on(passed)))

    def state(self, model: Any, request: GetTrainingState, in_cell: bool) -> ModelState:
        cut = (in_cell and id(model) in self._cut) or pipelining.has_leftovers(model)
        return ModelState(
            self.key(model), needs_reset=cut, mid_step=cut, phase=pipelining.set_up(model)
        )

    def reset(self, model: Any, out_of_phase: bool) -> None:
        self._cut.discard(id(model))
        pipelining.reset(model, set_up_again=out_of_phase)
