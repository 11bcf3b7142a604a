"""Sets a parcel's variables on the receiver.

It loads its own models, parameters and optimizers in place, and ties the rest to those. An
optimizer with parameters of its own would train nothing, and say nothing.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from ddpkernel.protocol.copy import Loaded
from ddpkernel.protocol.errors import UsageError
from ddpkernel.rank.compat import models
from ddpkernel.rank.copy import class_equality, in_place, pickling
from ddpkernel.rank.copy.send import Payload, Place, all_identities, parameters_of, shared_refs
from ddpkernel.rank.training.ddp import Replicas, Stamp
from ddpkernel.rank.training.find_objects import (
    attributes,
    everything,
    is_a,
    is_optimizer_or_scheduler,
    is_schedule,
    outermost,
)


class Unpacking:
    """It overwrites only what lies in the copied variables, and nothing if it refuses them."""

    def __init__(
        self, namespace: dict[str, Any], replicas: Replicas, devices: dict[str, str], here: Place
    ) -> None:
        self._namespace, self._replicas, self._devices = namespace, replicas, devices
        self._here = here
        self._holdings: dict[str, dict[str, Any]] = {}
        self._own: dict[int, Any] = {}  # what stands for each copy, by the copy's id
        self._in_place: dict[str, tuple[Any, Any]] = {}  # ours and the copy, by path
        self.models: dict[Any, Stamp] = {}  # DDP's, to be adopted

    def unpack(self, payload: Payload) -> Loaded:
        known = {
            name: self._namespace[name] for name in payload.shared_refs if name in self._namespace
        }
        copies, gradients, findings = pickling.loads(payload.data, self._devices, self._find)
        redefined = tuple(self._match_classes(findings.classes, copies))
        self._match(
            copies, all_identities({n: v for n, v in known.items() if not payload.shared_refs[n]})
        )
        foreign = sorted(set(self._localise(findings.ranked, payload.source)))
        states = {p: vars(copy) for p, (_, copy) in self._in_place.items() if is_schedule(copy)}
        values, states = self._tied_to_our_own((copies, states))
        self.models.update(self._replicas.arrivals())
        _refuse_stand_ins(values)

        unequal = tuple(self._load_in_place(states))
        for kind in findings.classes:
            self._namespace.setdefault(kind.__qualname__, kind)
        self._namespace.update(values)
        parameters = {p: one for p, one in parameters_of(values).items() if p in gradients}
        for path, parameter in parameters.items():
            in_place.set_gradient(parameter, gradients[path])
        kept = shared_refs(
            values, {name: value for name, value in known.items() if payload.shared_refs[name]}
        )
        hooks = {path: models.hook_count(one) for path, one in parameters.items()}
        return Loaded(
            unequal=unequal,
            untied=tuple(name for name in kept if kept[name] < payload.shared_refs[name]),
            unhooked=tuple(path for path in hooks if hooks[path] < payload.hooks[path]),
            foreign=tuple(foreign),
            redefined=redefined,
        )

    def _match_classes(self, classes: list[type], copies: Mapping[str, Any]) -> Iterator[str]:
        """Yields the names of those that are something else here."""
        for kind in classes:
            ours = class_equality.named_like(kind)
            if ours is not None and ours is not kind and kind.__qualname__ not in copies:
                if class_equality.alike(kind, ours):
                    self._own[id(kind)] = ours
                else:
                    yield kind.__qualname__

    def _localise(self, ranked: list[Any], source: Place) -> Iterator[str]:
        """Yields the attributes that still hold the source's rank, and may not be meant to."""
        for item in (item for item in ranked if id(item) not in self._own):
            if is_a(item, DistributedSampler):
                if (item.rank, item.num_replicas) == (source.rank, source.world_size):
                    item.rank = self._here.rank
                else:  # of some other group, in which we don't know our place
                    yield f"{type(item).__name__}.rank"
                continue
            for name in pickling.RANK_NAMES:
                field = "local_rank" if name.startswith("local") else "rank"
                theirs, ours = getattr(source, field), getattr(self._here, field)
                value = attributes(item).get(name)
                if type(value) is int and theirs == value != ours:
                    yield f"{type(item).__name__}.{name}"

    def _match(self, copies: Mapping[str, Any], of_others: set[int]) -> None:
        """`of_others` belong to variables that on the source have nothing to do with these."""
        taken = set(of_others)
        for name, path, copy in sorted(_refillable(copies), key=_outside_in):
            existing = self._held(name).get(path)
            if id(copy) in self._own or id(existing) in taken:
                continue
            if in_place.fits(existing, copy, self._own):
                self._in_place[name + path] = existing, copy
                ours = dict(everything(existing))
                for inner, item in [("", copy)] if is_schedule(copy) else everything(copy):
                    # An optimizer inside it is in no state dict, and has a turn of its own.
                    if inner in ours and not (inner and is_optimizer_or_scheduler(item)):
                        taken.add(id(self._own.setdefault(id(item), ours[inner])))

    def _tied_to_our_own(self, copies: Any) -> Any:
        """Pickling once more is the one way to replace objects wherever they are held."""
        if not self._own:
            return copies
        own = dict(self._own)
        for name in self._holdings:  # those that the copies were tied to on arrival
            own.update({id(item): item for item in self._held(name).values()})
        aliases = {}
        for existing, copy in self._in_place.values():
            for ours, theirs in in_place.tensor_pairs(existing, copy):
                own[id(theirs)], aliases[pickling.memory_of(theirs)] = ours, [id(theirs)]
        data = pickling.dumps(
            copies, {key: [key] for key in own}, pickling.PickleFindings(), aliases
        )
        for model, stamp in self._replicas.arrivals().items():
            if id(model) in own:
                self.models[own[id(model)]] = stamp
        return pickling.loads(data, {}, lambda keys: own[keys[0]])

    def _load_in_place(self, states: Mapping[str, dict[str, Any]]) -> Iterator[str]:
        """Yields what it leaves different."""
        for path, (existing, copy) in self._in_place.items():
            if path in states:
                existing.__dict__ = states[path]
            else:
                in_place.refill(existing, copy)
                yield from (path + step for step in in_place.left_unequal(existing, copy))

    def _held(self, name: str) -> dict[str, Any]:
        if name not in self._holdings:
            self._holdings[name] = dict(everything(self._namespace.get(name)))
        return self._holdings[name]

    def _find(self, places: list[Any]) -> Any:
        for name, path in places:
            if path in self._held(name):
                return self._held(name)[path]
        raise UsageError(
            f"it refers to `{places[0][0]}`, which this rank lacks. Copy the two together."
        )


def _refuse_stand_ins(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if any(is_a(item, in_place.WeightsOnly) for _, item in everything(value)):
            raise UsageError(
                f"`{name}` is a DDP model on a subgroup, so it can only refill one that is "
                "built alike. Make it on all members first."
            )


def _refillable(values: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    for name, value in values.items():
        outer = {path for path, _ in outermost(value)}
        for path, item in everything(value):
            if path in outer or is_optimizer_or_scheduler(item):
                yield name, path, item


def _outside_in(found: tuple[str, str, Any]) -> tuple[int, int, bool]:
    """Modules, parameters, then the rest. So a variable joins the model that it is part of."""
    _, path, item = found
    if is_a(item, torch.nn.Module):
        return 0, -len(list(item.modules())), not path
    return 2 if is_optimizer_or_scheduler(item) else 1, 0, not path
