"""Pickles one variable for a save. It keeps what a plain pickle drops, and names what it can't."""

import enum
import functools
import io
import linecache
import logging
import marshal
import mmap
import os
import random
import sys
import threading
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib.util import MAGIC_NUMBER
from typing import Any

import numpy
import torch
import torch.distributed as dist
from IPython.core.interactiveshell import InteractiveShell
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from ddpkernel.rank.compat import c10d, ddp, modules
from ddpkernel.rank.saves.memory import Stretch
from ddpkernel.rank.state import constructors, definitions, pickling
from ddpkernel.rank.state.find import attributes, is_a, parameter_groups
from ddpkernel.rank.state.pickling import Reducer
from ddpkernel.rank.state.shards import is_dense

LOADER = object()  # stands for whoever loads the pickle
NAMESPACE = ("imported", "__main__", "__dict__")
ITERATORS = ("an iterator", "a generator")
SECRET = "a password or a token"
REBUILT_KINDS = (
    "torch.ProcessGroup",
    "torch.DeviceMesh",
    "torch.ZeroRedundancyOptimizer",
    "torch._PipelineSchedule",
    "torch._PipelineStageBase",
)
_SHARDED_KINDS = ("torch.FullyShardedDataParallel", "torch.FSDPModule")
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_SHORTEST_SOUGHT = 6  # a shorter secret would be found in any text
_HOST = torch.device("cpu")
_CACHED = type(functools.lru_cache(len))
# Equal ones are as good as the same one, so no variable need refer to another for them.
_INTERCHANGEABLE = (enum.Enum, numpy.dtype, types.ModuleType)


class RefersToRebuilt(Exception):
    pass


@dataclass
class Shared:
    """What the pickles of one save have in common."""

    home: str
    device: torch.device
    default_group: Any
    describe_replica: Callable[[Any], Any]
    add_dtensor: Callable[[Any], str]  # to the checkpoint. It returns the key
    secrets: list[str]
    # The parameters whose optimizers' state the checkpoint gives.
    filled_later: set[int] = field(default_factory=set)
    references: dict[int, tuple[Any, ...]] = field(default_factory=dict)  # persistent ids
    globals_ref: dict[int, Any] = field(default_factory=dict)  # cloudpickle's, for scripts
    source_of: Callable[[str], str] = field(default_factory=lambda: functools.cache(_source))

    def __post_init__(self) -> None:
        self.references[id(LOADER)] = ("loader",)
        for module, name in (
            ("sys", "stdout"),
            ("sys", "stderr"),
            ("sys", "stdin"),
            ("torch", "default_generator"),
            ("numpy.random.mtrand", "_rand"),
            (random.__name__, "_inst"),
        ):
            self.references[id(constructors.imported(module, name))] = ("imported", module, name)


def _source(file: str) -> str:
    return "".join(linecache.getlines(file))


def is_among(kind: type, *names: str) -> bool:
    """Whether it derives from one of these classes, given as `package.Name`, with no import."""
    bases = (f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in kind.__mro__)
    return not set(names).isdisjoint(bases)


