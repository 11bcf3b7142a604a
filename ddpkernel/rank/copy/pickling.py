"""Pickles a copy, which may refer to objects that its receiver has."""

import io
import pickle
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from ddpkernel.protocol.errors import UsageError
from ddpkernel.rank.compat import c10d, modules
from ddpkernel.rank.copy.in_place import WeightsOnly
from ddpkernel.rank.state import constructors, definitions, pickling
from ddpkernel.rank.state.find import attributes, is_a
from ddpkernel.rank.training.ddp import DdpHandler

Anchors = Mapping[int, list[Any]]  # by id, what is not to be copied, and where the loader finds it

Aliases = Mapping[object, list[Any]]  # likewise for tensors, by their memory

RANK_NAMES = ("rank", "global_rank", "process_index", "local_rank", "local_process_index")

_finders: list[Callable[[list[Any]], Any]] = []


@dataclass
class PickleFindings:
    """What the pickler came across. It can go at the end of that same pickle."""

    # By name: the classes of instances, and the modules, functions and classes that code uses.
    helpers: dict[str, Any] = field(default_factory=dict)
    ranked: list[Any] = field(default_factory=list)  # objects with one of RANK_NAMES
    replicas: set[str] = field(default_factory=set)  # keys of DDP models
    files: set[str] = field(default_factory=set)  # of code

    def __reduce__(self) -> tuple[Any, ...]:
        return PickleFindings, (dict(self.helpers), list(self.ranked))


def memory_of(tensor: torch.Tensor) -> object:
    """Equal for a tensor and its detached twin, as a state dict holds."""
    if tensor.layout is not torch.strided or tensor.is_nested or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class Pickled(NamedTuple):
    """A pickle that refers to its tensors' and arrays' memory, and holds no copy of it."""

    data: Any
    storages: list[torch.UntypedStorage]
    buffers: list[Any]


def dumps(
    value: Any, anchors: Anchors, findings: PickleFindings, aliases: Aliases | None = None
) -> Pickled:
    data, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(data, buffer_callback=buffers.append)
    pickler.anchors, pickler.findings, pickler.aliases = anchors, findings, aliases
    pickler.storages, pickler.files = {}, findings.files
    pickler.dump(value)
    storages = [storage for _, storage in pickler.storages.values()]
    return Pickled(data.getbuffer(), storages, [buffer.raw() for buffer in buffers])


def loads(pickled: Pickled, find: Callable[[list[Any]], Any]) -> Any:
    unpickler = _Unpickler(io.BytesIO(pickled.data), buffers=pickled.buffers)
    unpickler.storages = pickled.storages
    before = dict(namespace := constructors.globals_of())
    _finders.append(find)
    try:
        with modules.no_default_device():  # torch would rebuild a sparse tensor there
            return unpickler.load()
    finally:
        _finders.pop()
        modules.finish_unpickling()
        # Unpickling a function sets the globals that it uses. That is for the caller to decide.
        namespace.update(before)
        for name in namespace.keys() - before.keys():
            del namespace[name]


class _Unpickler(pickle.Unpickler):
    storages: list[torch.UntypedStorage]

    def persistent_load(self, place: tuple[int, torch.dtype]) -> Any:
        return modules.typed_storage(self.storages[place[0]], place[1])


class _Pickler(pickling.Pickler):
    anchors: Anchors
    findings: PickleFindings
    aliases: Aliases | None
    storages: dict[object, tuple[int, torch.UntypedStorage]]  # each with its number, by its memory

    def persistent_id(self, value: Any) -> tuple[int, torch.dtype] | None:
        if (found := modules.untyped_storage(value)) is None:
            return None
        storage, dtype = found
        memory = (storage.device, storage.data_ptr() or object(), storage.nbytes())
        return self.storages.setdefault(memory, (len(self.storages), storage))[0], dtype

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.anchors:
            return _follow, (self.anchors[id(value)],)
        if self.aliases and type(value) is torch.Tensor and memory_of(value) in self.aliases:
            return _follow_detached, (self.aliases[memory_of(value)],)
        own = attributes(value)
        if own and own is getattr(type(value), "_shared_state", None):
            return _share_state, (type(value),)
        if any(type(own.get(name)) is int for name in RANK_NAMES):
            self.findings.ranked.append(value)
        if is_a(value, type) and definitions.is_current(value):
            self.findings.helpers[value.__qualname__] = value
        if is_a(value, DistributedDataParallel):
            if value.process_group is not c10d.default_group():
                return WeightsOnly, (value.module, value.training)
            if stamp := DdpHandler.stamp_of(value):
                self.findings.replicas.add(stamp.key)
        if is_a(value, torch.optim.Optimizer) and hasattr(value, "consolidate_state_dict"):
            raise UsageError(
                "its state is sharded, and this rank has only its own. Use a checkpoint."
            )
        if is_a(value, torch.Tensor) and c10d.local_part(value) is not value:
            raise UsageError(
                "it holds a DTensor, whose shard is this rank's own. Use a checkpoint."
            )
        return super().reducer_override(value)

    def globals_to_carry(self, used: dict[str, Any]) -> dict[str, Any]:
        shared = (types.ModuleType, types.FunctionType, type)
        carried = {name: value for name, value in used.items() if isinstance(value, shared)}
        self.findings.helpers.update(carried)
        return carried


def _share_state(kind: Any) -> Any:
    # All its instances in a process have one state, as accelerate's do. A copy would go stale.
    if not kind._shared_state:
        raise UsageError(
            f"it refers to the rank's own {kind.__name__}, and this rank has none yet. "
            "Make what sets that up, such as an Accelerator or TrainingArguments, there first."
        )
    return constructors.shared_state(kind)


def _follow(places: list[Any]) -> Any:
    return _finders[-1](places)


def _follow_detached(places: list[Any]) -> Any:
    return _follow(places).detach()
