"""Notes what each top-level statement did, from which the front plans a replay.

Objects can't be moved to new ranks, but code can, and state can. So each value must come either
from running its statement again or from the save, and one rule decides which:

    A statement that steps an optimizer, or uses a variable that training has touched, is watched.
    What it changes is the save's. What any other statement binds is the replay's.

So `step` and `losses` are restored, and `batch = 64 // world_size` is computed again.
"""

import ast
import contextlib
import dis
import functools
import re
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ddpkernel.protocol.events import Ran
from ddpkernel.protocol.journal import Position, RandomStates, Role
from ddpkernel.rank.definitions import is_from_a_cell
from ddpkernel.rank.saves import changes, paths, randomness
from ddpkernel.rank.saves.changes import Change
from ddpkernel.rank.saves.paths import Path
from ddpkernel.rank.training.find_objects import is_a, variables
from ddpkernel.rank.training.optimizers import sample_of


@dataclass
class Running:
    position: Position
    code: types.CodeType
    random: RandomStates
    names: set[str] = field(default_factory=set)  # that `before` covers
    before: changes.Fingerprints | None = None  # None unless it is watched
    stepped: bool = False
    failed: bool = True


class Statements:
    def __init__(
        self, namespace: Mapping[str, Any], device: torch.device, emit: Callable[[Ran], None]
    ) -> None:
        self._namespace, self._device, self._emit = namespace, device, emit
        self._changes: dict[Path, Change] = {}
        self._touched: set[str] = set()  # variables
        self._running: Running | None = None

    @contextlib.contextmanager
    def watching(self, node: ast.stmt, code: types.CodeType) -> Iterator[Running]:
        position, namespace = (node.lineno, node.col_offset), self._namespace
        running = self._running = Running(position, code, randomness.default_states(self._device))
        bound = {name: id(namespace.get(name)) for name in self._touched}
        if self._touched:
            read, named = used_names(code, namespace)
            if read & self._touched:
                running.names, running.before = named, changes.take(namespace, named)
        try:
            yield running
        finally:
            self._running, role = None, self._role(running)
            if role == "setup":
                self._forget(
                    {name for name, was in bound.items() if id(namespace.get(name)) != was}
                )
            if not (running.failed or running.stepped):
                self._emit(Ran(position, role, self._drawn_from(running, role)))

    def step_begins(self, optimizer: Any) -> None:
        if (running := self._running) and not running.stepped:
            running.stepped = True
            others = variables(self._namespace).keys() - running.names
            running.before = {**(running.before or {}), **changes.take(self._namespace, others)}
            drawn = self._drawn_from(running, "training")
            self._emit(Ran(running.position, "training", drawn, sample_of(optimizer)))

    def changes(self) -> dict[Path, Change]:
        """All so far, with those of the running statement."""
        running = self._running
        return self._merged(running, self._compare(running)[0]) if running else dict(self._changes)

    def adopt(self, loaded: Mapping[Path, Change], holders: set[str]) -> None:
        self._changes.update(loaded)
        self._touched |= holders | {path[0] for path in loaded}

    def _role(self, running: Running) -> Role:
        if running.before is None:
            return "setup"
        changed, only_data = self._compare(running)
        self._changes = self._merged(running, changed)
        self._touched |= {path[0] for path in changed}
        if not running.stepped:
            return "reading" if only_data else "derived"
        for name in used_names(running.code, self._namespace)[0] & self._namespace.keys():
            with contextlib.suppress(Exception):
                for path, value in paths.walk(name, self._namespace[name]):
                    if len(path) <= 2 and paths.has_position(value):
                        self._changes[path] = Change(True, True)
        self._touched |= holders_of_state(self._namespace)
        return "training"

    def _compare(self, running: Running) -> tuple[dict[Path, bool], bool]:
        if running.before is None:
            return {}, True
        names = variables(self._namespace).keys() if running.stepped else running.names
        return changes.compare(running.before, changes.take(self._namespace, names))

    def _merged(self, running: Running, changed: Mapping[Path, bool]) -> dict[Path, Change]:
        merged = dict(self._changes)
        for path, in_place in changed.items():
            earlier = merged.get(path, Change(True, False))
            trained = running.stepped or (in_place and earlier.by_training)
            merged[path] = Change(in_place and earlier.in_place, trained)
        return merged

    def _forget(self, names: set[str]) -> None:
        if names:
            self._touched -= names
            self._changes = {p: one for p, one in self._changes.items() if p[0] not in names}

    def _drawn_from(self, running: Running, role: Role) -> RandomStates:
        # So that data which was drawn with no seed, such as a split, is replayed the same.
        now = running.random if role == "reading" else randomness.default_states(self._device)
        return {name: state for name, state in running.random.items() if now.get(name) != state}


def holders_of_state(namespace: Mapping[str, Any]) -> set[str]:
    """The variables that hold a model, an optimizer or the like."""
    holders = set()
    for name, value in variables(namespace).items():
        with contextlib.suppress(Exception):
            if any(paths.is_stateful(part) for _, part in paths.walk(name, value)):
                holders.add(name)
    return holders


def used_names(code: types.CodeType, namespace: Mapping[str, Any]) -> tuple[set[str], set[str]]:
    """The variables that it may read, and those that it may read or bind.

    It follows the functions and classes from cells that the code names.
    """
    read: set[str] = set()
    named: set[str] = set()
    pending = [code]
    while pending:
        reads, binds = _globals_in(pending.pop())
        pending += (one for name in reads - read for one in _code_of(namespace.get(name)))
        read |= reads
        named |= reads | binds
    return read, {name for name in named if name[:1] != "_"}


@functools.lru_cache(maxsize=1024)
def _globals_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    reads: set[str] = set()
    binds: set[str] = set()
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if name in ("STORE_NAME", "STORE_GLOBAL", "DELETE_NAME", "DELETE_GLOBAL"):
            binds.add(value)
        elif name in ("LOAD_NAME", "LOAD_GLOBAL") and value not in binds:
            reads.add(value)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = _globals_in(constant)
            reads |= inner[0] - binds
            binds |= inner[1]
        elif isinstance(constant, str) and "get_ipython" in code.co_names:  # a magic's own code
            reads.update(re.findall(r"\w+", constant))
    return frozenset(reads), frozenset(binds)


def _code_of(value: Any) -> list[types.CodeType]:
    if is_a(value, types.FunctionType):
        own = [value.__code__] if is_from_a_cell(value) else []
        return own + _code_of(vars(value).get("__wrapped__"))
    kind = value if is_a(value, type) else type(value)
    members = (one for base in kind.__mro__ if is_from_a_cell(base) for one in vars(base).values())
    return [code for one in members if is_a(one, types.FunctionType) for code in _code_of(one)]
