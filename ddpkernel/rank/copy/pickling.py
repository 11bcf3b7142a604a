"""Pickles a value for another rank: by value, but with that rank's own globals and device."""

import importlib
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cloudpickle
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize

from ddpkernel.protocol.errors import UsageError
from ddpkernel.rank import definitions
from ddpkernel.rank.compat import c10d, modules
from ddpkernel.rank.compat.c10d import not_inlined
from ddpkernel.rank.copy.in_place import WeightsOnly
from ddpkernel.rank.training import find_objects
from ddpkernel.rank.training.ddp import DdpHandler
from ddpkernel.rank.training.find_objects import is_a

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
    pickler = _Pickler(data, protocol=5, buffer_callback=buffers.append)
    pickler.anchors, pickler.findings, pickler.aliases = anchors, findings, aliases
    pickler.storages = {}
    pickler.dump(value)
    storages = [storage for _, storage in pickler.storages.values()]
    return Pickled(data.getbuffer(), storages, [buffer.raw() for buffer in buffers])


def loads(pickled: Pickled, find: Callable[[list[Any]], Any]) -> Any:
    unpickler = _Unpickler(io.BytesIO(pickled.data), buffers=pickled.buffers)
    unpickler.storages = pickled.storages
    namespace, before = _namespace(), dict(_namespace())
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


@dataclass
class _Globals:
    """Stands for that module's namespace on whichever rank loads it."""

    module: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _namespace, (self.module,)


class _Unpickler(pickle.Unpickler):
    storages: list[torch.UntypedStorage]

    def persistent_load(self, place: tuple[int, torch.dtype]) -> Any:
        return modules.typed_storage(self.storages[place[0]], place[1])


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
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
        own = find_objects.attributes(value)
        if own and own is getattr(type(value), "_shared_state", None):
            return _share_state, (type(value),)
        if any(type(own.get(name)) is int for name in RANK_NAMES):
            self.findings.ranked.append(value)
        if is_a(value, type) and definitions.is_current(value):
            self.findings.helpers[value.__qualname__] = value
        if is_a(value, types.CodeType):
            self.findings.files.add(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle drops the file's name
        if type(value).__module__ == parametrize.__name__ and parametrize.is_parametrized(value):
            plain, restore = type(value).__bases__[:1], modules.parametrize_again
            return object.__new__, plain, dict(own), None, None, restore
        if is_a(value, DistributedDataParallel):
            if value.process_group is not c10d.default_group():
                return WeightsOnly, (value.module, value.training)
            if stamp := DdpHandler.stamp_of(value):
                self.findings.replicas.add(stamp.key)
        if is_a(value, torch.optim.Optimizer) and (whole := _reduce_optimizer(value)):
            return whole
        if is_a(value, torch.Tensor) and c10d.local_part(value) is not value:
            raise UsageError(
                "it holds a DTensor, whose shard is this rank's own. Use a checkpoint."
            )
        if is_a(value, dist.ProcessGroup) and value is c10d.default_group():
            return c10d.default_group, ()
        if is_a(value, torch.device) and value.type not in ("cpu", "meta"):
            return _own_device, (value.type,)
        reduced = super().reducer_override(value)
        by_value = is_a(value, types.FunctionType) and reduced is not NotImplemented
        return _with_live_globals(value, reduced, self.findings) if by_value else reduced


def _with_live_globals(
    function: Any, reduced: tuple[Any, ...], findings: PickleFindings
) -> tuple[Any, ...]:
    """Its reduction with the receiver's globals, in place of a frozen copy of the source's."""
    make, (code, _, *arguments), (attributes, slots), *rest = reduced
    name = function.__globals__.get("__name__")
    module = sys.modules.get(name)
    if getattr(module, "__dict__", None) is not function.__globals__:
        return reduced
    if name == "__main__":
        shared = (types.ModuleType, types.FunctionType, type)
        used = slots["__globals__"].items()
        slots["__globals__"] = {key: value for key, value in used if isinstance(value, shared)}
        findings.helpers.update(slots["__globals__"])
    elif getattr(module, "__spec__", None):  # a library's wrapper around something from a cell
        slots["__globals__"] = {}
    else:
        return reduced
    return make, (code, _Globals(name), *arguments), (attributes, slots), *rest


class _NotedStep:
    """Does what a scheduler's wrapper of `step` does, which can't be pickled."""

    _wrapped_by_lr_sched = True

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    @not_inlined
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._optimizer._opt_called = True
        return type(self._optimizer).step(self._optimizer, *args, **kwargs)


def _reduce_optimizer(optimizer: Any) -> tuple[Any, ...] | None:
    """Torch's own pickle leaves out its hooks, and all that a subclass adds."""
    if hasattr(optimizer, "consolidate_state_dict"):
        raise UsageError("its state is sharded, and this rank has only its own. Use a checkpoint.")
    kind: Any = type(optimizer)
    if kind.__getstate__ is not torch.optim.Optimizer.__getstate__:
        return None
    state = dict(vars(optimizer))
    if hasattr(state.get("step"), "_wrapped_by_lr_sched"):
        state["step"] = _NotedStep(optimizer)
    return object.__new__, (kind,), state


def _share_state(kind: Any) -> Any:
    # All its instances in a process have one state, as accelerate's do. A copy would go stale.
    if not kind._shared_state:
        raise UsageError(
            f"it refers to the rank's own {kind.__name__}, and this rank has none yet. "
            "Make what sets that up, such as an Accelerator or TrainingArguments, there first."
        )
    instance = object.__new__(kind)
    instance.__dict__ = kind._shared_state
    return instance


def _namespace(module: str = "__main__") -> dict[str, Any]:
    return vars(importlib.import_module(module))


def _own_device(kind: str) -> torch.device:
    return torch.device(kind, torch.get_device_module(kind).current_device())


def _follow(places: list[Any]) -> Any:
    return _finders[-1](places)


def _follow_detached(places: list[Any]) -> Any:
    return _follow(places).detach()
