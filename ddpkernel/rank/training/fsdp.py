"""Keeps track of FSDP2 models, so that a half-done step can be undone, and no other."""

import contextlib
import weakref
import zlib
from collections.abc import Collection, Mapping
from traceback import walk_tb
from types import TracebackType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddpkernel.protocol.repair import Shard
from ddpkernel.rank.compat import c10d, models
from ddpkernel.rank.training.find_objects import module_names


class Sharded:
    def __init__(self) -> None:
        self.steps = 0  # of optimizers over DTensors, in this cell
        self._at_start: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        self._failed_in_a_module = False
        register_optimizer_step_post_hook(self._count_step)

    def begin_cell(self) -> None:
        self.steps, self._failed_in_a_module = 0, False
        for root in models.sharded_roots():
            with contextlib.suppress(Exception):  # a broken model must not stop cells from running
                self._at_start[root] = _progress(root)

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

    def rank_state(self, namespace: Mapping[str, Any], in_cell: bool) -> tuple[Shard, ...]:
        states = {root: models.mid_step(root) for root in models.sharded_roots()}
        names = module_names(namespace, states)
        return tuple(
            Shard(
                key=_key(root),
                name=names.get(id(root), ""),
                mid_step=bool(state),
                touched=in_cell and _progress(root) != self._at_start.get(root, ()),
                torn=in_cell and self._failed_in_a_module,
            )
            for root, state in states.items()
        )

    def reset(self, keys: Collection[str]) -> None:
        for root in models.sharded_roots() if keys else ():
            if _key(root) in keys:
                models.reset_sharded(root)


def _progress(root: Any) -> tuple[object, ...]:
    """Empty for a model at rest."""
    return models.mid_step(root) + models.gathered(root)


def _key(root: Any) -> str:
    """Models built alike share one, since ranks may collect old ones at different times."""
    return str(zlib.crc32(repr([name for name, _ in root.named_parameters()]).encode()))
