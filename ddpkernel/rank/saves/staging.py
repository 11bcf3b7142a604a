"""Gathers all that this rank has for a save, and changes none of it."""

import contextlib
import dataclasses
import logging
import sys
import types
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace

from ddpkernel.protocol.continuing import Standing
from ddpkernel.protocol.hosts import RankSpec
from ddpkernel.protocol.saves import Contents, Inventory
from ddpkernel.rank.collectives.groups import Groups
from ddpkernel.rank.compat import modules
from ddpkernel.rank.loops.handlers import Loops
from ddpkernel.rank.saves import rebuilt
from ddpkernel.rank.saves.process import Process, environment_name
from ddpkernel.rank.saves.training_state import TrainingState
from ddpkernel.rank.state import cell_sources, function_locals, live, randomness
from ddpkernel.rank.state.constructors import Membership
from ddpkernel.rank.state.dump import Dump
from ddpkernel.rank.state.find import (
    all_variables,
    by_path,
    holds_training,
    is_a,
    is_held,
    once_each,
    variable_of,
)
from ddpkernel.rank.state.memory import Pieces
from ddpkernel.rank.state.own_modules import OwnModules, cell_of, shown
from ddpkernel.rank.state.position import POSITION, Position
from ddpkernel.rank.state.reducers import EMPTY_CACHE, NAMESPACE, SECRET, Shared
from ddpkernel.rank.state.shards import Weights
from ddpkernel.rank.statements.facts import Origins
from ddpkernel.rank.training.state import Training

LOGGING = "<logging>"  # the entry for the root logger
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_NO_OPTIMIZER = "no variable holds it"


@dataclass
class Earlier:
    """Random states from before the moment of staging, which the save is to have instead."""

    default: Mapping[str, bytes]
    generators: list[tuple[Any, bytes]]


@dataclass
class Staged:
    training: TrainingState
    dump: Dump
    pieces: Pieces
    own: dict[str, Any]  # the rank's file. It holds only built-in types, so any release reads it
    contents: Contents
    changing: set[str]
    stall: float = 0.0
    is_copied: bool = False

    def survey(self) -> Inventory:
        return replace(
            self.training.inventory(digests=False),
            variables=tuple(self.own["variables"]),
            contents=self.contents,
        )

    def inventory(self) -> Inventory:
        """It reads all the data, to name each piece."""
        self.own["entries"] = {n: one.stored(self.pieces) for n, one in self.dump.entries.items()}
        lasting = {*self.own["variables"], *self.own["in modules"]} - self.own["origins"]["passing"]
        return replace(
            self.survey(),
            items=self.training.inventory(digests=True).items,
            pieces={piece.name: piece.size for piece in self.pieces.all},
            lasting={n: one["digest"] for n, one in self.own["entries"].items() if n in lasting},
            changing=tuple(self.changing & lasting),
            stall=self.stall,
            is_copied=self.is_copied,
        )


