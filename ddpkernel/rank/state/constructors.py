"""What our pickles call as they are loaded.

Saves refer to this module and its names, so both are part of their format, as are the arguments.
"""

import csv
import functools
import importlib
import linecache
import logging
import marshal
import os
import threading
import types
from collections.abc import Callable
from importlib.util import MAGIC_NUMBER
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy
import torch

from ddpkernel.rank.compat import c10d, ddp, modules
from ddpkernel.rank.compat.c10d import not_inlined


class Membership(NamedTuple):
    rank: int
    local_rank: int
    world_size: int


class Loader(Protocol):
    """Whoever loads a save. A pickle passes it to the constructors that need it."""

    here: Membership
    source: Membership  # of the rank that wrote the pickle
    device: torch.device
    home: str  # where the rank started, to which paths are relative
    in_place: bool  # the values will only be used to fill live objects
    class_attributes: dict[type, dict[str, Any]]  # for that, since classes stay as they are

    def memory(self, number: int) -> torch.Tensor: ...
    def fill(self, key: str, dtensor: Any) -> None: ...
    def replica(self, model: Any, description: Any) -> None: ...
    def afterwards(self, work: Callable[[], object]) -> None: ...
    def remark(self, text: str) -> None: ...


# For copies and saves


def globals_of(module: str = "__main__") -> dict[str, Any]:
    return vars(importlib.import_module(module))


def default_group() -> Any:
    return c10d.default_group()


def own_device(kind: str) -> torch.device:
    return torch.device(kind, torch.get_device_module(kind).current_device())


def parametrize_again(module: Any, state: dict[str, Any]) -> None:
    modules.parametrize_again(module, state)


class NotedStep:
    """Does what a scheduler's wrapper of `step` does, which can't be pickled."""

    _wrapped_by_lr_sched = True

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    @not_inlined
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._optimizer._opt_called = True
        return type(self._optimizer).step(self._optimizer, *args, **kwargs)


# For saves


class NotSaved:
    """Takes the place of a part of a value, so that the rest can come back."""

    def __init__(self, what: str) -> None:
        self.what = what

    def __repr__(self) -> str:
        return f"<{self.what}, which was not saved>"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(f"This was {self.what}, which a save can't hold. Make it again.")

    def __bool__(self) -> bool:
        return False

    __call__ = __iter__ = __next__ = __getitem__ = __enter__ = __exit__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        what = vars(self).get("what")
        raise AttributeError(f"This was {what}, which a save can't hold. It has no `{name}`.")


def set_attributes(instance: Any, state: dict[str, Any]) -> None:
    vars(instance).update(state)


def module(name: str) -> types.ModuleType:
    return importlib.import_module(name)


def imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def code(data: bytes, magic: bytes, address: tuple[Any, ...]) -> types.CodeType:
    """Another Python has other bytecode, and compiles it again from its file's text."""
    if magic == MAGIC_NUMBER:
        return marshal.loads(data)  # type: ignore[no-any-return]
    file, *wanted = address
    source = "".join(linecache.getlines(file))
    pending, found = [compile(source, file, "exec", dont_inherit=True)], []
    for one in pending:
        pending += (part for part in one.co_consts if isinstance(part, types.CodeType))
        found += [one] * (address_of(one)[1:] == tuple(wanted))
    if len(set(found)) != 1:
        raise ValueError(f"{wanted[0]}() is from another version of Python, and has no source")
    return found[0]


def address_of(code: types.CodeType) -> tuple[Any, ...]:
    return code.co_filename, code.co_name, code.co_firstlineno, code.co_freevars


def definition(loader: Loader, name: str, make: Any, *arguments: Any) -> Any:
    current = globals_of().get(name) if loader.in_place else None
    if isinstance(current, type):
        loader.class_attributes[current] = {}
        return current
    return make(*arguments)


def define(kind: type, state: tuple[Loader, Any, Any]) -> None:
    loader, set_state, saved = state
    if kind in loader.class_attributes:
        loader.class_attributes[kind] = saved[0]
    else:
        set_state(kind, saved)


def cell() -> types.CellType:
    return types.CellType()


def fill_cell(made: types.CellType, state: tuple[Any]) -> None:
    [made.cell_contents] = state


def cached(function: Any, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def storage(loader: Loader, number: int, dtype: torch.dtype | None = None) -> Any:
    data = loader.memory(number)
    whole, start = data.untyped_storage(), data.storage_offset()
    part = whole if len(data) == whole.nbytes() else whole[start : start + len(data)]
    return part if dtype is None else modules.typed_storage(part, dtype)


def storage_of(weight: Any, size: int, dtype: torch.dtype | None) -> Any:
    if (found := c10d.local_part(weight).untyped_storage()).nbytes() != size:
        raise ValueError("it is a view of a shard, and the shards are others now")
    return found if dtype is None else modules.typed_storage(found, dtype)


def detached(weight: Any) -> Any:
    return weight.detach()


def tensor(memory: Any, kind: Any, dtype: torch.dtype, layout: Any, trains: bool) -> Any:
    made = torch.empty(0, dtype=dtype, device=memory.device).set_(memory, *layout)
    return made.requires_grad_(trains) if kind is torch.Tensor else modules.as_a(kind, made, trains)


def set_tensor_state(made: Any, state: tuple[dict[str, Any], Any, Any]) -> None:
    attributes, gradient, hooks = state
    vars(made).update(attributes)
    modules.set_hooks(made, hooks)
    if gradient is not None:
        made.grad = gradient


def dtensor(loader: Loader, key: str, about: Any, is_parameter: bool, trains: bool) -> Any:
    from torch.distributed.tensor import empty

    mesh, placements, shape, dtype = about
    made = empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)
    loader.fill(key, made)
    return torch.nn.Parameter(made, trains) if is_parameter else made.requires_grad_(trains)


