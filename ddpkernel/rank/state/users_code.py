"""Which code is the user's, and what it can reach. A note (notes.py) follows only that."""

import dis
import functools
import sys
import types
from collections.abc import Collection
from typing import Any

from ddpkernel.rank import frames

_IMPORTS = ("IMPORT_NAME", "IMPORT_FROM")


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (names_in(one) for one in code.co_consts if type(one) is types.CodeType)
    return tuple({name for names in (code.co_names, *inner) for name in names if name[:2] != "__"})


@functools.lru_cache(maxsize=4096)
def imported_by(code: types.CodeType) -> frozenset[str]:
    """The last parts of the names in a function's own imports."""
    found = (one.argval for one in dis.get_instructions(code) if one.opname in _IMPORTS)
    return frozenset(name.rpartition(".")[2] for name in found)


def users_modules_among(names: Collection[str]) -> list[types.ModuleType]:
    named = (one for name, one in list(sys.modules.items()) if name.rpartition(".")[2] in names)
    return [one for one in named if type(one) is types.ModuleType and frames.is_users_module(one)]


@functools.lru_cache(maxsize=4096)
def _is_users_file(file: str) -> bool:
    return file.startswith("<timed") or frames.is_users_file(file)


def is_users_code(code: types.CodeType) -> bool:
    return code.co_filename in frames.cell_files or _is_users_file(code.co_filename)


def holds_state(method: Any) -> bool:
    """As a decorator's wrapper does. One that a library has made leads to the user's function."""
    defaults = (type(one) in (list, dict, set) for one in method.__defaults__ or ())
    return bool({*method.__code__.co_freevars} - {"__class__"} or vars(method)) or any(defaults)


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(home := str(kind.__module__))
    return home == "__main__" or (module is not None and frames.is_users_module(module))
