"""`%ddp resume` on a new rank: unpickles the variables, and fills those that were rebuilt.

The front runs the statements that are needed in between (front/magics/resume/replay.py).
"""

import contextlib
import io
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from ddpkernel.protocol.journal import Replay, Target
from ddpkernel.protocol.saves import Restored
from ddpkernel.rank.saves import rebuilt
from ddpkernel.rank.saves.process import environment_name
from ddpkernel.rank.saves.staging import LOGGING, Stager
from ddpkernel.rank.saves.storage import Storage
from ddpkernel.rank.saves.training_state import details_of
from ddpkernel.rank.saves.values import Destination, Lost, Values
from ddpkernel.rank.state import function_locals, live, own_modules, randomness
from ddpkernel.rank.state.constructors import NotSaved
from ddpkernel.rank.state.dump import DICTIONARIES
from ddpkernel.rank.state.find import (
    KEPT,
    by_path,
    field_of,
    is_a,
    is_held,
    outermost,
    parameter_groups,
    set_field,
    variable_of,
)
from ddpkernel.rank.state.position import POSITION
from ddpkernel.rank.state.shards import named_modules
from ddpkernel.rank.statements.facts import Origins
from ddpkernel.rank.training.state import Training

if TYPE_CHECKING:
    from ddpkernel.rank.saves.loading import Load


