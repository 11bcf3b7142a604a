"""Keeps track of DDP and FSDP models, so that a half-done step can be undone."""

import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from types import TracebackType
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddpkernel.model.requests import Replica
from ddpkernel.rank import torch_private

_STAMP = "_ddpkernel_key"


class Stamp(NamedTuple):
    key: str
    builtin_hook: str


class Replicas:
    def __init__(self, position: Callable[[Any], tuple[str, str]]) -> None:
        """position(handle) gives a group's key, and a point in its history that members share."""
        self._position = position
        self.keys: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._made_at: Counter[str] = Counter()
        self._torn: weakref.WeakSet[Any] = weakref.WeakSet()
        self._checksums: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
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

    @contextmanager
    def stamped(self) -> Iterator[None]:
        """Meanwhile a model that is pickled, however deep in another value, takes its key along."""
        models = dict(self.keys)
        for model, key in models.items():
            vars(model)[_STAMP] = Stamp(key, torch_private.builtin_hook(model))
        try:
            yield
        finally:
            for model in models:
                del vars(model)[_STAMP]

    @staticmethod
    def stamp_of(value: Any) -> Stamp | None:
        is_model = issubclass(type(value), DistributedDataParallel)
        return vars(value).get(_STAMP) if is_model else None

    def arrivals(self) -> dict[Any, Stamp]:
        """The stamped models that have been unpickled since the last call."""
        return {
            model: vars(model).pop(_STAMP) for model in list(self.keys) if _STAMP in vars(model)
        }

    def adopt(self, model: Any, stamp: Stamp) -> None:
        """From now on it is this rank's replica of that model."""
        key = stamp.key
        for other in [other for other, its_key in self.keys.items() if its_key == key]:
            self.keys[other] = f"{key} replaced {uuid.uuid4()}"
        self.keys[model] = key
        torch_private.renew_reducer(model, stamp.builtin_hook)  # unpickling leaves hooks out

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
        names = _names(namespace, models.keys())
        before = dict(self._checksums)
        self._checksums.update({model: _checksum(model) for model in models.values() if checksums})
        return tuple(
            Replica(
                key=self.keys[model],
                name=names.get(identity, ""),
                group=self._position(model.process_group)[0],
                phase=torch_private.reducer_phase(model),
                torn=model in self._torn or torch_private.reducer_is_midway(model),
                checksum=self._checksums[model] if checksums else None,
                changed=self._checksums.get(model) != before.get(model),
            )
            for identity, model in models.items()
        )

    def reset(self, keys: Collection[str], sharded: bool) -> None:
        for model, key in list(self.keys.items()):
            if key in keys:
                torch_private.renew_reducer(model, torch_private.builtin_hook(model))
                self._torn.discard(model)
        if sharded:
            for root in torch_private.sharded_roots():
                torch_private.reset_sharded(root)
            self.sharded_torn = False


def _names(namespace: Mapping[str, Any], identities: Collection[int]) -> dict[int, str]:
    """A model's own variable, or else that of a module around it, as torch.compile makes."""
    variables = [(name, value) for name, value in list(namespace.items()) if str(name)[:1] != "_"]
    wrappers = ((name, vars(v)) for name, v in variables if issubclass(type(v), torch.nn.Module))
    inside = [(name, child) for name, own in wrappers for child in own.get("_modules", {}).values()]
    return {id(value): name for name, value in inside + variables if id(value) in identities}


def _checksum(model: Any) -> int:
    """Of the parameters' bits. Buffers are left out, since they differ in healthy training."""
    sums = []
    for parameter in torch_private.synced_parameters(model):
        data = torch_private.local_part(parameter).detach().reshape(-1)
        bits = data.view(torch.int32 if data.element_size() % 4 == 0 else torch.uint8)
        sums += [piece.sum(dtype=torch.int64) for piece in bits.split(1 << 22)]
    return hash(tuple(int(total) for total in sums))
