"""Compares functions and classes between ranks, by what they do and not by where they are."""

import functools
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from ddpkernel.rank.state.find import captured, is_a

_DEEPEST = 6
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def is_from_a_cell(value: Any) -> bool:
    """Whether it is a function or class that a cell defined."""
    return is_a(value, type | types.FunctionType) and value.__module__ == "__main__"


def is_current(value: Any) -> bool:
    """Whether it is from a cell, and still has its name."""
    return is_from_a_cell(value) and vars(sys.modules["__main__"]).get(value.__qualname__) is value


def alike(one: Any, other: Any) -> bool:
    """Whether two functions or classes have the same code, defaults, closures and constants."""
    return one is other or _describe(one, values=True) == _describe(other, values=True)


def code_of(definition: Any) -> str:
    """A text that is equal on ranks where it has the same code, whatever values it holds."""
    return repr(_describe(definition, values=False))


def from_the_same_cells(one: Any, other: Any) -> bool:
    """Whether any difference between the two is one that their cell makes on purpose."""
    return _files(one) == _files(other)


def without_addresses(value: Any) -> str:
    return _ADDRESS.sub("", repr(value))


def _describe(definition: Any, values: bool) -> object:
    if not is_a(definition, type):
        return _essence(definition, _DEEPEST, values)
    return [
        (base.__module__, base.__qualname__, _essences(base, values)) for base in definition.__mro__
    ]


def _essences(kind: type, values: bool) -> list[object]:
    essences = ((name, _essence(v, _DEEPEST, values)) for name, v in sorted(_members(kind).items()))
    return [(name, essence) for name, essence in essences if essence]


def _members(kind: type) -> dict[str, Any]:
    """A cell's class's own. Of dunder names only methods count: the rest hold places and caches."""
    return {
        name: without_hooks(value)
        for name, value in (vars(kind) if is_from_a_cell(kind) else {}).items()
        if not name.startswith("__")
        or (is_a(value, types.FunctionType) and not name.startswith("__annotate"))
    }


def without_hooks(member: Any) -> Any:
    """An optimizer class's `step` is wrapped, twice, once the class has had an instance."""
    hooked = is_a(member, types.FunctionType) and "hooked" in vars(member)
    return (
        member.__wrapped__.__wrapped__
        if hooked and hasattr(member.__wrapped__, "__wrapped__")
        else member
    )


def _essence(value: Any, depth: int, values: bool) -> object:
    if is_a(value, types.CodeType):
        return value.co_code, value.co_names, [_essence(c, _DEEPEST, True) for c in value.co_consts]
    parts = _parts(value)
    if parts is None:
        return without_addresses(value) if values else None
    return list(filter(None, (_essence(part, depth - 1, values) for part in parts if depth)))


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


def _files(definition: Any) -> set[str]:
    bases = definition.__mro__ if is_a(definition, type) else ()
    members = [member for base in bases for member in _members(base).values()]
    return {code.co_filename for code in _codes(members if bases else [definition], _DEEPEST)}


def _codes(values: list[Any], depth: int) -> Iterator[types.CodeType]:
    for value in values:
        if is_a(value, types.CodeType):
            yield value
        elif depth:
            yield from _codes(_parts(value) or [], depth - 1)
