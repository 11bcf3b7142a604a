"""Follows what cells do to the environment, and gives it to children as a terminal would."""

import contextlib
import os
import re
import sys
import types
from collections.abc import Iterator

from ddpkernel.protocol.environment import ADDED, Changes, is_read_at_start
from ddpkernel.protocol.hosts import RankSpec

_EXPANDED = re.compile(r"\$(?:\{(?=\w+\}))?(\w+)")  # $NAME or ${NAME}, with no default


class Environment:
    def __init__(self, spec: RankSpec) -> None:
        names = (*spec.environment, *os.environ.get(ADDED, "").split(), ADDED)
        self._ours = {name: os.environ[name] for name in names if name in os.environ}
        self._seen = dict(os.environb)
        self._preloaded = set(sys.modules)
        self._named_torch = False

    def note_statement(self, code: types.CodeType) -> None:
        self._named_torch = self._named_torch or any(map(_is_torch, code.co_names))

    @property
    def has_torch(self) -> bool:
        """Whether a cell has imported it, or anything that does. We had imported it before."""
        if not self._named_torch and len(sys.modules) > len(self._preloaded):
            new = {n: m for n, m in list(sys.modules.items()) if n not in self._preloaded}
            self._preloaded |= new.keys()
            modules = (m for n, m in new.items() if not n.startswith(("ddpkernel", "torch")))
            values = (v for m in modules for v in list(getattr(m, "__dict__", {}).values()))
            self._named_torch = any(
                type(v) is types.ModuleType and _is_torch(v.__name__) for v in values
            )
        return self._named_torch

    def changes(self) -> Changes:
        """Since the last call, among those that torch reads only once."""
        now = os.environ._data  # type: ignore[attr-defined]  # comparing it takes a tenth of the time
        if now == self._seen:
            return {}
        before, self._seen = self._seen, dict(now)
        names = (os.fsdecode(name) for name in {*before, *now} if before.get(name) != now.get(name))
        return {name: os.environ.get(name) for name in sorted(names) if is_read_at_start(name)}

    @contextlib.contextmanager
    def as_in_a_terminal(self, command: str = "") -> Iterator[None]:
        # Without what the kernel has set for this rank, unless it is changed or expanded.
        hidden = {
            name: value for name, value in self._ours.items() if os.environ.get(name) == value
        }
        if "MASTER_PORT" not in hidden:  # the user is setting up a group, maybe with equal values
            hidden = {n: v for n, v in hidden.items() if n not in ("MASTER_ADDR", "WORLD_SIZE")}
        for name in hidden.keys() - set(_EXPANDED.findall(command)):
            del os.environ[name]
        try:
            yield
        finally:
            os.environ.update(hidden)


@contextlib.contextmanager
def restored_afterwards() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _is_torch(name: str) -> bool:
    return name == "torch" or name.startswith("torch.")
