"""A cheap note of the small state that some variables hold, taken many times a second.

It has each name's value, short containers, the lengths of long ones, small tensors and arrays,
modes, random states and the places of iterators. Of the rest it only has enough to tell that it
has changed. Nothing here waits for a GPU or runs the user's code. changes.py reads a note.
"""

import functools
import io
import re
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from operator import length_hint
from typing import Any, NamedTuple

import numpy
import torch

from ddpkernel.rank import frames
from ddpkernel.rank.compat import fsdp, modules
from ddpkernel.rank.state import live, randomness
from ddpkernel.rank.state.digest import sample
from ddpkernel.rank.state.find import (
    attributes,
    class_data,
    fields,
    is_a,
    is_among,
    is_scalar,
    parameter_groups,
)
from ddpkernel.rank.state.undo import (
    Slot,
    Unbound,
    has_values,
    read,
)
from ddpkernel.rank.state.users_code import (
    holds_state,
    imported_by,
    is_users_class,
    is_users_code,
    names_in,
    users_modules_among,
)

_DEEPEST, _MOST_ENTERED = 40, 64
_SMALL, _SMALL_WHEN_THOROUGH = 4096, 1 << 20  # elements
ENDS = 8  # of a long list, that show whether it has only grown
# The libraries whose objects are plain state. Another's may belong to a thread or a connection.
_ENTERED = frozenset({
    "accelerate", "argparse", "collections", "diffusers", "gym", "gymnasium", "timm", "torch",
    "torchdata", "torchmetrics", "types",
})  # fmt: skip
# What these hold is no part of the training.
_IGNORED = frozenset({
    "IPython", "_thread", "builtins", "comet_ml", "ddpkernel", "ipywidgets", "lightning", "logging",
    "matplotlib", "mlflow", "pathlib", "pytorch_lightning", "re", "rich", "tensorboardX",
    "threading", "tokenizers", "tqdm", "transformers", "wandb",
})  # fmt: skip
_ENTERED_KINDS = tuple(
    f"transformers.{name}"
    for name in ("Trainer", "TrainerState", "TrainerControl", "TrainerCallback")
)
_LIGHTNINGS_STATE = re.compile(
    r"(lightning\.pytorch|pytorch_lightning)\."
    r"(callbacks(?!.progress)|core|loops|plugins|strategies|trainer|utilities)"
)
_IGNORED_KINDS = ("torch.SummaryWriter", "torch.profile", "torch.DeviceMesh", "torch.Join")
_MODES = ("training", "require_forward_param_sync", "require_backward_grad_sync")
_LOADERS_ITERATOR = "_iterator"
_NO_MODULE = (None, False)

_Adder = Callable[["Note", str, Any, int], None]
_adders: dict[type, _Adder | None] = {}


class _Parts(NamedTuple):
    """Of a model."""

    modules: list[Any]
    with_buffers: list[Any]
    with_attributes: list[Any]
    wrappers: list[Any]
    weights: list[Any]


class _Weakly:
    """A large result, whose memory the note must not keep from being freed."""

    def __init__(self, tensor: Any) -> None:
        self.get = weakref.ref(tensor)


class Counted:
    """The base of what counts its own place, as a cursor does."""

    count: int

    def noted(self) -> Iterable[Any]:
        """Returns the objects whose state it sees to itself."""
        raise NotImplementedError


