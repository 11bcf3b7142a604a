"""`%ddp load`: fills the live models and optimizers, and rewinds what else training changes.

Those are the variables that training binds, and the objects that it reads, unless the user has made
these in another way since. So a new learning rate or batch size stays.
"""

import contextlib
import types
from collections.abc import Collection
from typing import Any

import numpy
import torch

from ddpkernel.protocol.errors import SaveError, suggest
from ddpkernel.protocol.saves import Restored
from ddpkernel.rank.compat import ddp
from ddpkernel.rank.saves import rebuilt
from ddpkernel.rank.saves.loading import Load
from ddpkernel.rank.saves.staging import Stager
from ddpkernel.rank.saves.storage import Storage
from ddpkernel.rank.saves.training_state import details_of, gradient_of
from ddpkernel.rank.saves.values import Destination, Lost, Values
from ddpkernel.rank.state import function_locals, live, own_modules, randomness
from ddpkernel.rank.state.find import by_path, holds_training, is_a, is_held, variable_of
from ddpkernel.rank.state.refill import Refill
from ddpkernel.rank.state.shards import named_modules
from ddpkernel.rank.statements.facts import Origins

_FIXED = (type(None), int, float, str, bytes, range, slice, types.ModuleType)
_CODE = (type, types.FunctionType, types.ModuleType)


def _is_filled_in_place(key: str) -> bool:
    return ".param_groups." not in key and not key.startswith((gradient_of(""), "dtensors/"))


def _contains(model: Any, part: Any) -> bool:
    return is_a(model, torch.nn.Module) and any(one is part for one in model.modules())


def _refill_hooks(refill: Refill, model: Any, saved: list[Any]) -> None:
    for ours, theirs in zip(ddp.hook_states(model), saved, strict=False):
        if hasattr(ours, "process_group"):  # PowerSGD's own pickle drops it
            theirs.process_group = ours.process_group
        refill.value(ours, theirs, True)


