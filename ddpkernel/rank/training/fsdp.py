"""The handler for FSDP2 models, made with fully_shard."""

import weakref
import zlib
from traceback import walk_tb
from types import TracebackType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddpkernel.protocol.training import GetTrainingState, ModelState
from ddpkernel.rank.compat import c10d, fsdp


class FsdpHandler:
    kind = "FSDP2"

    def __init__(self) -> None:
        self.steps = 0  # of optimizers over DTensors, in this cell
        self._at_start: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        self._failed_in_a_module = False
        register_optimizer_step_post_hook(self._count_step)

    def models(self) -> list[Any]:
        return fsdp.roots()

    def key(self, model: Any) -> str:
        # Models built alike share one, since ranks may collect old ones at different times.
        return str(zlib.crc32(repr([name for name, _ in model.named_parameters()]).encode()))

    def begin_cell(self, model: Any) -> None:
        self._failed_in_a_module = False
        self._at_start[model] = _progress(model)

    def _count_step(self, optimizer: Any, *_: Any) -> None:
        """Shards have no replica to be compared with, so steps are counted instead."""
        if torch.compiler.is_compiling():  # a changing count would make it compile every step
            return
        first = next((p for group in optimizer.param_groups for p in group["params"]), None)
        self.steps += c10d.local_part(first) is not first

    def note_failure(self, traceback: TracebackType | None) -> None:
        """FSDP works through hooks, so a failed forward shows only the module's own frames."""
        files = (frame.f_code.co_filename for frame, _ in walk_tb(traceback))
        inside = ("/torch/nn/modules/", "/torch/autograd/")
        self._failed_in_a_module = any(part in file for file in files for part in inside)

    def state(self, model: Any, request: GetTrainingState, in_cell: bool) -> ModelState:
        # A step that an earlier cell began, and this one left alone, can go on.
        progress, failed = _progress(model), request.failed
        return ModelState(
            self.key(model),
            needs_reset=failed and in_cell and progress != self._at_start.get(model, ((), ())),
            suspect=failed and (request.communicated or (in_cell and self._failed_in_a_module)),
            mid_step=bool(progress[0]),
        )

    def reset(self, model: Any) -> None:
        fsdp.reset(model)


def _progress(root: Any) -> tuple[tuple[object, ...], tuple[object, ...]]:
    """Both parts are empty for a model at rest."""
    return fsdp.mid_step(root), fsdp.gathered(root)
