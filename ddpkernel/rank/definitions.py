"""Tells whether two ranks' classes from cells are the same class.

A pickle brings its own, and an instance of that is no instance of the receiver's.
"""

import enum
import sys
import types
from typing import Any

from ddpkernel.rank.holdings import is_a, is_plain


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
    members: dict[str, object] = {}
    for name, value in vars(kind).items():
        value = value.fget if is_a(value, property) else value
        value = value.__func__ if is_a(value, staticmethod | classmethod) else value
        if is_a(value, types.FunctionType) and not name.startswith("__annotate"):
            defaults = [one for one in value.__defaults__ or () if is_plain(one)]
            members[name] = _code(value.__code__), repr(defaults)
        elif is_plain(value) and not name.startswith("_"):
            members[name] = repr(value)
    if issubclass(kind, enum.Enum):
        members |= {one.name: is_plain(one.value) and repr(one.value) for one in kind}
    return members


def _code(code: types.CodeType) -> object:
    """Without its place, since the cell may have run again."""
    constants = [_code(c) if is_a(c, types.CodeType) else c for c in code.co_consts]
    return code.co_code, code.co_names, constants
