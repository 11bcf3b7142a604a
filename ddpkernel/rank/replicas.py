"""Keeps track of DDP and FSDP models, so that a half-done step can be undone."""

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from types import TracebackType
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddpkernel.model.requests import Replica
from ddpkernel.rank import torch_private


class Replicas:
    def __init__(self, position: Callable[[Any], tuple[str, str]]) -> None:
        """position(handle) gives a group's key, and a point in its history that members share."""
        self._position = position
        self.keys: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._made_at: Counter[str] = Counter()
        self._torn: weakref.WeakSet[Any] = weakref.WeakSet()
        self.sharded_torn = False
        self.sharded_steps = 0  # of optimizers over DTensors, in this cell
        torch_private.after_reducer_is_built(self._register)
        register_optimizer_step_post_hook(self._count_step)

    def _count_step(self, optimizer: Any, *_: Any) -> None:
        """Shards have no replica to be compared with, so steps are counted instead."""
        if torch.compiler.is_compiling():  # a changing count would make it compile every step
            return
        first = next((p for group in optimizer.param_groups for p in group["params"]), None)
        self.sharded_steps += torch_private.local_part(first) is not first

    def _register(self, model: Any) -> None:
        if model not in self.keys:
            position = "@".join(self._position(model.process_group))
            self._made_at = Counter({position: self._made_at[position] + 1})
            self.keys[model] = f"{position}+{self._made_at[position]}"

    def note_failure(self, traceback: TracebackType | None) -> None:
        while traceback is not None:
            frame, traceback = traceback.tb_frame, traceback.tb_next
            file = frame.f_code.co_filename
            model = file.endswith("nn/parallel/distributed.py") and frame.f_locals.get("self")
            if isinstance(model, DistributedDataParallel):
                self._torn.add(model)
            # FSDP works through hooks, so a failed forward shows only the module's own frames.
            self.sharded_torn |= "/torch/nn/modules/" in file or "/torch/autograd/" in file

    def survey(self, namespace: Mapping[str, Any], checksums: bool) -> tuple[Replica, ...]:
        models = {id(model): model for model in list(self.keys)}
        names = {id(v): k for k, v in list(namespace.items()) if id(v) in models and k[0] != "_"}
        return tuple(
            Replica(
                key=self.keys[model],
                name=names.get(identity, ""),
                group=self._position(model.process_group)[0],
                phase=torch_private.reducer_phase(model),
                torn=model in self._torn or torch_private.reducer_is_midway(model),
                checksum=_checksum(model) if checksums else None,
            )
            for identity, model in models.items()
        )

    def reset(self, keys: Collection[str], sharded: bool) -> None:
        for model, key in list(self.keys.items()):
            if key in keys:
                torch_private.renew_reducer(model)
                self._torn.discard(model)
        if sharded:
            for root in torch_private.sharded_roots():
                torch_private.reset_sharded(root)
            self.sharded_torn = False


def _checksum(model: Any) -> int:
    """Of the parameters' bits. Buffers are left out, since they differ in healthy training."""
    sums = []
    for parameter in torch_private.synced_parameters(model):
        data = torch_private.local_part(parameter).detach().reshape(-1)
        bits = data.view(torch.int32 if data.element_size() % 4 == 0 else torch.uint8)
        sums += [piece.sum(dtype=torch.int64) for piece in bits.split(1 << 22)]
    return hash(tuple(int(total) for total in sums))
