"""The user's own modules: whether they have changed, and the state that they hold."""

import ast
import contextlib
import functools
import importlib
import pathlib
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ddpkernel.rank import frames
from ddpkernel.rank.state import digest
from ddpkernel.rank.state.data_reducers import portable
from ddpkernel.rank.state.find import class_data, is_a

SEPARATOR = ":"  # in the name of an entry such as `config:Options.rate`
_PLACE = re.compile(rb"RANK|WORLD_SIZE|get_rank|get_world_size")
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)


class _Source(NamedTuple):
    spec: Any  # which a reload replaces
    digest: str
    imported: frozenset[str]  # the names that it takes from other modules
    knows_its_place: bool  # it may compute its globals from the rank or the world size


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

    def state(self) -> dict[str, Any]:
        found, borrowed = dict[str, Any](), dict[str, Any]()
        for name, module, source in self._current():
            for attribute, value in class_data(vars(module)).items():
                if is_a(value, type) and value.__module__ == name:
                    members = class_data(vars(value)) if not hasattr(value, "__members__") else {}
                    found |= {
                        f"{name}:{attribute}.{k}": v for k, v in members.items() if k[:1] != "_"
                    }
                elif not is_a(value, _CODE):
                    (borrowed if attribute in source.imported else found)[f"{name}:{attribute}"] = (
                        value
                    )
        own = set(map(id, found.values()))
        return found | {key: value for key, value in borrowed.items() if id(value) in own}

    def changed(self, versions: Mapping[str, tuple[str, str]]) -> list[str]:
        return [
            name
            for name, (path, was) in versions.items()
            if digest.of_bytes(_text(pathlib.Path(self._home, path))) != was
        ]


def is_in_a_module(entry: str) -> bool:
    return SEPARATOR in entry and not entry.startswith("<")


def assign(key: str, value: Any) -> None:
    setattr(*_holder_of(key), value)


def current(key: str) -> Any:
    return getattr(*_holder_of(key))


def module_of(key: str) -> str:
    return key.partition(SEPARATOR)[0]


def _holder_of(key: str) -> tuple[Any, str]:
    *owners, name = key.partition(SEPARATOR)[2].split(".")
    return functools.reduce(getattr, owners, importlib.import_module(module_of(key))), name


def _text(path: pathlib.Path) -> bytes:
    with contextlib.suppress(OSError):
        return path.read_bytes()
    return b""


def _read(module: Any) -> _Source:
    text, imported = _text(pathlib.Path(module.__file__)), set()
    with contextlib.suppress(SyntaxError, ValueError):
        imports = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom))
        imported = {alias.asname or alias.name for node in imports for alias in node.names}
    return _Source(
        module.__spec__, digest.of_bytes(text), frozenset(imported), bool(_PLACE.search(text))
    )
