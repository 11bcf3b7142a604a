"""Variables packed for another rank, with the ties between them.

Modules, parameters and optimizers go first, each on its own, so that the receiver can load them in
place. Everything after one refers to it. A copy that made its own would train nothing, in silence.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ddpkernel.model.errors import UsageError
from ddpkernel.model.requests import Loaded
from ddpkernel.rank import pickling
from ddpkernel.rank.holdings import everything, identities, is_a, outermost, variables
from ddpkernel.rank.pickling import Place
from ddpkernel.rank.refilling import WeightsOnly, left_unequal, refill
from ddpkernel.rank.replicas import Replicas, Stamp

_Home = tuple[str, str]  # one of the copied variables, and a path within it


class _Part(NamedTuple):
    data: bytes
    homes: list[_Home]


class Parcel(NamedTuple):
    parts: list[_Part]
    values: dict[str, bytes]
    ties: dict[str, int]  # how much each other variable shares with these


def pack(namespace: dict[str, Any], names: Sequence[str], replicas: set[str]) -> Parcel:
    def dumps(name: str, value: Any, anchors: pickling.Anchors) -> bytes:
        try:
            return pickling.dumps(value, anchors, replicas)
        except Exception as error:
            raise UsageError(f"`{name}` can't be copied: {error}") from None

    homes = _places({name: namespace[name] for name in names})
    items = {id(item): item for name in names for _, item in outermost(namespace[name])}
    others = {name: value for name, value in variables(namespace).items() if name not in names}
    elsewhere = _places(others) if items else {}
    anchors: dict[int, list[Any]] = {}
    parts: list[_Part] = []
    for item in sorted(items.values(), key=_order):
        trained = identities(item) - {id(item)} if is_a(item, torch.optim.Optimizer) else set()
        known = {**{key: elsewhere[key] for key in trained & elsewhere.keys()}, **anchors}
        # Its place inside another value comes first, so that copying the two ties them.
        its_homes = sorted(homes[id(item)], key=lambda home: not home[1])
        parts.append(_Part(dumps(its_homes[0][0], item, known), its_homes))
        for path, held in everything(item):
            anchors.setdefault(id(held), [(len(parts) - 1, path)])
    values = {name: dumps(name, namespace[name], anchors) for name in names}
    return Parcel(parts, values, _ties(namespace, names, list(others)) if items else {})


def _places(values: dict[str, Any]) -> dict[int, list[_Home]]:
    places: dict[int, list[_Home]] = {}
    for name, value in values.items():
        for path, item in everything(value):
            places.setdefault(id(item), []).append((name, path))
    return places


def _order(item: Any) -> tuple[int, int]:
    """Parameters, modules from the inside out, and then optimizers."""
    if is_a(item, torch.nn.Module):
        return 1, len(list(item.modules()))
    return 2 if is_a(item, torch.optim.Optimizer) else 0, 0


def _ties(namespace: dict[str, Any], names: Sequence[str], others: Sequence[str]) -> dict[str, int]:
    copied = {identity for name in names for identity in identities(namespace[name])}
    return {other: len(copied & identities(namespace[other])) for other in others}


class Unpacking:
    """It overwrites only what lies in the copied variables."""

    def __init__(
        self, namespace: dict[str, Any], replicas: Replicas, devices: dict[str, str]
    ) -> None:
        self._namespace, self._replicas, self._devices = namespace, replicas, devices
        self._items: list[Any] = []
        self._unequal: list[str] = []
        self.models: dict[Any, Stamp] = {}  # DDP's, to be adopted
        self._held = functools.cache(self._holdings_of)

    def unpack(self, parcel: Parcel) -> Loaded:
        with pickling.finding(self._find):
            for part in parcel.parts:
                self._items.append(self._settle(part))
            values = {n: pickling.loads(data, self._devices) for n, data in parcel.values.items()}
        self.models.update(self._replicas.arrivals())
        self._namespace.update(values)
        tied = [name for name, count in parcel.ties.items() if count and name in self._namespace]
        ties = _ties(self._namespace, list(values), tied)
        return Loaded(tuple(self._unequal), tuple(n for n in tied if ties[n] < parcel.ties[n]))

    def _settle(self, part: _Part) -> Any:
        copy = pickling.loads(part.data, self._devices)
        models = self._replicas.arrivals()
        for (name, path), existing in self._at(part.homes):
            if not any(existing is item for item in self._items) and refill(existing, copy):
                ours = dict(everything(existing))
                pairs = ((ours.get(path), models.get(held)) for path, held in everything(copy))
                self.models.update({model: stamp for model, stamp in pairs if stamp})
                self._unequal += (name + path + step for step in left_unequal(existing, copy))
                return existing
        if any(is_a(held, WeightsOnly) for _, held in everything(copy)):
            raise UsageError(
                f"`{part.homes[0][0]}` is a DDP model on a subgroup, so it can only refill one "
                "that is built alike. Make it on all members first."
            )
        self.models.update(models)
        return copy

    def _holdings_of(self, owner: int | str) -> dict[str, Any]:
        is_part = isinstance(owner, int)
        return dict(
            everything(self._items[int(owner)] if is_part else self._namespace.get(str(owner)))
        )

    def _at(self, places: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        for owner, path in places:
            if path in self._held(owner):
                yield (owner, path), self._held(owner)[path]

    def _find(self, places: list[Place]) -> Any:
        for _, item in self._at(places):
            return item
        raise UsageError(
            f"it refers to `{places[0][0]}`, which this rank lacks. Copy the two together."
        )
