"""The handler for FSDP2 models, made with fully_shard."""

import weakref
import zlib
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

from ddpkernel.protocol.training import GetTrainingState, ModelState
from ddpkernel.rank.compat import fsdp, modules


class GradientMarks:
    """On NCCL, FSDP counts a backward as done although its collectives never ran."""

    def __init__(self) -> None:
        self._at_start: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()

    def note(self, model: Any, parameters: Iterable[Any]) -> None:
        self._at_start[model] = [(weakref.ref(g), modules.version(g)) for g in _some(parameters)]

    def may_be_unreduced(
        self, model: Any, parameters: Iterable[Any], request: GetTrainingState
    ) -> bool:
        before = {(id(gradient()), version) for gradient, version in self._at_start.get(model, ())}
        new = any((id(g), modules.version(g)) not in before for g in _some(parameters))
        return new and bool(request.aborted_in_backward)


def _some(parameters: Iterable[Any]) -> list[Any]:
    """Of their gradients."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    return gradients[:1] + gradients[-1:]


class FsdpHandler:
    kind = "FSDP2"
    spans_cells = True

    def __init__(self) -> None:
        self._at_start: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        self._gradients = GradientMarks()
        self._failed_in_a_module = False

    def models(self) -> list[Any]:
        return fsdp.roots()

    def key(self, model: Any) -> str:
        return key_by_parameters(model)

    def begin_cell(self, model: Any) -> None:
        self._failed_in_a_module = False
        self._at_start[model] = _progress(model)
        self._gradients.note(model, fsdp.sharded_parameters(model))

    def note_failure(self, passed: Sequence[FrameType]) -> None:
        """FSDP works through hooks, so a failed forward shows only the module's own frames."""
        files = (frame.f_code.co_filename for frame in passed)
        inside = ("/torch/nn/modules/", "/torch/autograd/")
        self._failed_in_a_module = any(part in file for file in files for part in inside)

    def state(self, model: Any, request: GetTrainingState, in_cell: bool) -> ModelState:
        # A step that an earlier cell began, and this one left alone, can go on.
        progress, failed = _progress(model), request.failed
        touched = failed and in_cell and progress != self._at_start.get(model, ((), ()))
        parameters = fsdp.sharded_parameters(model)
        unreduced = in_cell and self._gradients.may_be_unreduced(model, parameters, request)
        return ModelState(
            self.key(model),
            needs_reset=touched or unreduced,
            suspect=failed and (request.communicated or (in_cell and self._failed_in_a_module)),
            mid_step=bool(progress[0]) or unreduced,
        )

    def reset(self, model: Any, out_of_phase: bool) -> None:
        fsdp.reset(model)


def key_by_parameters(model: Any) -> str:
    """Models built alike share one, since ranks may collect old ones at different times."""
    return str(zlib.crc32(repr([name for name, _ in model.named_parameters()]).encode()))


def _progress(root: Any) -> tuple[tuple[object, ...], tuple[object, ...]]:
    # Both parts are empty for a model at rest.
    return fsdp.mid_step(root), fsdp.gathered(root)
