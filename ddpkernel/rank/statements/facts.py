"""Notes the facts of each top-level statement, from its code and from which names it rebinds.

No value is looked into, so this costs the same whatever the variables hold. The front uses the
facts to choose the few statements that a resume runs again (front/saves/rebuilding.py).
"""

import argparse
import ast
import contextlib
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import Any

import torch

from ddpkernel.protocol.events import Ran
from ddpkernel.protocol.journal import Facts, RandomStates, Role, Target
from ddpkernel.rank import frames
from ddpkernel.rank.state import digest, randomness
from ddpkernel.rank.state.definitions import is_from_a_cell
from ddpkernel.rank.state.find import KERNELS_OWN, field_of, is_a, is_held, is_users
from ddpkernel.rank.statements import sizing, uses
from ddpkernel.rank.statements.effects import Effect, Effects
from ddpkernel.rank.statements.library_setup import sets_up_a_library
from ddpkernel.rank.training.optimizers import sample_of, steps_of

_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_SCALARS = (type(None), bool, int, float, str, bytes)
_BINDS_ANYTHING = frozenset({"get_ipython", "exec", "globals", "locals", "vars"})
_UNBOUND = object()


def _is_record(value: Any) -> bool:
    """Such as a configuration. A dataset or a model is none, since making it again is slow."""
    is_container = is_a(value, dict | list | set | types.SimpleNamespace | argparse.Namespace)
    return is_container or is_from_a_cell(value) or is_dataclass(type(value))


@dataclass
class Origins:
    """Where the variables came from. It goes into a save, as a dictionary of built-in types."""

    results: set[str] = field(default_factory=set)  # bound by training, or from what it bound
    used: set[str] = field(default_factory=set)  # read by training, which may have changed them
    passing: set[str] = field(default_factory=set)  # bound afresh by each step
    received: set[str] = field(default_factory=set)  # they may hold other ranks' contributions
    sized: sizing.Sized = field(default_factory=dict)
    imported: dict[str, tuple[str, str]] = field(default_factory=dict)  # by `from a import b`
    # Digests of the statements that each was made by, and of those that their inputs were.
    recipes: dict[str, str] = field(default_factory=dict)


@dataclass
class Running:
    node: ast.stmt
    code: types.CodeType
    uses: uses.Uses
    before: dict[str, int]  # the ids of what it may rebind
    binds_anything: bool
    random: RandomStates
    issued: int
    first_step: Ran | None = None
    failed: bool = True


