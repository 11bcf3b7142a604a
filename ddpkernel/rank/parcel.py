"""Variables packed for another rank. They go in one pickle, which keeps the ties between them.

The receiver loads its own models, parameters and optimizers in place, and then ties the rest to
those. An optimizer with parameters of its own would train nothing, and say nothing.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ddpkernel.model.errors import UsageError
from ddpkernel.model.requests import Loaded
from ddpkernel.rank import pickling
from ddpkernel.rank.holdings import everything, identities, is_a, outermost, variables
from ddpkernel.rank.refilling import WeightsOnly, left_unequal, refill
from ddpkernel.rank.replicas import Replicas, Stamp


class Parcel(NamedTuple):
    data: bytes
    ties: dict[str, int]  # how much each other variable shares with these


def pack(namespace: dict[str, Any], names: Sequence[str], replicas: set[str]) -> Parcel:
    """Adds the keys of the DDP models that it meets to `replicas`."""
    values = {name: namespace[name] for name in names}
    held = {id(item) for value in values.values() for _, item in everything(value)}
    others = {n: v for n, v in variables(namespace).items() if n not in values} if held else {}
    # What an optimizer trains is not copied with it, if some other variable has it.
    trained = _identities(values) - held
    anchors: dict[int, list[Any]] = {}
    for name, value in others.items() if trained else ():
        for path, item in everything(value):
            if id(item) in trained:
                anchors.setdefault(id(item), []).append((name, path))
    try:
        return Parcel(pickling.dumps(values, anchors, replicas), _ties(values, others))
    except Exception as error:
        culprit = next((name for name in names if _fails(values[name], anchors)), names[0])
        raise UsageError(f"`{culprit}` can't be copied: {error}") from None


def _fails(value: Any, anchors: pickling.Anchors) -> bool:
    try:
        pickling.dumps(value, anchors, set())
    except Exception:
        return True
    return False


def _identities(values: Mapping[str, Any]) -> set[int]:
    return {identity for value in values.values() for identity in identities(value)}


def _ties(values: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, int]:
    copied = _identities(values)
    return {name: len(copied & identities(value)) for name, value in others.items()}


class Unpacking:
    """It overwrites only what lies in the copied variables."""

    def __init__(
        self, namespace: dict[str, Any], replicas: Replicas, devices: dict[str, str]
    ) -> None:
        self._namespace, self._replicas, self._devices = namespace, replicas, devices
        self._holdings: dict[str, dict[str, Any]] = {}
        self._own: dict[int, Any] = {}  # what was loaded in place, by the id of its copy
        self._unequal: list[str] = []
        self.models: dict[Any, Stamp] = {}  # DDP's, to be adopted

    def unpack(self, parcel: Parcel) -> Loaded:
        known = {name: self._namespace[name] for name in parcel.ties if name in self._namespace}
        copies = pickling.loads(parcel.data, self._devices, self._find)
        self._refill(copies, _identities({n: v for n, v in known.items() if not parcel.ties[n]}))
        values = self._tied_to_our_own(copies) if self._own else copies
        self.models.update(self._replicas.arrivals())
        for name, value in values.items():
            if any(is_a(item, WeightsOnly) for _, item in everything(value)):
                raise UsageError(
                    f"`{name}` is a DDP model on a subgroup, so it can only refill one that is "
                    "built alike. Make it on all members first."
                )
        self._namespace.update(values)
        ties = _ties(values, {name: value for name, value in known.items() if parcel.ties[name]})
        return Loaded(tuple(self._unequal), tuple(n for n in ties if ties[n] < parcel.ties[n]))

    def _refill(self, copies: Mapping[str, Any], of_others: set[int]) -> None:
        """`of_others` belong to variables that on the source have nothing to do with these."""
        taken = set(of_others)
        for name, path, copy in sorted(_refillable(copies), key=_outside_in):
            existing = self._held(name).get(path)
            if id(copy) in self._own or id(existing) in taken:
                continue
            if refill(existing, copy, self._own):
                self._unequal += (name + path + step for step in left_unequal(existing, copy))
                ours = dict(everything(existing))
                for inner, item in everything(copy):
                    # An optimizer inside it is in no state dict, and has a turn of its own.
                    if inner in ours and not (inner and is_a(item, torch.optim.Optimizer)):
                        taken.add(id(self._own.setdefault(id(item), ours[inner])))

    def _tied_to_our_own(self, copies: Mapping[str, Any]) -> Any:
        """Pickling once more is the one way to replace objects wherever they are held."""
        own = dict(self._own)
        for name in self._holdings:  # those that the copies were tied to on arrival
            own.update({id(item): item for item in self._held(name).values()})
        data = pickling.dumps(copies, {key: [key] for key in own}, set())
        for model, stamp in self._replicas.arrivals().items():
            if id(model) in own:
                self.models[own[id(model)]] = stamp
        return pickling.loads(data, {}, lambda keys: own[keys[0]])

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


def _refillable(values: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    for name, value in values.items():
        outer = {path for path, _ in outermost(value)}
        for path, item in everything(value):
            if path in outer or is_a(item, torch.optim.Optimizer):
                yield name, path, item


def _outside_in(found: tuple[str, str, Any]) -> tuple[int, int, bool]:
    """Modules, parameters, then optimizers. So a variable joins the model that it is part of."""
    _, path, item = found
    if is_a(item, torch.nn.Module):
        return 0, -len(list(item.modules())), not path
    return 2 if is_a(item, torch.optim.Optimizer) else 1, 0, not path
