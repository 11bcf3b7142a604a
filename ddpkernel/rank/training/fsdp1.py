"""The handler for FullyShardedDataParallel models."""

import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any

from torch.nn.modules.module import register_module_module_registration_hook

from ddpkernel.protocol.training import GetTrainingState, ModelState
from ddpkernel.rank.compat import fsdp1
from ddpkernel.rank.training.fsdp import GradientMarks, key_by_parameters


class Fsdp1Handler:
    kind = "FSDP"
    spans_cells = True

    def __init__(self) -> None:
        self._wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._at_start: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        self._gradients = GradientMarks()
        register_module_module_registration_hook(self._note_wrapper)

    def _note_wrapper(self, module: Any, name: str, _: Any) -> None:
        if name == fsdp1.WRAPPED_MODULE:
            self._wrappers.add(module)

    def wrappers(self) -> list[Any]:
        return list(self._wrappers)

    def models(self) -> list[Any]:
        return [wrapper for wrapper in list(self._wrappers) if fsdp1.is_root(wrapper)]

    def key(self, model: Any) -> str:
        return f"1:{key_by_parameters(model)}"

    def begin_cell(self, model: Any) -> None:
        self._at_start[model] = fsdp1.progress(model)
        self._gradients.note(model, model.parameters())

    def note_failure(self, passed: Sequence[FrameType]) -> None:
        pass

    def state(self, model: Any, request: GetTrainingState, in_cell: bool) -> ModelState:
        # A step that an earlier cell began, and this one left alone, can go on.
        progress = fsdp1.progress(model)
        touched = in_cell and progress != self._at_start.get(model) and any(progress)
        unreduced = in_cell and self._gradients.may_be_unreduced(model, model.parameters(), request)
        return ModelState(
            self.key(model),
            needs_reset=(request.failed and touched) or unreduced,
            mid_step=bool(progress[0]) or unreduced,
        )

    def reset(self, model: Any, out_of_phase: bool) -> None:
        fsdp1.reset(model)