class Statements:
    def __init__(
        self,
        namespace: Mapping[str, Any],
        device: torch.device,
        issued: Callable[[], int],
        emit: Callable[[Ran], None],
    ) -> None:
        self._namespace, self._device, self._issued, self._emit = namespace, device, issued, emit
        self.origins, self.effects = Origins(), Effects()
        self._running: Running | None = None

    @contextlib.contextmanager
    def watching(self, node: ast.stmt, code: types.CodeType, used: uses.Uses) -> Iterator[Running]:
        namespace = self._namespace
        anything = isinstance(node, ast.ImportFrom) or not _BINDS_ANYTHING.isdisjoint(used.reads)
        before = {
            n: id(namespace.get(n, _UNBOUND)) for n in (namespace if anything else used.binds)
        }
        # So that data which is drawn with no seed, such as a split, is drawn the same again.
        random = randomness.default_states(self._device) if used.reads else {}
        running = self._running = Running(
            node, code, used, before, anything, random, self._issued()
        )
        self.effects.begin()
        try:
            yield running
        finally:
            self._running, effect = None, self.effects.end()
            if (ran := self._account(running, effect)) and (
                running.first_step or not running.failed
            ):
                self._emit(ran)

    def step_begins(self, optimizer: Any) -> None:
        if (running := self._running) and not running.first_step:
            binds = self._rebound(running) | running.uses.binds
            facts = self._facts(running, binds, self.effects.end())
            where = (running.node.lineno, running.node.col_offset)
            about = (self._drawn_from(running), sample_of(optimizer), steps_of(optimizer))
            running.first_step = Ran(where, "training", facts, *about)
            stack = [f for f in frames.callers() if frames.is_users(f)]
            self.origins.passing = uses.bound_by_each_step(running.node, stack)
            self._note_results(binds, running)
            self._emit(running.first_step)

    def _account(self, running: Running, effect: Effect) -> Ran | None:
        node, origins, binds = running.node, self.origins, self._rebound(running)
        if first := running.first_step:
            self._note_results(binds, running)
            facts = self._facts(running, binds, Effect(first.facts.effect, first.facts.guarded))
            return Ran(first.position, "training", facts, first.random, first.sample, first.steps)
        if isinstance(node, ast.Assign | ast.AugAssign) and not running.failed:
            binds |= set(uses.names_in(node, ast.Store)) & running.uses.binds  # even to the same
        role = self._role(running, binds, effect)
        sized, depends = self._follow_sizes(running, binds, role, effect)
        self._note_recipes(running, binds)
        origins.results = (
            origins.results - binds if role in ("setup", "library") else origins.results | binds
        )
        origins.passing -= binds
        for name in binds:
            origins.imported.pop(name, None)
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names = {alias.asname or alias.name: alias.name for alias in node.names}
            origins.imported.update((name, (node.module, names.get(name, name))) for name in binds)
        facts = self._facts(running, binds, effect, sized, depends)
        if role != "library" and not (facts.binds or facts.reads):
            facts = Facts()
        return Ran((node.lineno, node.col_offset), role, facts, self._drawn_from(running))

    def _rebound(self, running: Running) -> set[str]:
        namespace, before = self._namespace, running.before
        names = {*before, *namespace} if running.binds_anything else before
        return {
            name
            for name in names
            if id(namespace.get(name, _UNBOUND)) != before.get(name, id(_UNBOUND))
            and is_users(name)
        }

    def _facts(
        self,
        running: Running,
        binds: set[str],
        effect: Effect,
        sized: tuple[Target, ...] = (),
        depends: tuple[str, ...] = (),
    ) -> Facts:
        namespace = self._namespace
        gone = (name for name in binds if name not in namespace and not running.first_step)
        return Facts(
            reads=tuple(sorted(n for n in running.uses.reads if n in namespace or n in binds)),
            binds=tuple(sorted(binds)),
            deletes=tuple(gone) if self._running is None else (),
            changes=tuple(n for n in uses.altered_by(running.node) if _is_record(namespace.get(n))),
            builds=any(is_held(namespace.get(name)) for name in binds),
            communicated=self._issued() != running.issued,
            effect=effect.text,
            guarded=effect.guarded,
            sized=sized,
            depends=depends,
        )

    def _role(self, running: Running, binds: set[str], effect: Effect) -> Role:
        node, origins, namespace = running.node, self.origins, self._namespace
        is_import = isinstance(node, ast.Import | ast.ImportFrom)
        if (is_import or not effect.text) and sets_up_a_library(
            node, self._is_library, self._is_data
        ):
            return "library"
        reads = running.uses.reads
        filled = (namespace.get(name) for name in reads & origins.used)
        if reads.isdisjoint(origins.results) and not any(
            is_held(value) or is_a(value, list | deque) for value in filled
        ):
            return "setup"
        return "derived" if any(is_held(namespace.get(name)) for name in binds) else "reading"

    def _is_library(self, name: str) -> bool:
        value: Any = self._namespace.get(name)
        if name in self.origins.imported:
            value = sys.modules.get(self.origins.imported[name][0])
        return is_a(value, types.ModuleType) and not frames.is_users_module(value)

    def _is_data(self, name: str) -> bool:
        value = self._namespace.get(name)
        is_setting = is_a(value, (*_SCALARS, *_CODE, tuple, dict, torch.device, torch.dtype))
        return not (is_setting or name in self.origins.imported)

    def _note_results(self, binds: set[str], running: Running) -> None:
        self.origins.results |= binds
        self.origins.used |= running.uses.reads & self._namespace.keys()
        for name in binds:
            self.origins.sized.pop(name, None)

    def _follow_sizes(
        self, running: Running, binds: set[str], role: Role, effect: Effect
    ) -> tuple[tuple[Target, ...], tuple[str, ...]]:
        origins, namespace, used = self.origins, self._namespace, running.uses
        communicated = self._issued() != running.issued
        received = communicated or not used.reads.isdisjoint(origins.received)
        found: tuple[Target, ...] = ()
        repeatable = role == "setup" and not (received or effect.text or running.failed)
        if repeatable and sizing.may_be_sized(used, origins.sized):
            found = tuple(sizing.targets(running.node, namespace, origins.sized))
        depends: set[str] = set()
        if role != "library" and sizing.is_sized(used, origins.sized):
            # An assignment's other targets have been looked at, unless they are being trained.
            others = binds - {name for name, _ in found}
            depends = {n for n in others if not found or is_held(namespace.get(n))}
            altered = uses.altered_by(running.node) & namespace.keys() - {n for n, _ in found}
            depends |= {
                n for n in altered if not (is_held(namespace[n]) or is_a(namespace[n], _CODE))
            }
        origins.received -= binds
        if received:
            buffers = (n for n in used.reads if is_a(namespace.get(n), torch.Tensor | list))
            origins.received |= {*binds, *(buffers if communicated else ())}
        for name in binds:
            origins.sized.pop(name, None)
        for name, part in found:
            if not sizing.names_a_device(field_of(namespace.get(name), part)):
                origins.sized.setdefault(name, set()).update(filter(None, [part]))
        return found, tuple(sorted(depends - set(KERNELS_OWN)))

    def _note_recipes(self, running: Running, binds: set[str]) -> None:
        recipes, namespace = self.origins.recipes, self._namespace
        targets = getattr(running.node, "targets", ())
        if changed := (binds | set(map(uses.root_of, targets))) & namespace.keys():
            data = (n for n in sorted(running.uses.reads) if not is_a(namespace.get(n), _CODE))
            inputs = [namespace.get(n) if n == "world_size" else recipes.get(n) for n in data]
            # From Python 3.13, the code of a class has the number of its first line.
            is_class = isinstance(running.node, ast.ClassDef)
            text = ast.dump(running.node) if is_class else uses.text_digest(running.code)
            recipe = digest.of_bytes(ascii((text, inputs)).encode())
            recipes.update(dict.fromkeys(changed, recipe))

    def _drawn_from(self, running: Running) -> RandomStates:
        now = randomness.default_states(self._device) if running.random else {}
        return {name: state for name, state in running.random.items() if now.get(name) != state}