class VariablePickler(pickling.Pickler):
    def __init__(self, file: Any, shared: Shared, late: bool, scrubbing: bool) -> None:
        super().__init__(file)
        self._shared, self._references, self._late = shared, shared.references, late
        self.globals_ref, self._scrubbing = shared.globals_ref, scrubbing
        self.stretches: list[Stretch] = []
        self.needs: dict[str, None] = {}  # the variables that it refers into
        self.holes: dict[str, None] = {}  # what it has left out
        self.left_out: set[int] = set()  # and their ids
        self.remarks: dict[str, None] = {}  # on what it has kept, but not exactly
        self.by_name: set[int] = set()  # what it has pickled by its name
        self.modules: set[str] = set()  # in which those are
        self.dictionaries: list[Any] = []  # the instances whose __dict__ is more than their state
        self.named_dictionaries: set[int] = set()

    def persistent_id(self, value: Any) -> Any:
        if (found := self._references.get(id(value))) is None:
            if self._scrubbing and type(value) in (str, bytes) and self._is_secret(value):
                self.holes[SECRET] = None
                return ("secret",)
        elif found[0] == "entry":
            self.needs[found[1]] = None
        elif found[0] == "rebuilt" and not self._late:
            raise RefersToRebuilt
        return found

    def _is_secret(self, value: Any) -> bool:
        text = value if type(value) is str else value.decode("latin-1")
        secrets = self._shared.secrets
        return any(s in text if len(s) >= _SHORTEST_SOUGHT else s == text for s in secrets)

    def reducers(self, kind: type) -> Iterator[tuple[bool, Reducer]]:
        yield issubclass(kind, type), self._reduce_class
        yield issubclass(kind, _INTERCHANGEABLE), self._reduce_interchangeable
        yield (
            is_among(kind, *REBUILT_KINDS, *_SHARDED_KINDS) and kind is not dist.ProcessGroup,
            self._not_found,
        )
        yield issubclass(kind, torch.Tensor), self._reduce_tensor
        yield issubclass(kind, torch.UntypedStorage | torch.TypedStorage), self._reduce_storage
        yield kind in (numpy.ndarray, numpy.memmap), self._reduce_array
        yield issubclass(kind, DistributedDataParallel), self._reduce_replica
        yield issubclass(kind, torch.amp.GradScaler), self._reduce_scaler
        yield issubclass(kind, DataLoader), self._reduce_loader
        shares = is_among(kind, "accelerate.BatchSamplerShard", "accelerate.IterableDatasetShard")
        yield shares or issubclass(kind, DistributedSampler), self._reduce_sampler
        yield kind is OrderedDict, self._reduce_ordered
        yield kind in _FILES, self._reduce_file
        yield kind in _LOCKS, lambda one: (constructors.lock, (type(one) is _LOCKS[1],))
        yield kind is weakref.ref, lambda one: (constructors.reference, (weakref.ref, one()))
        yield kind is weakref.WeakMethod, lambda one: (weakref.WeakMethod, (one(),))
        yield kind in weakref.ProxyTypes, self._reduce_proxy
        yield kind is _CACHED, self._reduce_cached
        yield issubclass(kind, logging.Logger), self._reduce_logger
        yield kind is types.BuiltinFunctionType, self._reduce_builtin
        yield isinstance(getattr(kind, "_shared_state", None), dict), self._reduce_shared_state
        yield is_among(kind, "pandas.NDFrame"), self._reduce_frame
        yield is_among(kind, "tqdm.tqdm"), self._reduce_bar
        yield is_among(kind, "torch.SummaryWriter"), self._reduce_summary_writer
        # Their own pickles are for spawning workers, and leave out the trainer or the wrapping.
        chooses = ("lightning.LightningModule", "pytorch_lightning.LightningModule")
        yield is_among(kind, *chooses, "accelerate.AcceleratedOptimizer"), _whole
        is_open = is_among(kind, "ddpkernel._Open")  # the watcher's, which a log's handler keeps
        yield is_open, lambda _: (constructors.imported, ("builtins", "open"))
        home = str(kind.__module__)
        ours = home.startswith("ddpkernel.rank.") and not home.startswith("ddpkernel.rank.state.")
        yield ours or issubclass(kind, InteractiveShell), self._hole
        in_memory = issubclass(kind, io.StringIO | io.BytesIO)
        yield issubclass(kind, io.IOBase) and not in_memory, self._reduce_stream
        yield issubclass(kind, torch.nn.Module), self._reduce_module
        yield issubclass(kind, dict), self._reduce_dictionary
        yield from (row for row in super().reducers(kind) if row[1] != self.reduce_other)
        yield kind in self.dispatch_table, self._reduce_registered
        yield hasattr(kind, "__getattr__"), self._reduce_wrapper
        yield True, self.reduce_other

    def _hole(self, value: Any, what: str = "") -> Any:
        name = type(value).__name__.lstrip("_")
        if hasattr(type(value), "__next__") and not (what or is_a(value, io.IOBase)):
            what = ITERATORS[name == "generator"]
        what = what or f"{'an' if name[:1].lower() in 'aeiou' else 'a'} {name}"
        self.holes[what] = None
        self.left_out.add(id(value))
        return constructors.NotSaved, (what,)

    def _not_found(self, value: Any) -> Any:
        """What is rebuilt is referred to by its path. So this one has none."""
        return self._hole(value, f"a {type(value).__name__} that lies too deep to be rebuilt")

    def reduce_other(self, value: Any) -> Any:
        """It runs for most objects, so whatever goes by the type alone belongs in the table."""
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # it runs the object's own code
            return self._hole(value)
        if type(reduced) is str:
            self.by_name.add(id(value))
        elif self.named_dictionaries and id(attributes(value)) in self.named_dictionaries:
            self.dictionaries.append(value)
        return reduced

    def _reduce_registered(self, value: Any) -> Any:
        try:
            return self.dispatch_table[type(value)](value)
        except Exception:
            return self._hole(value)

    def _reduce_dictionary(self, value: Any) -> Any:
        """A configuration often is its own __dict__."""
        self.dictionaries += [value] * (attributes(value) is value)
        return self._reduce_wrapper(value)

    def _reduce_wrapper(self, value: Any) -> Any:
        """Unpickling would ask its __getattr__ for __setstate__, while it is still empty."""
        reduced = self.reduce_other(value)
        is_plain = type(reduced) is tuple and not hasattr(type(value), "__setstate__")
        if is_plain and len(reduced) in (3, 4, 5) and type(reduced[2]) is dict:
            return *(*reduced, None, None)[:5], constructors.set_attributes
        return reduced

    def _reduce_stream(self, stream: Any) -> Any:
        """Such as gzip's, which can't go on in the middle of a file."""
        if stream.closed:
            return constructors.closed_file, (getattr(stream, "name", ""), "rb")
        return self._hole(stream, "an open file")

    def _reduce_module(self, module: Any) -> Any:
        if modules.is_compiled_in_place(module):
            self.remarks["it has to be compiled again"] = None
        return self.reduce_parametrized(module)

    def _reduce_interchangeable(self, value: Any) -> Any:
        self.by_name.add(id(value))
        if is_a(value, types.ModuleType) and sys.modules.get(name := value.__name__) is value:
            return constructors.module, (name,)
        return NotImplemented

    def _reduce_builtin(self, function: Any) -> Any:
        if is_a(function.__self__, types.ModuleType | type(None)):
            self.by_name.add(id(function))
        return NotImplemented

    def reduce_device(self, device: torch.device) -> Any:
        self.by_name.add(id(device))
        is_own = device.type == self._shared.device.type and device.index in (
            None,
            self._shared.device.index,
        )
        return super().reduce_device(device) if is_own else NotImplemented

    def reduce_code(self, code: types.CodeType) -> Any:
        self.by_name.add(id(code))
        self.files.add(code.co_filename)
        source, address = self._shared.source_of(code.co_filename), constructors.address_of(code)
        return constructors.code, (marshal.dumps(code), MAGIC_NUMBER, source, address)

    def reduce_function(self, function: Any) -> Any:
        if (reduced := super().reduce_function(function)) is NotImplemented:
            self.by_name.add(id(function))
            self.modules.add(function.__module__)
        return reduced

    def is_from_the_notebook(self, function: Any) -> bool:
        # Under %run a script is __main__ for a while, and its variables become the notebook's.
        return self._references.get(id(function.__globals__)) == NAMESPACE

    def _reduce_class(self, kind: Any) -> Any:
        if (reduced := pickling.Pickler.reduce_other(self, kind)) is NotImplemented:
            self.by_name.add(id(kind))
            self.modules.add(kind.__module__)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        make, arguments, (members, slots), _, _, set_state = reduced
        # Without cloudpickle's id of it, which differs between ranks and would find a live class.
        arguments = (*arguments[:-2], None, None)
        if "__slots__" in vars(kind) and not issubclass(kind, enum.Enum):
            arguments[3]["__slots__"] = kind.__slots__
        members.pop("__slotnames__", None)  # pickling itself adds it
        members = {name: definitions.without_hooks(member) for name, member in members.items()}
        name = kind.__qualname__ if definitions.is_from_a_cell(kind) else ""
        state = (LOADER, set_state, (members, slots))
        made = (LOADER, name, make, *arguments)
        return constructors.definition, made, state, None, None, constructors.define

    def _reduce_cached(self, function: Any) -> Any:
        if function.__module__ != "__main__":
            return self.reduce_other(function)
        return constructors.cached, (function.__wrapped__, function.cache_parameters())

    def _reduce_proxy(self, proxy: Any) -> Any:
        try:
            target = proxy.__repr__.__self__
        except (ReferenceError, AttributeError):
            return constructors.reference, (weakref.proxy, None)
        return constructors.reference, (weakref.proxy, target)

    def _stretch(self, device: torch.device, address: int, size: int, owner: Any) -> int:
        self.stretches.append(Stretch(device, address, size, owner))
        return len(self.stretches) - 1

    def _reduce_storage(self, value: Any) -> Any:
        found = modules.untyped_storage(value)
        assert found is not None
        storage, dtype = found
        number = self._stretch(storage.device, storage.data_ptr(), storage.nbytes(), storage)
        return constructors.storage, (LOADER, number, None if storage is value else dtype)

    def _reduce_tensor(self, tensor: Any) -> Any:
        if modules.is_dtensor(tensor):
            return self._reduce_dtensor(tensor)
        if not is_dense(tensor) or tensor.is_conj() or tensor.is_neg():
            return self.reduce_other(tensor if tensor.is_leaf else tensor.detach())
        # A result, such as a loss, comes back without its graph.
        trains = tensor.requires_grad and tensor.is_leaf
        layout = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
        made = (tensor.untyped_storage(), type(tensor), tensor.dtype, layout, trains)
        gradient = tensor.grad if tensor.is_leaf else None
        hooks = modules.hooks_of(tensor) if trains else (None, None)
        if gradient is None and not (vars(tensor) or any(hooks)):
            return constructors.tensor, made
        state = (dict(vars(tensor)), gradient, hooks)
        return constructors.tensor, made, state, None, None, constructors.set_tensor_state

    def _reduce_ordered(self, items: Any) -> Any:
        """It may be a parameter's hooks, among which the watcher has one during a cell."""
        if not any(map(is_kernels_hook, items.values())):
            return self.reduce_other(items)
        return (
            OrderedDict,
            (),
            None,
            None,
            ((k, v) for k, v in items.items() if not is_kernels_hook(v)),
        )

    def _reduce_dtensor(self, tensor: Any) -> Any:
        if id(tensor.device_mesh) not in self._references:
            return self._hole(tensor, "a DTensor whose mesh is in no variable")
        if not self._late:
            raise RefersToRebuilt
        if any(placement.is_partial() for placement in tensor.placements):
            return self._hole(tensor, "a DTensor with a pending reduction")
        about = (tensor.device_mesh, tensor.placements, tuple(tensor.shape), tensor.dtype)
        trains = tensor.requires_grad and tensor.is_leaf
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        key = self._shared.add_dtensor(tensor)
        return constructors.dtensor, (LOADER, key, about, is_parameter, trains)

    def _reduce_array(self, array: Any) -> Any:
        if array.dtype.hasobject or array.dtype.kind == "T" or not array.nbytes:
            return NotImplemented
        start = array.__array_interface__["data"][0]
        reach = [(count - 1) * step for count, step in zip(array.shape, array.strides, strict=True)]
        low, high = sum(r for r in reach if r < 0), sum(r for r in reach if r > 0) + array.itemsize
        layout, writeable = (array.shape, array.dtype, -low, array.strides), array.flags.writeable
        whole = array
        while is_a(whole.base, numpy.ndarray):
            whole = whole.base
        path = getattr(whole, "filename", None) if is_a(whole.base, mmap.mmap) else None
        if path and whole.mode != "c" and os.path.exists(path):
            whole.flush()
            offset = whole.offset + start + low - whole.__array_interface__["data"][0]
            mode, version = "r" if whole.mode == "r" else "r+", constructors.version_of(path)
            file = (portable(path, self._shared.home), mode, offset, high - low, version)
            return constructors.mapped_array, (LOADER, file, type(array), layout, writeable)
        number = self._stretch(_HOST, start + low, high - low, array)
        return constructors.array, (LOADER, number, layout, writeable)

    def _reduce_frame(self, frame: Any) -> Any:
        return (
            object.__new__,
            (type(frame),),
            frame.__getstate__(),
            None,
            None,
            constructors.own_frame,
        )

    def reduce_group(self, group: Any) -> Any:
        if group is self._shared.default_group or group is c10d.default_group():
            return constructors.default_group, ()
        return self._hole(group, "a process group that is in no variable")

    def _reduce_replica(self, model: Any) -> Any:
        state = (LOADER, ddp.state_without_reducer(model), self._shared.describe_replica(model))
        return object.__new__, (type(model),), state, None, None, constructors.set_replica

    def reduce_optimizer(self, optimizer: Any) -> Any:
        reduced = super().reduce_optimizer(optimizer)
        trained = (id(p) for group in parameter_groups(optimizer) for p in group["params"])
        if reduced[0] is object.__new__ and not self._shared.filled_later.isdisjoint(trained):
            state = reduced[2]["state"] = optimizer.state.copy()
            for key in [key for key in state if id(key) in self._shared.filled_later]:
                del state[key]
        return reduced

    def _reduce_scaler(self, scaler: Any) -> Any:
        return _whole(scaler, modules.between_steps(scaler))

    def _reduce_loader(self, loader: Any) -> Any:
        state = dict(vars(loader))
        if state.get("_iterator") is not None:
            state["_iterator"] = None
            if state.get("persistent_workers"):
                self.remarks["its persistent workers start afresh, with other seeds"] = None
            elif hasattr(loader, "state_dict"):  # torchdata's, which goes on from there
                state["next_iter_state"] = loader.state_dict()
        return _whole(loader, state)

    def _reduce_sampler(self, sampler: Any) -> Any:
        state = (LOADER, dict(vars(sampler)))
        return object.__new__, (type(sampler),), state, None, None, constructors.set_sampler

    def _reduce_shared_state(self, instance: Any) -> Any:
        if vars(instance) is not type(instance)._shared_state:
            return self.reduce_other(instance)
        state, made = (LOADER, dict(vars(instance))), (type(instance),)
        return constructors.shared_state, made, state, None, None, constructors.set_shared_state

    def _reduce_file(self, file: Any) -> Any:
        try:
            name, mode = file.name, file.mode
            if file.closed:
                return constructors.closed_file, (name, mode)
            file.flush()
            path = os.readlink(f"/proc/self/fd/{file.fileno()}")
            position, size = file.tell(), os.path.getsize(path)
        except (AttributeError, OSError, ValueError):  # a pipe, or one that is being iterated
            return (
                (constructors.closed_file, ("", "r"))
                if file.closed
                else self._hole(file, "an open file")
            )
        binary = "b" * (not is_a(file, io.TextIOWrapper))
        options = {} if binary else {"encoding": file.encoding, "errors": file.errors}
        if getattr(file, "line_buffering", False) or is_a(file, io.FileIO):
            options["buffering"] = int(not binary)
        # A log goes on at its end, also where it has grown since.
        appends = file.writable() and (position == size or "a" in mode) and not file.readable()
        mode = ("a" if appends else "r+" if file.writable() else "r") + binary
        place = (None if appends else position, size)
        return constructors.open_file, (
            LOADER,
            portable(path, self._shared.home),
            mode,
            place,
            options,
        )

    def _reduce_logger(self, logger: logging.Logger) -> Any:
        handlers = list(filter(constructors.is_plain_handler, logger.handlers))
        state = (LOADER, logger.level, logger.propagate, handlers)
        made = () if logger is logging.root else (logger.name,)
        return logging.getLogger, made, state, None, None, constructors.set_logger

    def _reduce_bar(self, bar: Any) -> Any:
        """It comes back as a closed one, which counts nothing and still gives its items."""
        shown = ("fp", "sp", "container", "_ema_dn", "_ema_dt", "_ema_miniters", "disp")
        return _whole(
            bar, {k: v for k, v in vars(bar).items() if k not in shown} | {"disable": True}
        )

    def _reduce_summary_writer(self, writer: Any) -> Any:
        """As a closed one, which begins a new file of events when it is next used."""
        return _whole(writer, {**vars(writer), "file_writer": None, "all_writers": None})


def _whole(instance: Any, state: dict[str, Any] | None = None) -> Any:
    state = dict(vars(instance)) if state is None else state
    if hasattr(state.get("step"), "_wrapped_by_lr_sched"):
        state["step"] = constructors.NotedStep(instance)
    return object.__new__, (type(instance),), state, None, None, constructors.set_attributes


def is_kernels_hook(value: Any) -> bool:
    return type(value) is types.FunctionType and str(value.__module__).startswith(
        "ddpkernel.rank.watch"
    )


def portable(path: Any, home: str) -> str:
    """Relative where it is beside the notebook, so that the two can be moved together."""
    path = os.path.abspath(path)
    return os.path.relpath(path, home) if os.path.commonpath([path, home]) == home else str(path)