def array(loader: Loader, number: int, layout: Any, writeable: bool) -> Any:
    return _view(loader.memory(number).numpy(), numpy.ndarray, layout, writeable)


def mapped_array(loader: Loader, file: Any, kind: Any, layout: Any, writeable: bool) -> Any:
    name, mode, start, size, version = file
    path = os.path.join(loader.home, name)
    if version_of(path) != version:
        loader.remark(f"it maps {name}, which has changed since")
    mapped = numpy.memmap(path, numpy.uint8, mode, start, (size,))
    made = _view(mapped, numpy.ndarray, layout, writeable).view(kind)
    if kind is numpy.memmap:
        vars(made).update(vars(mapped))
    return made


def version_of(path: str) -> tuple[int, int]:
    found = os.stat(path)
    return found.st_size, found.st_mtime_ns


def _view(memory: Any, kind: Any, layout: Any, writeable: bool) -> Any:
    shape, dtype, offset, strides = layout
    made = kind(shape, dtype, memory, offset, strides)
    made.flags.writeable = writeable
    return made


def own_frame(frame: Any, state: Any) -> None:
    """Pandas shares memory until a write. It would not know that of frames that we load."""
    frame.__setstate__(state)
    frame.__setstate__(frame.copy().__getstate__())


def open_file(loader: Loader, name: str, mode: str, place: Any, options: Any) -> Any:
    if loader.in_place:
        return NotSaved("an open file")
    position, size = place
    path = os.path.join(loader.home, name)
    if os.path.getsize(path) < size:
        loader.remark(f"{name} is shorter than it was")
    file = open(path, mode, **options)  # noqa: SIM115
    if position is not None:
        file.seek(position)
    return file


def csv_writer(file: Any, options: dict[str, Any]) -> Any:
    return file if isinstance(file, NotSaved) else csv.writer(file, **options)


def closed_file(name: Any, mode: str) -> Any:
    with open(os.devnull, mode.replace("x", "w")) as file:
        raw_file(file).name = name
    return file


def raw_file(file: Any) -> Any:
    return getattr(buffer := getattr(file, "buffer", file), "raw", buffer)


def lock(reentrant: bool) -> Any:
    return threading.RLock() if reentrant else threading.Lock()


def reference(kind: Any, target: Any) -> Any:
    return kind(set() if target is None else target)  # a dead one stays dead


def set_logger(logger: logging.Logger, state: tuple[Loader, int, bool, list[Any]]) -> None:
    loader, level, propagate, handlers = state
    if not loader.in_place:
        logger.setLevel(level)
        logger.propagate = propagate
        logger.handlers = [*(h for h in logger.handlers if not is_plain_handler(h)), *handlers]


def is_plain_handler(handler: logging.Handler) -> bool:
    return type(handler).__module__.partition(".")[0] in ("logging", "__main__")


def set_replica(model: Any, state: tuple[Loader, dict[str, Any], Any]) -> None:
    loader, attributes, description = state
    vars(model).update(ddp.upgraded(attributes))
    if model.device_ids:
        model.device_ids, model.output_device = [loader.device.index], loader.device.index
    if not loader.in_place:  # its module may not be whole yet
        loader.afterwards(lambda: loader.replica(model, description))


def set_sampler(sampler: Any, state: tuple[Loader, dict[str, Any]]) -> None:
    """One that shares data out among all ranks gets this rank's share."""
    loader, attributes = state
    vars(sampler).update(attributes)
    if loader.here != loader.source:
        loader.afterwards(lambda: _share_out(sampler, loader))


def _share_out(sampler: Any, loader: Loader) -> None:
    own, (rank, _, size) = vars(sampler), loader.here
    names = ("rank", "num_replicas") if "rank" in own else ("process_index", "num_processes")
    if [own.get(name) for name in names] != [loader.source.rank, loader.source.world_size]:
        loader.remark(f"its {type(sampler).__name__} still has rank {loader.source.rank}'s share")
        return
    own.update(zip(names, (rank, size), strict=True))
    if "total_size" in own:
        count = len(sampler.dataset)
        sampler.num_samples = count // size if sampler.drop_last else -(-count // size)
        sampler.total_size = sampler.num_samples * size


def shared_state(kind: Any) -> Any:
    """All its instances in a process have one state, as accelerate's do."""
    instance = object.__new__(kind)
    instance.__dict__ = kind._shared_state
    return instance


def set_shared_state(instance: Any, state: tuple[Loader, dict[str, Any]]) -> None:
    loader, saved = state
    if not loader.in_place:
        own = dict(zip(PLACE_IN_ACCELERATE, loader.here, strict=True))
        vars(instance).update({name: own.get(name, value) for name, value in saved.items()})


PLACE_IN_ACCELERATE = ("process_index", "local_process_index", "num_processes")