class Restore:
    def __init__(
        self,
        namespace: dict[str, Any],
        stager: Stager,
        storage: Storage,
        training: Training,
        load: Callable[[dict[str, Any]], "Load"],
    ) -> None:
        self._namespace, self._stager, self._storage = namespace, stager, storage
        self._training, self._own = training, storage.own(stager.place.rank)
        self._make_load, self._made_load = load, list["Load"]()
        layouts = storage.manifest.contents.layouts
        destination = Destination(
            stager.place,
            stager.device,
            stager.process.home,
            lambda model, about: training.ddp.restore(model, about, layouts.get(about[0])),
            self._part,
        )
        self._values = Values(storage, self._own, destination, lambda: self._load.reader)
        self._names = [name for name in self._own["variables"] if name in self._values.entries]
        self._parts: dict[str, dict[str, Any]] = {}  # of what has been rebuilt, by its path
        self._unfit: dict[str, str] = {}
        self._imported_again: dict[str, None] = {}
        self._lent: dict[str, str] = {}  # to statements, with their digests before that
        self._computed: dict[Target, Any] = {}
        self.origins = Origins(**self._own["origins"])
        stager.process.restore(self._own["process"])

    @property
    def _load(self) -> "Load":
        self._made_load += [] if self._made_load else [self._make_load(self._own)]
        return self._made_load[0]

    def load_early_values(self, withheld: tuple[str, ...]) -> None:
        self._names = [name for name in self._names if name not in withheld]
        self._changed = self._stager.modules.changed(self._storage.manifest.contents.modules)
        self._set_modules_state()
        for name in (name for name in self._names if not self._values.entries[name]["late"]):
            with contextlib.suppress(Lost):  # it is named at the end
                function_locals.assign(self._namespace, name, self._values.get(name))

    def _set_modules_state(self) -> None:
        """Not where that could undo an edit, or give this rank another's number."""
        elsewhere = self._values.source != self._stager.place
        for name in self._own["in modules"]:
            module, is_early = own_modules.module_of(name), not self._values.entries[name]["late"]
            if module in self._changed or not (is_early or self._parts):
                continue
            with contextlib.suppress(Lost, ImportError, AttributeError):
                value = self._values.get(name)
                if not (elsewhere and module in self._own["modules with a place"]):
                    own_modules.assign(name, value)
                elif self._differ(own_modules.current(name), value):
                    self._imported_again[own_modules.shown(name)] = None

    def before_statement(self, replay: Replay) -> None:
        for name in (name for name in replay.saved if name in self._names):
            with contextlib.suppress(Lost):
                value = self._namespace[name] = self._values.get(name)
                if name not in self._lent and not is_a(value, io.IOBase):
                    self._lent[name] = self._stager.digest(value)

    def after_statement(self, replay: Replay) -> None:
        for name, field in replay.sized:
            self._computed[name, field] = field_of(self._namespace.get(name), field)

    def keep_locals(self, found: Mapping[str, Any]) -> None:
        """Of a function that was cut short at its first step, and may have built the model."""
        for name, value in found.items():
            function_locals.assign(self._namespace, name, value)

    def finish(self, remade: tuple[str, ...]) -> Restored:
        values, namespace = self._values, self._namespace
        made = self._stager.variables()
        self._find_rebuilt(made)
        values.forget(
            {n for n, was in self._lent.items() if self._stager.digest(values.get(n)) != was}
        )
        found, missing = {name: made[name] for name in remade if name in made}, {}
        for name in self._names:
            try:
                found[name] = values.get(name)
            except Lost as error:
                missing[name] = str(error)
        if values.source != self._stager.place:  # it may be in other groups than its donor was
            listed = self._storage.manifest.contents.rebuilt
            found |= {n: made[n] for n in listed if n in made and rebuilt.is_only_groups(made[n])}
            missing = {name: why for name, why in missing.items() if name not in found}
        computed = self._take_computed(found)
        for name in [*map(variable_of, self._stager.variables()), KEPT]:
            namespace.pop(name, None)
        for name, value in found.items():
            function_locals.assign(namespace, name, value)
        self._set_modules_state()
        self._tie_up()
        self._fill_rebuilt(found)
        self._drop_a_cut_step(found)
        self._stager.process.restore(self._own["process"])
        place = self._stager.place
        if not self._storage.restore_random_states(place.rank, self._own, self._stager.device):
            missing["its random states"] = "they were lost with it"
        self._note_step(found)
        self._take_position()
        return Restored(
            missing | {name: "its statement failed" for name in remade if name not in made},
            {name: text for name, text in values.remarks.items() if name[:1] != "<"},
            remade=tuple(name for name in remade if name in made),
            present=tuple(environment_name(n) for n in self._own["secret"] if n in os.environ),
            computed=(*computed, *self._imported_again),
            changed_modules=tuple(self._changed),
            kept=_kept_training(found),
        )

    def _find_rebuilt(self, made: Mapping[str, Any]) -> None:
        candidates, weights = rebuilt.candidates(made), self._stager.weights()
        for path, (outline, hooks) in self._own["rebuilt"].items():
            root = candidates.get(path)
            if root is None:  # a function made it, and was cut short before it could return it
                alike = {
                    id(o): o for o in candidates.values() if rebuilt.outline(o, weights) == outline
                }
                root = (
                    next(iter(alike.values()))
                    if len(alike) == 1 and is_held(*alike.values())
                    else None
                )
            now = rebuilt.outline(root, weights)
            if root is None:
                self._unfit[path] = f"no statement could make `{path}` again"
            elif differing := [
                part for part in outline | now if now.get(part) != outline.get(part)
            ]:
                part = differing[0]
                self._unfit[path] = (
                    f"its statements now make another `{path}`, whose {part} is "
                    f"{now.get(part, 'missing')} and was {outline.get(part, 'missing')}"
                )
            else:
                self._parts[path] = rebuilt.parts(root, weights)
                if rebuilt.hook_count(root) != hooks:
                    self._values.remarks[path] = "its hooks are not those that it had"

    def _part(self, path: str, name: str) -> Any:
        if path not in self._parts:
            raise Lost(self._unfit.get(path, f"`{path}` is not back"))
        return self._parts[path][name]

    def _take_computed(self, found: dict[str, Any]) -> tuple[str, ...]:
        names, is_own = [], self._values.source.rank == self._stager.place.rank
        for (name, field), value in self._computed.items():
            if name in found and is_own:
                _carry_random_states(field_of(found[name], field), value)
            if name in found and not field:
                if hasattr(value, "set_epoch") and hasattr(found[name], "epoch"):
                    value.set_epoch(found[name].epoch)
                found[name] = value
            elif name in found:
                set_field(found[name], field, value)
            part = f"[{field!r}]" if is_a(found.get(name), dict) else f".{field}"
            has_carried = is_own and randomness.is_generator(value)
            names += [name + part * bool(field)] * (name in found and not has_carried)
        return tuple(names)

    def _tie_up(self) -> None:
        with contextlib.suppress(Lost):
            for instance, dictionary in self._values.get(DICTIONARIES):
                instance.__dict__ = dictionary
        with contextlib.suppress(Lost):
            self._values.get(LOGGING)  # which sets it up

    def _fill_rebuilt(self, found: Mapping[str, Any]) -> None:
        roots = {path: parts[""] for path, parts in self._parts.items() if is_held(parts[""])}
        if not roots:
            return
        whole = {*self._own["schedules"], *self._own["optimizers"]} - {*self._own["filled later"]}
        objects = {path: one for path, one in by_path(found).items() if path not in whole}
        self._training.before_load(untrained=not self._storage.manifest.step)
        self._load.prepare(objects | roots, self._details, self._stager.weights())
        self._load.commit()
        for path, model in roots.items():
            if is_a(model, torch.nn.Module):
                self._set_attributes(path, model, self._details(path).get("attributes", {}))

    def _details(self, path: str) -> Any:
        try:
            return self._values.get(details_of(path))
        except Lost as error:
            self._values.remarks[path] = f"its statement has set its attributes, as {error}"
            return {}

    def _set_attributes(self, path: str, model: Any, saved: Mapping[str, Any]) -> None:
        """At another size they stay as they were made, since they may be made for the size."""
        is_own = self._values.source == self._stager.place
        for prefix, module in named_modules(model):
            for name, value in () if live.is_wrapper(module) else saved.get(prefix, {}).items():
                lacks = any(outermost(value, lambda part: is_a(part, NotSaved)))
                if is_own and not lacks:
                    setattr(module, name, value)
                elif lacks or self._differ(getattr(module, name, None), value):
                    self._values.remarks[path] = f"its `{prefix}{name}` is as its statement made it"

    def _differ(self, one: Any, other: Any) -> bool:
        is_number = type(one) in (int, float, bool, str, type(None))
        return (
            bool(one != other)
            if is_number and type(other) is type(one)
            else self._stager.digest(one) != self._stager.digest(other)
        )

    def _drop_a_cut_step(self, found: Mapping[str, Any]) -> None:
        """Its gradients lack the dead rank's part, and a loop may add the next ones to them."""
        manifest, objects = self._storage.manifest, by_path(found)
        for path in self._own["mid step"] if len(manifest.ranks) < manifest.world_size else ():
            for parameter in (p for g in parameter_groups(objects.get(path)) for p in g["params"]):
                parameter.grad = None
            self._values.remarks[path] = "the gradients of the step that was cut short are dropped"

    def _take_position(self) -> None:
        values, place = self._values, self._stager.place
        if POSITION in values.entries:
            try:
                [position] = values.get(POSITION)
            except Lost as error:
                self._stager.loops.release(f"its place in the loop is not back, as {error}")
                return
            own = self._storage.for_this_rank(place.rank, self._own, "random")
            self._stager.loops.adopt(position, values.source, place, own)

    def _note_step(self, found: Mapping[str, Any]) -> None:
        last = by_path(found).get(self._own["last optimizer"])
        self._training.optimizers.adopt(last, self._storage.manifest.step)


def _carry_random_states(saved: Any, computed: Any) -> None:
    """A generator that is seeded again would repeat what this rank has drawn."""
    before, after = (by_path({"": one}, randomness.is_generator) for one in (saved, computed))
    for path in before.keys() & after.keys():
        if type(before[path]) is type(after[path]):
            randomness.set_state(after[path], randomness.state_of(before[path]))


def _kept_training(found: Mapping[str, Any]) -> tuple[str, ...]:
    """The locals that hold a model or an optimizer which no variable does."""
    named = {name: value for name, value in found.items() if not name.startswith(f"{KEPT}.")}
    known = set(map(id, by_path(named).values()))
    local = {n: by_path({n: v}).values() for n, v in found.items() if n not in named}
    return tuple(
        name.partition(".")[2]
        for name, held in local.items()
        if any(id(one) not in known and _is_model_or_optimizer(one) for one in held)
    )


def _is_model_or_optimizer(value: Any) -> bool:
    is_model = is_a(value, torch.nn.Module) and next(value.parameters(), None) is not None
    return is_model or is_a(value, torch.optim.Optimizer)