class Stager:
    def __init__(
        self,
        shell: Any,
        spec: RankSpec,
        training: Training,
        groups: Groups,
        loops: Loops,
        origins: Callable[[], Origins],
    ) -> None:
        self.loops = loops
        self._shell, self._origins = shell, origins
        self._training, self._groups = training, groups
        self.place = Membership(spec.rank, spec.local_rank, spec.world_size)
        self.device, self.process = torch.device(spec.device), Process(spec)
        self.modules = OwnModules(self.process.home)

    def weights(self) -> Weights:
        wrappers = self._training.fsdp1.wrappers()
        return Weights(self.place.rank, self.place.world_size, wrappers)

    def variables(self, stack: Sequence[types.FrameType] = ()) -> dict[str, Any]:
        """With the locals of that stack, which begins with its outermost frame."""
        namespace, hidden = self._shell.user_ns, self._shell.user_ns_hidden
        found = all_variables({**namespace, **function_locals.script_of(stack, namespace)})
        own = {name: value for name, value in found.items() if hidden.get(name, found) is not value}
        return function_locals.flattened(own, function_locals.of_functions(stack))

    def generators(self, stack: Sequence[types.FrameType] = ()) -> live.Objects:
        return once_each(by_path(self.variables(stack), randomness.is_generator))

    def gather(
        self,
        stack: Sequence[types.FrameType] = (),
        earlier: Earlier | None = None,
        statement: types.CodeType | None = None,
    ) -> Staged:
        """Pickles everything. Tensors and large arrays are still the live ones."""
        states = randomness.default_states(self.device)
        try:
            with modules.no_default_device(), _rewound(earlier):
                unfinished = self.loops.for_a_save(statement)
                return self._gather(stack, earlier.default if earlier else states, unfinished)
        finally:  # pickling runs the objects' own code, which may draw from them
            randomness.set_default_states(self.device, states)

    def _gather(
        self,
        stack: Sequence[types.FrameType],
        random: Mapping[str, bytes],
        unfinished: tuple[Position | None, Standing],
        unfit: Collection[str] = (),
    ) -> Staged:
        """`unfit` has the models that have turned out not to pickle whole."""
        variables, pieces, weights = self.variables(stack), Pieces(self.device), self.weights()
        (in_modules, filled_caches), seen = self.modules.state(), self._training
        training = TrainingState(variables, weights, seen, pieces, self.place)
        shared = self._shared(training)
        roots = rebuilt.find(variables, training.models, shared.default_group)
        roots |= {path: training.models[path] for path in unfit}
        for path, root in sorted(roots.items(), key=lambda one: not is_held(one[1])):
            for name, part in rebuilt.parts(root, weights).items():
                shared.references[id(part)] = ("rebuilt", path, name)
                if is_a(part, torch.Tensor):
                    shared.note_rebuilt_weight(part)
        if script := function_locals.script_of(stack, self._shell.user_ns):
            shared.references[id(script)] = NAMESPACE
        for key in in_modules:
            if (cell := cell_of(key)) is not None:  # so that an undo reaches the module's own
                shared.references[id(cell)] = ("cell", key)
        position, standing = unfinished
        for frame in position.frames if position else ():
            if frame.globals.get("__name__") == "__main__":
                shared.references[id(frame.globals)] = NAMESPACE
        dump = Dump(shared, lambda kind: kind.__module__ in self.modules)
        ours: dict[str, Any] = {LOGGING: logging.root} if logging.root.handlers else {}
        ours |= {POSITION: [position]} if position else {}
        dump.add_all(_in_order(variables, in_modules) | training.details | ours)
        if why := dump.left_out.get(POSITION):
            standing = Standing(obstacle=f"its place in the loop can't be saved, as {why}")
        if not unfit and (broken := dump.broken & training.models.keys() - roots.keys()):
            return self._gather(stack, random, unfinished, broken)
        training.find_step(bool(stack), shared.references)
        dump.seal(pieces)
        process, secret = self.process.state()
        generators = self.generators(stack).items()
        own: dict[str, Any] = training.own | {
            "place": tuple(self.place),
            "variables": list(variables),
            "in modules": [name for name in in_modules if name in dump.entries],
            "rebuilt": {
                path: (rebuilt.outline(root, weights), rebuilt.hook_count(root))
                for path, root in roots.items()
            },
            "cells": {file: tuple(one) for file, one in cell_sources.collect(dump.files).items()},
            "origins": dataclasses.asdict(self._origins()),
            "modules with a place": self.modules.knowing_their_place(),
            "filled later": [
                p for p, o in training.optimizers.items() if p in roots or shared.is_filled_later(o)
            ],
            "mid step": [] if stack else training.with_new_gradients(),
            "process": process,
            "secret": secret,
            "random": dict(random),
            "seed": torch.initial_seed(),
            "generators": {path: randomness.state_of(one) for path, one in generators},
        }
        lacks = {name: why for name, why in dump.left_out.items() if name in variables}
        lacks |= {environment_name(name): f"it is {SECRET}" for name in secret}
        holders = [name for name in lacks if holds_training(variables.get(name))]
        if training.lacks_optimizer:
            lacks["the optimizer"] = _NO_OPTIMIZER
            holders.append("the optimizer")
        remarks = {name: why for name, why in dump.not_whole.items() if name in variables}
        remarks |= {
            shown(name): f"{why}, so it will be as its module makes it"
            for name, why in dump.left_out.items()
            if name in in_modules and name not in dump.unpicklable  # such as a client or a pool
        }
        remarks |= {shown(n): EMPTY_CACHE for n in filled_caches}
        if why := (dump.left_out | dump.not_whole).get(LOGGING):
            remarks["logging.root"] = why
        contents = Contents(
            rebuilt=tuple(dict.fromkeys(map(variable_of, roots))),
            late=tuple(
                name for name, one in dump.entries.items() if one.late and name in variables
            ),
            unpicklable=tuple(name for name in dump.unpicklable if name in variables),
            holders=(*holders, *(variable_of(p) for p, one in roots.items() if is_held(one))),
            lacks=lacks,
            remarks=remarks,
            layouts=seen.ddp.layouts() if training.step else {},
            modules=self.modules.versions(),
            needed_modules=tuple(name for name in dump.modules if name in self.modules),
            unfinished=(standing,) if standing.cell or standing.obstacle else (),
        )
        origins = self._origins()
        used = (name for name in origins.used if _has_identity(variables.get(name)))
        changing = {*origins.results, *used, *(name for name in variables if "." in name)}
        changing -= {n for n, v in variables.items() if is_held(v) or n in origins.sized}
        return Staged(training, dump, pieces, own, contents, changing)

    def digest(self, value: Any) -> str:
        """Of one value, as a save would hold it. One that can't be pickled equals no other."""
        with modules.no_default_device():
            training = TrainingState(
                {},
                self.weights(),
                self._training,
                pieces := Pieces(self.device),
                self.place,
            )
            dump = Dump(self._shared(training), lambda _: True)
            dump.add_all({"": [value]})
            dump.seal(pieces)
            return dump.entries[""].digest() if dump.entries else uuid.uuid4().hex

    def _shared(self, training: TrainingState) -> Shared:
        default, namespace = self._groups.default, self._shell.user_ns
        shared = Shared(
            self.process.home,
            self.device,
            default and default.handle(),
            self._training.ddp.describe,
            training.add_dtensor,
            self.process.secrets(),
        )
        shared.references[id(namespace)] = NAMESPACE
        for name, (module, attribute) in self._origins().imported.items():
            value = namespace.get(name)
            is_the_librarys = getattr(sys.modules.get(module), attribute, self) is value
            if is_the_librarys and module not in self.modules and _has_identity(value):
                shared.references[id(value)] = ("imported", module, attribute)
        return shared


def _has_identity(value: Any) -> bool:
    return not is_a(value, (*_CODE, type(None), int, float, str, bytes))


def _in_order(variables: Mapping[str, Any], in_modules: Mapping[str, Any]) -> dict[str, Any]:
    """What others build on comes first, so that it is in no pickle that may fail for more."""
    kinds = (_CODE, torch.nn.Module, torch.optim.Optimizer, object)
    turn = {n: next(at for at, k in enumerate(kinds) if is_a(v, k)) for n, v in variables.items()}
    return dict(in_modules) | {name: variables[name] for name in sorted(turn, key=turn.__getitem__)}


@contextlib.contextmanager
def _rewound(earlier: Earlier | None) -> Iterator[None]:
    generators = earlier.generators if earlier else []
    now = [(generator, randomness.state_of(generator)) for generator, _ in generators]
    try:
        for generator, state in generators:
            randomness.set_state(generator, state)
        yield
    finally:
        for generator, state in now:
            randomness.set_state(generator, state)