class Note:
    def __init__(
        self,
        parts: dict[Any, Any] | None = None,
        thorough: bool = False,
        of_data: bool = False,
    ) -> None:
        """`parts` is a cache for one loop. A note `of_data` enters loaders, and no model."""
        self._parts, self._of_data = {} if parts is None else parts, of_data
        self._small = _SMALL_WHEN_THOROUGH if thorough else _SMALL
        self._seen: set[int] = set()
        self.owned: set[int] = set()
        self.globals: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}
        self.mappings: list[tuple[str, Any, dict[Any, Any], bool]] = []
        self.opaque: list[tuple[str, Any, dict[Any, Any]]] = []
        self.sequences: list[tuple[str, Any, int, list[Any]]] = []
        self.tensors: list[Any] = []
        self.copies: list[Any] = []
        self.arrays: list[tuple[Any, Any]] = []
        self.versions: list[tuple[str, Callable[[], Any], int]] = []
        self.modes: list[tuple[_Parts, list[bool], list[dict[str, Any]]]] = []
        self.trainable: list[tuple[list[Any], list[bool]]] = []
        self.files: list[Any] = []
        self._weights: list[tuple[str, Any, list[Any]]] = []
        self.samples: list[tuple[str, Callable[[], Any], Any]] = []
        self.models: dict[int, str] = {}  # by their ids
        self.generators: list[tuple[Any, Any]] = []
        self.cursors: list[tuple[Any, int]] = []
        self.optimizers: list[tuple[str, Any]] = []
        self.items_left: list[tuple[str, Any, int]] = []  # of Python's own iterators
        self.iterators: list[str] = []  # the variables with one whose place is not known
        self.unread: list[str] = []  # and those with a large array, or many objects
        self.with_graphs: set[str] = set()

    def add(self, name: str, value: Any, depth: int = 0) -> None:
        try:
            adder = _adders[type(value)]
        except KeyError:
            adder = _adders[type(value)] = _adder_for(type(value))
        if adder and id(value) not in self._seen and depth < _DEEPEST:
            self._seen.add(id(value))
            adder(self, name, value, depth + 1)

    def add_variables(self, values: dict[str, Any]) -> None:
        """A function's. It may put stand-ins into the dictionary: see `held`."""
        for name, value in values.items():
            if _adders.get(kind := type(value), True):
                self.add(name, value)
                if kind is torch.Tensor and _is_large_result(value):
                    values[name] = _Weakly(value)

    def leave_out(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        self.globals_in(namespace).update(dict.fromkeys(names, Unbound))

    def add_globals(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        self.add_names(names := names_in(code), namespace)
        if imported := imported_by(code):
            if (found := self._parts.get(key := (code, len(sys.modules)))) is None:
                found = self._parts[key] = users_modules_among(imported)
            for module in found:
                self.add_names(names, vars(module))

    def add_names(
        self, names: Collection[str], namespace: dict[str, Any], around: tuple[Any, ...] = ()
    ) -> None:
        """They may be attributes of the user's modules there too, as in `config.rate`."""
        noted = self.globals_in(namespace)
        for name in names:
            if name not in namespace:
                continue
            kind = type(value := namespace[name])
            if name not in noted:
                noted[name] = value
                if _adders.get(kind, True):
                    self.add(name, value)
                    if kind is torch.Tensor and _is_large_result(value):
                        noted[name] = _Weakly(value)
            is_module = kind is types.ModuleType and value not in around
            if is_module and self._parts.get(id(value), _NO_MODULE)[1]:  # one of the user's
                self.add_names(names, vars(value), (*around, value))

    def finish(self) -> "Note":
        for name, model, weights in self._weights:
            self._add_untrained(name, model, weights)
        self.copies = modules.copies_of(self.tensors)
        self._seen.clear()
        return self

    def _add_untrained(self, name: str, model: Any, weights: list[Any]) -> None:
        """Such as an average of the trained ones, which the loop may move through `.data`."""
        if (found := self._parts.get(key := (id(model), len(self.optimizers)))) is None:
            trained = {
                id(p) for _, o in self.optimizers for g in parameter_groups(o) for p in g["params"]
            }
            others = [one for one in weights if id(one) not in trained]
            is_small = len(others) <= _MOST_ENTERED and all(one.numel() <= _SMALL for one in others)
            some = others[:: len(others) // 3 + 1] + others[-1:]
            found = self._parts[key] = (others, []) if is_small else ([], some)
        for weight in found[0]:
            self.add(name, weight)
        for weight in found[1]:
            self._add_sample(name, weight)
        for weight in weights[:1] + weights[-1:]:
            self._add_version(name, weight, 0)

    def let_go(self, names: Collection[str], *locals_: dict[str, Any]) -> None:
        """Of what an iteration made, since the next one needs the room."""
        for values in (*locals_, *(noted for _, noted in self.globals.values())):
            for name in values.keys() & names:
                value = values[name]
                if is_a(value, torch.Tensor) and value.numel() > _SMALL:
                    values[name] = _Weakly(value)
                elif is_a(value, Mapping | tuple | list):
                    values[name] = _Weakly(torch.empty(0, device="cpu"))
        self.mappings = [one for one in self.mappings if one[0] not in names]
        self.sequences = [one for one in self.sequences if one[0] not in names]

    def globals_in(self, namespace: dict[str, Any]) -> dict[str, Any]:
        return self.globals.setdefault(id(namespace), (namespace, {}))[1]

    # By kind

    def _add_values(self, name: str, values: dict[Any, Any], depth: int) -> None:
        for key, value in values.items():
            if _adders.get(type(value), True):
                self.add(name, value, depth)
                if type(value) is torch.Tensor and _is_large_result(value):
                    values[key] = _Weakly(value)

    def _add_dictionary(self, name: str, value: Any, depth: int) -> None:
        if len(value) > self._small:
            self.sequences.append((name, value, len(value), []))
            self.unread.append(name)
            return
        self.mappings.append((name, value, copy := dict(dict.items(value)), True))
        if len(copy) <= 4 * _MOST_ENTERED:
            self._add_values(name, copy, depth)
        elif not is_scalar(next(iter(copy.values()))):
            self.unread.append(name)

    def _add_sequence(self, name: str, value: Any, depth: int) -> None:
        is_short = (length := len(value)) <= self._small // 4 or not is_a(value, list)
        if is_short and length > self._small:
            self.sequences.append((name, value, length, []))
            return
        self.sequences.append((name, value, length, list(value) if is_short else ends(value)))
        self._add_tuple(name, value, depth)

    def _add_tuple(self, name: str, value: Any, depth: int) -> None:
        if len(value) <= (_MOST_ENTERED if self._small == _SMALL else 16 * _MOST_ENTERED):
            for item in value:
                if _adders.get(type(item), True):
                    self.add(name, item, depth)
        elif not is_scalar(next(iter(value))):
            self.unread.append(name)

    def _add_object(self, name: str, value: Any, depth: int) -> None:
        if "__slots__" in vars(kind := type(value)):
            own = attributes(value)
            copy = {key if key in own else Slot(key): part for key, part in fields(value).items()}
        else:
            copy = dict(attributes(value))
        if is_a_loader := self._of_data and _LOADERS_ITERATOR in copy:
            del copy[_LOADERS_ITERATOR]
        self.mappings.append((name, value, copy, not is_a_loader))
        self._add_values(name, copy, depth)
        self.add(name, kind)

    def _add_opaque(self, name: str, value: Any, _: int) -> None:
        self.opaque.append((name, value, dict(attributes(value))))

    def _add_loader(self, name: str, loader: Any, depth: int) -> None:
        if self._of_data:
            self._add_object(name, loader, depth)
            return
        if (found := self._parts.get(id(loader))) is None:
            inside = Note(of_data=True)
            inside.add(name, loader)
            found = self._parts[id(loader)] = loader, [one for one, _ in inside.generators]
        for generator in found[1]:
            self.add(name, generator)

    def _add_accelerator(self, name: str, accelerator: Any, depth: int) -> None:
        shared = object.__new__(kind := sys.modules["accelerate.state"].PartialState)
        shared.__dict__ = kind._shared_state  # which notebook_launcher clears on an error
        self._add_object(name, shared, depth)
        self._add_object(name, accelerator, depth)

    def _add_class(self, name: str, kind: Any, _: int) -> None:
        if (found := self._parts.get(id(kind))) is None:
            bases = [base for base in kind.__mro__ if is_users_class(base)]
            members = [one for base in bases for one in vars(base).values()]
            members = [m.__func__ if type(m) in (classmethod, staticmethod) else m for m in members]
            methods = [one for one in members if type(one) is types.FunctionType]
            holders = [*filter(holds_state, methods), *[type(kind)] * is_users_class(type(kind))]
            data = [(base, [*class_data(vars(base))]) for base in bases]
            found = self._parts[id(kind)] = kind, methods, [one for one in data if one[1]], holders
        for method in found[1]:
            self.add_globals(method.__code__, method.__globals__)
        for holder in found[3]:
            self.add(name, holder)
        for base, names in found[2]:
            self.mappings.append((name, base, {n: vars(base).get(n) for n in names}, False))
            self._add_values(name, self.mappings[-1][2], 1)

    def _add_function(self, name: str, function: Any, depth: int) -> None:
        if is_users_code(function.__code__):
            self.add_globals(function.__code__, function.__globals__)
            self._add_tuple(name, function.__defaults__ or (), depth)
            if vars(function):
                self.mappings.append((name, function, copy := dict(vars(function)), True))
                self._add_values(name, copy, depth)
            for cell in function.__closure__ or ():
                self.mappings.append((name, cell, {"": (value := read(cell, ""))}, False))
                self.add(name, value, depth)
        else:
            self.add(name, vars(function).get("__wrapped__"), depth)

    def _add_method(self, name: str, method: Any, depth: int) -> None:
        self.add(name, method.__self__, depth - 1)

    def _add_partial(self, name: str, partial: Any, depth: int) -> None:
        self._add_tuple(name, (partial.func, *partial.args, *partial.keywords.values()), depth)

    def _add_python_module(self, name: str, module: Any, depth: int) -> None:
        if (found := self._parts.get(id(module))) is None:
            found = self._parts[id(module)] = module, frames.is_users_module(module)
        for value in list(vars(module).values()) if found[1] else ():
            if type(value) is types.FunctionType and value.__globals__ is vars(module):
                self.add(name, value, depth)

    def _add_tensor(self, name: str, tensor: Any, _: int) -> None:
        if tensor.grad_fn is not None:
            self.with_graphs.add(name)
        is_plain = has_values(tensor)
        if is_plain and tensor.numel() <= self._small and not self._of_data:
            self.tensors.append(tensor)
        elif is_plain and not (self._of_data or tensor.grad_fn):
            self._add_sample(name, tensor)
        else:
            self._add_version(name, tensor, 0)

    def _add_sample(self, name: str, tensor: Any) -> None:
        """A write through `.data` leaves its version as it is."""
        self._add_version(name, tensor, 0)
        if has_values(tensor):
            self.samples.append((name, weakref.ref(tensor), sample(tensor, ENDS)))

    def _add_version(self, name: str, tensor: Any, _: int) -> None:
        self.versions.append((name, weakref.ref(tensor), modules.version(tensor)))

    def _add_array(self, name: str, array: Any, _: int) -> None:
        if array.size <= self._small and not array.dtype.hasobject:
            self.arrays.append((array, array.copy()))
        else:
            self.unread.append(name)

    def _add_generator(self, _: str, generator: Any, __: int) -> None:
        self.generators.append((generator, randomness.look_at(generator)))

    def _add_cursor(self, _: str, cursor: Any, __: int) -> None:
        if not self._of_data:
            self.owned.update(map(id, cursor.noted()))
            self.cursors.append((cursor, cursor.count))

    def _add_iterator(self, name: str, iterator: Any, _: int) -> None:
        if type(iterator).__module__ == "builtins" and (left := length_hint(iterator, -1)) >= 0:
            self.items_left.append((name, iterator, left))
        else:
            self.iterators.append(name)

    def _add_file(self, name: str, file: Any, _: int) -> None:
        if not file.closed and type(getattr(file, "name", None)) is str:
            self.files.append(file)

    def _add_optimizer(self, name: str, optimizer: Any, depth: int) -> None:
        if not self._of_data:
            local = live.local_optimizer(optimizer)
            self._seen.add(id(local))
            self.optimizers.append((name, optimizer))
            for group in vars(local).get("param_groups", ()):
                self._seen.add(id(group["params"]))
                self.add(name, group, depth)

    def _add_model(self, name: str, model: Any, depth: int) -> None:
        if self._of_data or "_modules" not in vars(model):
            return
        if (parts := self._parts.get(id(model))) is None:
            parts = self._parts[id(model)] = _parts_of(model)
        self._seen.update(map(id, parts.modules))
        modes = [{key: vars(one)[key] for key in _MODES[1:]} for one in parts.wrappers]
        self.modes.append((parts, [one.training for one in parts.modules], modes))
        self.trainable.append((parts.weights, [one.requires_grad for one in parts.weights]))
        self.models[id(model)] = name
        self._weights.append((name, model, parts.weights))
        for module in parts.with_buffers:
            self._add_dictionary(name, modules.buffers_of(module), depth)
        for module in parts.with_attributes:
            self.mappings.append((name, module, copy := modules.added_attributes(module), False))
            self._add_values(name, copy, depth)
            self.add(name, type(module))


def held(value: Any) -> Any:
    """The value that a note has for a variable, or `Unbound` if that has been freed."""
    if type(value) is not _Weakly:
        return value
    return Unbound if (tensor := value.get()) is None else tensor


def forget_kinds() -> None:
    """Or a class from a cell would never be freed."""
    _adders.clear()


def _is_large_result(tensor: Any) -> bool:
    return tensor.grad_fn is not None and bool(tensor.numel() > _SMALL)


def ends(items: list[Any], length: int | None = None) -> list[Any]:
    length = len(items) if length is None else length
    return items[:ENDS] + items[length - ENDS : length]


def _parts_of(model: Any) -> _Parts:
    parts = list(model.modules())
    weights = list(model.parameters())
    if any(map(fsdp.is_sharded, parts)) or any(map(modules.is_shard, weights)):
        weights = []  # they come and go with each forward
    return _Parts(
        parts,
        [one for one in parts if modules.buffers_of(one)],
        [
            one
            for one in parts
            if any(map(is_users_class, type(one).__mro__))
            or is_among(type(one), "torchmetrics.Metric")
        ],
        [one for one in parts if _MODES[1] in vars(one)],
        weights,
    )


def _adder_for(kind: type) -> _Adder | None:
    home = str(kind.__module__).partition(".")[0]
    files = (io.TextIOWrapper, io.BufferedWriter, io.BufferedReader)
    is_entered = home in _ENTERED or is_users_class(kind) or is_among(kind, *_ENTERED_KINDS)
    is_entered |= bool(_LIGHTNINGS_STATE.match(str(kind.__module__)))
    rows: tuple[tuple[bool, _Adder | None], ...] = (
        (issubclass(kind, Counted), Note._add_cursor),
        (is_scalar(kind, is_kind=True) or is_among(kind, *_IGNORED_KINDS), None),
        (kind in (torch.Tensor, torch.nn.Parameter), Note._add_tensor),
        (issubclass(kind, torch.Tensor), None),
        (kind is numpy.ndarray, Note._add_array),
        (issubclass(kind, torch.nn.Module), Note._add_model),
        (issubclass(kind, torch.optim.Optimizer), Note._add_optimizer),
        (issubclass(kind, torch.utils.data.DataLoader), Note._add_loader),
        (is_among(kind, "accelerate.DataLoaderAdapter"), Note._add_loader),
        (is_among(kind, "accelerate.Accelerator"), Note._add_accelerator),
        (randomness.is_generator(kind, is_kind=True), Note._add_generator),
        (issubclass(kind, dict), Note._add_dictionary),
        (issubclass(kind, list | set | deque), Note._add_sequence),
        (issubclass(kind, tuple), Note._add_tuple),
        (kind in files, Note._add_file),
        (issubclass(kind, type), Note._add_class),
        (kind is types.FunctionType, Note._add_function),
        (kind is types.MethodType, Note._add_method),
        (kind is functools.partial, Note._add_partial),
        (kind is types.ModuleType, Note._add_python_module),
        (issubclass(kind, io.IOBase), None),
        (hasattr(kind, "__next__") and home == "torch", Note._add_opaque),
        (hasattr(kind, "__next__") and not is_entered, Note._add_iterator),
        (is_entered, Note._add_object),
        (home not in _IGNORED, Note._add_opaque),
    )
    return next((adder for fits, adder in rows if fits), None)
