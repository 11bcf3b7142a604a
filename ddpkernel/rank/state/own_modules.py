"""The user's own modules: whether they have changed, and the state that they hold."""

import ast
import contextlib
import enum
import functools
import importlib
import pathlib
import re
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from ddpkernel.rank import frames
from ddpkernel.rank.state import digest
from ddpkernel.rank.state.data_reducers import portable
from ddpkernel.rank.state.find import CACHED, function_data, is_a, is_scalar

SEPARATOR = ":"  # in the name of an entry such as `config:Options.rate`
_PLACE = re.compile(rb"RANK|WORLD_SIZE|get_rank|get_world_size")
_CODE = (type, types.ModuleType)


class _Source(NamedTuple):
    spec: Any  # which a reload replaces
    digest: str
    imported: frozenset[str]  # the names that it takes from other modules
    words: frozenset[str]  # the private names in its text
    knows_its_place: bool  # it may compute its globals from the rank or the world size


class ModuleState(NamedTuple):
    values: dict[str, Any]
    filled_caches: list[str]  # which a save can only name


class OwnModules:
    def __init__(self, home: str) -> None:
        self._home, self._count = home, 0
        self._others: set[str] = {"__main__", "__mp_main__", *sys.modules}
        self._sources: dict[str, _Source] = {}

    def look(self) -> None:
        """Soon after an import, since the file may be edited while the old code runs on."""
        if len(sys.modules) != self._count:
            self._count = len(sys.modules)
            for name in sys.modules.keys() - self._others - self._sources.keys():
                module = sys.modules.get(name)
                if type(module) is types.ModuleType and frames.is_users_module(module):
                    self._sources[name] = _read(module)
                else:
                    self._others.add(name)

    def _current(self) -> Iterator[tuple[str, Any, _Source]]:
        self.look()
        for name, source in sorted(self._sources.items()):
            if (module := sys.modules.get(name)) is not None:
                if module.__spec__ is not source.spec:
                    source = self._sources[name] = _read(module)
                yield name, module, source

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def versions(self) -> dict[str, tuple[str, str]]:
        return {n: (portable(m.__file__, self._home), s.digest) for n, m, s in self._current()}

    def knowing_their_place(self) -> list[str]:
        return [name for name, _, source in self._current() if source.knows_its_place]

    def state(self) -> ModuleState:
        held = self._held().items()
        return ModuleState(
            {key: value for key, value in held if type(value) is not CACHED},
            [key for key, value in held if type(value) is CACHED and value.cache_info().currsize],
        )

    def _held(self) -> dict[str, Any]:
        found, borrowed = dict[str, Any](), dict[str, Any]()
        for name, module, source in self._current():
            for attribute, value in list(vars(module).items()):
                key = f"{name}:{attribute}"
                if attribute in source.imported:
                    borrowed[key] = value
                elif not attribute.startswith("__"):
                    found.update(_state_in(key, value, module, source.words, set()))
        own = set(map(id, found.values()))
        return found | {
            key: value for key, value in borrowed.items() if id(value) in own and _is_data(value)
        }

    def changed(self, versions: Mapping[str, tuple[str, str]]) -> list[str]:
        return [
            name
            for name, (path, was) in versions.items()
            if digest.of_bytes(_text(pathlib.Path(self._home, path))) != was
        ]


def _state_in(
    key: str, value: Any, module: Any, words: Collection[str], seen: set[int]
) -> Iterator[tuple[str, Any]]:
    """The value itself, or what it holds if it is code that an import makes anew."""
    is_data = _is_data(value)
    if is_data or type(value) is CACHED:
        yield key, value
    if not is_data and id(value) not in seen:
        seen.add(id(value))
        for step, part in _parts_of(value, module, words):
            yield from _state_in(f"{key}.{step}", part, module, words, seen)


def _is_data(value: Any) -> bool:
    if is_a(value, types.MethodType | types.BuiltinMethodType):  # as in `draw = RNG.random`
        return not is_a(value.__self__, type | types.ModuleType | type(None))
    is_code = is_a(value, _CODE) or hasattr(type(value), "__get__")
    return is_a(value, functools.partial) or not is_code


def _parts_of(code: Any, module: Any, words: Collection[str]) -> Iterator[tuple[str, Any]]:
    is_own_class = is_a(code, type) and code.__module__ == module.__name__
    if is_own_class and issubclass(code, enum.Enum):
        for name, member in code.__members__.items():
            yield from ((f"{name}.{k}", v) for k, v in vars(member).items() if k[0] != "_")
    elif is_own_class:
        for name, member in list(vars(code).items()):
            written = name.removeprefix(f"_{code.__name__}")
            # Any other private name was put there by Python or a base class.
            is_written = name[0] != "_" or (written in words and not name.startswith("__"))
            if type(member) in (staticmethod, classmethod):
                yield name + ".__func__" * (type(member) is classmethod), member.__func__
            elif is_written or is_a(member, types.FunctionType):
                yield name, member
    elif is_a(code, types.FunctionType) and frames.is_users_file(code.__code__.co_filename):
        yield from function_data(code).items()
        for name in ("__defaults__", "__kwdefaults__"):
            if not _is_constant(defaults := getattr(code, name)):
                yield name, defaults
        for at, cell in enumerate(code.__closure__ or ()):
            with contextlib.suppress(ValueError):  # it is empty
                yield f"__closure__.{at}.cell_contents", cell.cell_contents
    elif type(code) in (types.FunctionType, CACHED) and "__wrapped__" in vars(code):
        yield "__wrapped__", code.__wrapped__


def _is_constant(defaults: Any) -> bool:
    if type(defaults) in (tuple, dict):
        parts = defaults.values() if type(defaults) is dict else defaults
        return all(type(part) is not dict and _is_constant(part) for part in parts)
    return defaults is None or is_scalar(defaults) or not _is_data(defaults)


def is_in_a_module(entry: str) -> bool:
    return SEPARATOR in entry and not entry.startswith("<")


def assign(key: str, value: Any) -> None:
    setattr(*_holder_of(key), value)


def current(key: str) -> Any:
    return getattr(*_holder_of(key))


def cell_of(key: str) -> types.CellType | None:
    """The closure's cell in which that entry is, if it is in one."""
    return holder if type(holder := _holder_of(key)[0]) is types.CellType else None


def shown(key: str) -> str:
    """As the user would write it. What a function holds goes by the function."""
    return re.split(r"\.__(closure|defaults|kwdefaults|wrapped|func)__", key)[0].replace(
        SEPARATOR, "."
    )


def module_of(key: str) -> str:
    return key.partition(SEPARATOR)[0]


def _holder_of(key: str) -> tuple[Any, str]:
    *owners, name = key.partition(SEPARATOR)[2].split(".")
    holder: Any = importlib.import_module(module_of(key))
    for step in owners:
        holder = holder[int(step)] if step.isdigit() else getattr(holder, step)
    return holder, name


def _text(path: pathlib.Path) -> bytes:
    with contextlib.suppress(OSError):
        return path.read_bytes()
    return b""


def _read(module: Any) -> _Source:
    text, imported = _text(pathlib.Path(module.__file__)), set()
    with contextlib.suppress(SyntaxError, ValueError):
        imports = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom))
        imported = {alias.asname or alias.name for node in imports for alias in node.names}
    words = frozenset(re.findall(r"\b_\w+", text.decode(errors="replace")))
    return _Source(
        module.__spec__,
        digest.of_bytes(text),
        frozenset(imported),
        words,
        bool(_PLACE.search(text)),
    )
