"""Pickles one variable for a save. It keeps what a plain pickle drops, and names what it can't.

This has the rows for Python's own objects. data_reducers.py and library_reducers.py add theirs.
"""

import dataclasses
import enum
import functools
import io
import marshal
import operator
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib.util import MAGIC_NUMBER
from typing import Any

import numpy
import torch
from IPython.core.interactiveshell import InteractiveShell

from ddpkernel.rank import frames
from ddpkernel.rank.compat import c10d, modules
from ddpkernel.rank.state import constructors, definitions, pickling
from ddpkernel.rank.state.find import CACHED, attributes, is_a, is_among, parameter_groups
from ddpkernel.rank.state.memory import Stretch
from ddpkernel.rank.state.pickling import Reducer

LOADER = object()  # stands for whoever loads the pickle
NAMESPACE = ("imported", "__main__", "__dict__")
ITERATORS = ("an iterator", "a generator")
SECRET = "a password or a token"
EMPTY_CACHE = "its cached results will be computed again"
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_SHORTEST_SOUGHT = 6  # a shorter secret would be found in any text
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
    # FSDP1's parameters. Only the checkpoint can cut their optimizers' state for another size.
    filled_later: set[int] = field(default_factory=set)
    rebuilt_memory: dict[tuple[torch.device, int], Any] = field(default_factory=dict)  # weights
    references: dict[int, tuple[Any, ...]] = field(default_factory=dict)  # persistent ids
    globals_ref: dict[int, Any] = field(default_factory=dict)  # cloudpickle's, for scripts

    @functools.cached_property
    def sentinels(self) -> dict[int, tuple[str, str]]:
        loaded = ((n, m) for n, m in list(sys.modules.items()) if type(m) is types.ModuleType)
        return {
            id(value): (name, attribute)
            for name, module in loaded
            if name != "__main__" and not frames.is_users_module(module)
            for attribute, value in list(vars(module).items())
            if _is_for_sentinels(type(value))
        }

    def note_rebuilt_weight(self, weight: Any) -> None:
        storage = c10d.local_part(weight).untyped_storage()
        if storage.data_ptr():
            self.rebuilt_memory[storage.device, storage.data_ptr()] = weight
        if modules.is_shard(weight) and not modules.is_dtensor(weight):
            self.filled_later.add(id(weight))

    def is_filled_later(self, optimizer: Any) -> bool:
        trained = (id(p) for group in parameter_groups(optimizer) for p in group["params"])
        return not self.filled_later.isdisjoint(trained)

    def __post_init__(self) -> None:
        self.references[id(LOADER)] = ("loader",)
        for module, name in (
            ("sys", "stdout"),
            ("sys", "stderr"),
            ("sys", "stdin"),
            ("os", "environ"),
            ("torch", "default_generator"),
            ("numpy.random.mtrand", "_rand"),
            (random.__name__, "_inst"),
        ):
            self.references[id(constructors.imported(module, name))] = ("imported", module, name)


def _is_for_sentinels(kind: type) -> bool:
    return kind is object or (kind.__module__ == "dataclasses" and kind is not dataclasses.Field)


def _reduce_cell(cell: types.CellType) -> Any:
    try:
        return constructors.cell, (), (cell.cell_contents,), None, None, constructors.fill_cell
    except ValueError:  # it is empty
        return constructors.cell, ()


class ObjectPickler(pickling.Pickler):
    def __init__(self, file: Any, shared: Shared, late: bool, scrubbing: bool) -> None:
        super().__init__(file)
        self._shared, self._references, self._late = shared, shared.references, late
        self.globals_ref, self._scrubbing = shared.globals_ref, scrubbing
        self.stretches: list[Stretch] = []
        self.has_shards = False  # which only the checkpoint holds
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
        yield kind in _LOCKS, lambda one: (constructors.lock, (type(one) is _LOCKS[1],))
        yield kind is weakref.ref, lambda one: (constructors.reference, (weakref.ref, one()))
        yield kind is weakref.WeakMethod, lambda one: (weakref.WeakMethod, (one(),))
        yield kind in weakref.ProxyTypes, self._reduce_proxy
        yield _is_for_sentinels(kind), self._reduce_sentinel
        yield kind is types.CellType, _reduce_cell
        yield kind is CACHED, self._reduce_cached
        yield kind is types.BuiltinFunctionType, self._reduce_builtin
        is_open = is_among(kind, "ddpkernel._Open")  # the watcher's, which a log's handler keeps
        yield is_open, lambda _: (constructors.imported, ("builtins", "open"))
        home = str(kind.__module__)
        ours = home.startswith("ddpkernel.rank.") and not home.startswith("ddpkernel.rank.state.")
        yield ours or issubclass(kind, InteractiveShell), self._hole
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

    def _reduce_interchangeable(self, value: Any) -> Any:
        self.by_name.add(id(value))
        if is_a(value, types.ModuleType) and sys.modules.get(name := value.__name__) is value:
            return constructors.module, (name,)
        return NotImplemented

    def _reduce_builtin(self, function: Any) -> Any:
        home = function.__module__, function.__name__
        if is_a(function.__self__, types.ModuleType | type(None)):
            self.by_name.add(id(function))
        elif getattr(sys.modules.get(home[0]), home[1], None) is function:
            self.by_name.add(id(function))  # pybind11's, which is a method of a capsule
            return constructors.imported, home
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
        return constructors.code, (marshal.dumps(code), MAGIC_NUMBER, constructors.address_of(code))

    def reduce_function(self, function: Any) -> Any:
        if (reduced := super().reduce_function(function)) is NotImplemented:
            self.by_name.add(id(function))
            self.modules.add(function.__module__)
            return reduced
        is_ours = function.__code__.co_filename.startswith(frames.KERNEL_DIRECTORY)
        if is_ours and "__wrapped__" in vars(function):  # such as a resume's guard of `open`
            return operator.getitem, ((function.__wrapped__,), 0)
        # Cloudpickle gives each function cells of its own, so two would no longer share a nonlocal.
        make, arguments, (attributes, slots), *rest = reduced
        arguments = (*arguments[:-1], function.__closure__)
        return make, arguments, (attributes, slots | {"__closure__": None}), *rest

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

    def _reduce_sentinel(self, value: Any) -> Any:
        """A library compares its own by identity."""
        if (home := self._shared.sentinels.get(id(value))) is None:
            return NotImplemented
        self.by_name.add(id(value))
        return constructors.imported, home

    def _reduce_cached(self, function: Any) -> Any:
        if function.__module__ != "__main__":
            return self.reduce_other(function)
        if function.cache_info().currsize:
            self.remarks[EMPTY_CACHE] = None
        return constructors.cached, (function.__wrapped__, function.cache_parameters())

    def _reduce_proxy(self, proxy: Any) -> Any:
        try:
            target = proxy.__repr__.__self__
        except (ReferenceError, AttributeError):
            return constructors.reference, (weakref.proxy, None)
        return constructors.reference, (weakref.proxy, target)
