"""Tells whether two ranks' classes from cells are the same class.

A pickle brings its own, and an instance of that is no instance of the receiver's.
"""

import functools
import re
import sys
import types
from typing import Any

from ddpkernel.rank.training.find_objects import captured, is_a

_DEEPEST = 6
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def is_current(value: Any) -> bool:
    """Whether it is a class that a cell defined, and that still has its name."""
    return is_a(value, type) and value.__module__ == "__main__" and named_like(value) is value


def named_like(kind: type) -> Any:
    return vars(sys.modules["__main__"]).get(kind.__qualname__)


def alike(one: type, other: Any) -> bool:
    return is_a(other, type) and _definition(one) == _definition(other)


def _definition(kind: type) -> list[object]:
    return [
        (base.__qualname__, _members(base) if base.__module__ == "__main__" else base)
        for base in kind.__mro__
    ]


def _members(kind: type) -> dict[str, object]:
    """Of the dunder names only methods count, since the rest hold places and caches."""
    return {
        name: _essence(value, _DEEPEST)
        for name, value in vars(kind).items()
        if not name.startswith("__")
        or (is_a(value, types.FunctionType) and not name.startswith("__annotate"))
    }


def _essence(value: Any, depth: int) -> object:
    """Without places and addresses, which differ between ranks and between runs of a cell."""
    if is_a(value, types.CodeType):
        constants = [_essence(c, depth) if is_a(c, types.CodeType) else c for c in value.co_consts]
        return value.co_code, value.co_names, constants
    parts = _parts(value)
    if parts is None:
        return _ADDRESS.sub("", repr(value))
    return [_essence(part, depth - 1) for part in parts] if depth else None


def _parts(value: Any) -> list[Any] | None:
    if is_a(value, types.FunctionType):  # a decorated method is in its wrapper's closure
        return [value.__code__, *(item for _, item in captured(value))]
    if is_a(value, property):
        return [value.fget, value.fset]
    if is_a(value, staticmethod | classmethod):
        return [value.__func__]
    if is_a(value, functools.cached_property):
        return [value.func]
    if type(value) is dict:
        return [*value, *value.values()]
    if type(value) in (set, frozenset):
        return sorted(value, key=repr)
    return list(value) if type(value) in (list, tuple) else None