class Rewind:
    def __init__(
        self, namespace: dict[str, Any], stager: Stager, storage: Storage, load: Load, now: Origins
    ) -> None:
        self._namespace, self._stager, self._load, self._now = namespace, stager, load, now
        self._own, self._then = load.own, Origins(**load.own["origins"])
        self._live = stager.variables()
        self._objects = rebuilt.candidates(self._live)
        self._missing: dict[str, str] = {}
        self._left: list[str] = []
        self._only: Collection[str] = ()
        self._saved: dict[str, Any] = {}
        self._in_modules: dict[str, Any] = {}
        present = stager.gather()
        destination = Destination(
            stager.place,
            stager.device,
            stager.process.home,
            lambda *_: None,
            self._part,
            {key: one for key, one in present.pieces.live_tensors() if _is_filled_in_place(key)},
        )
        self._values = Values(storage, self._own, destination, lambda: load.reader)
        self._same = {
            name
            for name, entry in present.dump.entries.items()
            if name in self._values.entries
            and not entry.has_shards
            and entry.digest() == self._values.entries[name]["digest"]
        }

    def _part(self, path: str, name: str) -> Any:
        if path not in self._objects:
            raise Lost(f"there is no `{path}` to load into")
        return rebuilt.parts(self._objects[path], self._stager.weights())[name]

    def prepare(self, only: Collection[str]) -> None:
        """With `only`, those variables go back whatever has become of them, and no others do."""
        self._only, generators = only, by_path(self._live, randomness.is_generator)
        for name in (name for name in only if name not in self._own["variables"]):
            raise SaveError(f"it has no `{name}`. {suggest(name, self._own['variables'])}".strip())
        objects = self._objects | generators
        named = {id(one) for path, one in objects.items() if variable_of(path) in only}
        is_wanted = (lambda one: id(one) in named) if only else lambda _: True
        self._load.prepare(objects, self._details, self._stager.weights(), is_wanted)
        filled = set(map(id, self._load.filled.values()))
        for name in (
            n for n in only if is_held(self._live.get(n)) and id(self._live[n]) not in filled
        ):
            holders = (
                p for p in self._own["models"] if _contains(objects.get(p), self._live[name])
            )
            holder = next(map(variable_of, holders), None)
            raise SaveError(
                f"`{name}` was saved as a part of `{holder}`, so name that."
                if holder
                else f"`{name}` is not what was saved under that name."
            )
        for name in filter(self._is_rewound, self._own["variables"]):
            for needed in self._values.with_needs(name) & {*self._own["variables"]}:
                try:
                    self._saved[needed] = self._values.get(needed)
                except Lost as error:
                    self._missing.setdefault(name, str(error))
        self._rewound = [name for name in self._saved if self._is_rewound(name)]
        for name in () if only else self._state_of_modules():
            with contextlib.suppress(Lost):
                self._in_modules[name] = self._values.get(name)

    def _state_of_modules(self) -> list[str]:
        """That which differs now, in modules that the user has neither edited nor assigned into."""
        left = {*self._stager.modules.changed(self._load.manifest.contents.modules)}
        left.update(self._own["modules with a place"] * (self._values.source != self._stager.place))
        for name, value in self._live.items():
            is_as_made = self._now.recipes.get(name) == self._then.recipes.get(name)
            if is_a(value, types.ModuleType) and not is_as_made:
                left.add(value.__name__)
        now = self._stager.modules.state().values
        present = (name for name in self._own["in modules"] if name in now)
        differing = (name for name in present if not self._values.with_needs(name) <= self._same)
        return [name for name in differing if own_modules.module_of(name) not in left]

    def _details(self, path: str) -> Any:
        try:
            details = self._values.get(details_of(path))
        except Lost as error:
            self._missing[path] = f"only its tensors could be loaded, as {error}"
            return {}
        for name in self._values.with_needs(details_of(path)) & {*self._own["variables"]}:
            self._saved[name] = self._values.get(name)
        return details

    def _is_result(self, name: str) -> bool:
        return name in self._now.results or name in self._then.results or name.startswith("_kept.")

    def _is_as_made(self, name: str) -> bool:
        is_code = is_a(self._live.get(name), _CODE)
        same = self._now.recipes.get(name) == self._then.recipes.get(name)
        return same or self._is_result(name) or (is_code and not is_a(self._live[name], type))

    def _is_rewound(self, name: str) -> bool:
        if name not in self._values.entries or (
            name.startswith("_kept.") and name not in self._live
        ):
            return False
        value, involved = self._live.get(name), self._values.with_needs(name)
        if self._only:
            return name in self._only and not is_held(value)
        if (is_held(value) and name not in self._own["schedules"]) or involved <= self._same:
            return False
        if self._is_result(name):
            return True
        if name not in self._now.used | self._then.used or is_a(value, _FIXED) or is_held(value):
            return False
        data = (n for n in involved & self._live.keys() if not is_held(self._live[n]))
        if all(self._is_as_made(n) or (n != name and is_a(self._live[n], _CODE)) for n in data):
            return True
        self._left += [name] * (name not in self._left)
        return False

    def commit(self, replayed: bool) -> Restored:
        self._load.commit()
        values = self._values
        refill = Refill(values.original_ids, values.destination.class_attributes)
        for path, saved in by_path(
            self._saved, lambda v: is_held(v) or randomness.is_generator(v)
        ).items():
            if path in self._load.filled or (
                path in self._objects and type(self._objects[path]).__name__ == type(saved).__name__
            ):
                refill.tie(self._load.filled.get(path, self._objects.get(path)), saved)
        for name in self._rewound:
            try:
                # What training binds is bound again, since the last one may be kept elsewhere.
                present = self._live.get(name)
                is_filled = not self._is_result(name) or holds_training(present)
                value = refill.value(present if is_filled else None, self._saved[name], True)
                function_locals.assign(self._namespace, name, value)
            except Exception as error:  # filling runs the objects' own code
                self._missing[name] = f"{type(error).__name__}: {error}"
        for name, saved in self._in_modules.items():
            with contextlib.suppress(LookupError):  # it holds a model that is no longer there
                is_filled = not is_a(saved, torch.Tensor | numpy.ndarray)  # which may be a view
                own_modules.assign(name, refill.value(own_modules.current(name), saved, is_filled))
        for path, details in self._load.details.items():
            if self._is_as_made(variable_of(path)) and "attributes" in details:
                self._refill_attributes(refill, self._objects[path], details["attributes"])
            if details.get("hook states") and self._values.source == self._stager.place:
                _refill_hooks(refill, self._objects[path], details["hook states"])
        self._now.results |= self._then.results
        self._now.used |= self._then.used
        unfilled = [path for path in self._load.missing if variable_of(path) not in self._rewound]
        unfilled = [path for path in unfilled if variable_of(path) in self._only or not self._only]
        missing = dict.fromkeys(unfilled, "there is none to load it into") | self._missing
        filled = (
            variable_of(path) if self._is_all_back(variable_of(path), one) else path
            for path, one in self._load.filled.items()
        )
        loaded = dict.fromkeys((*filled, *self._rewound, *map(own_modules.shown, self._in_modules)))
        return Restored(
            missing, left=tuple(self._left), loaded=tuple(n for n in loaded if n not in missing)
        )

    def _is_all_back(self, name: str, filled: Any) -> bool:
        return name in self._rewound or (is_held(filled) and name not in self._left)

    def _refill_attributes(self, refill: Refill, owner: Any, attributes: Any) -> None:
        if is_a(owner, torch.optim.Optimizer):
            refill.attributes(live.local_optimizer(owner), attributes)
        elif self._values.source == self._stager.place:  # they may be made for one rank
            for prefix, module in named_modules(owner):
                if not live.is_wrapper(module):
                    refill.attributes(module, attributes.get(prefix, {}))
