"""Sets copied variables on the receiver.

A model, parameter, optimizer, scheduler or scaler is either loaded in place or replaced, and all
else is replaced. What is replaced gets tied to what was loaded: an optimizer with parameters of
its own would train nothing, and say nothing.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from ddpkernel.protocol.copy import Loaded, Mode
from ddpkernel.protocol.errors import UsageError
from ddpkernel.rank.compat import modules
from ddpkernel.rank.copy import in_place, pickling
from ddpkernel.rank.copy.differences import Differences
from ddpkernel.rank.copy.send import Payload, all_identities, parameters_of, shared_refs
from ddpkernel.rank.state import definitions
from ddpkernel.rank.state.constructors import Membership
from ddpkernel.rank.state.find import (
    attributes,
    everything,
    is_a,
    is_optimizer_or_scheduler,
    is_schedule,
    outermost,
)
from ddpkernel.rank.training.ddp import DdpHandler, Stamp

_MISSING = object()


class Unpacking:
    """One copy. It sets the variables and the code that they use, or refuses and sets nothing."""

    def __init__(
        self, namespace: dict[str, Any], replicas: DdpHandler, here: Membership, mode: Mode
    ) -> None:
        self._namespace, self._replicas, self._here, self._mode = namespace, replicas, here, mode
        self._holdings: dict[str, dict[str, Any]] = {}
        self._own: dict[int, Any] = {}  # what stands for each copy, by the copy's id
        self._in_place: dict[str, tuple[Any, Any]] = {}  # ours and the copy, by path
        self.models: dict[Any, Stamp] = {}  # DDP's, to be adopted

    def unpack(self, payload: Payload, pickled: pickling.Pickled) -> Loaded:
        namespace, shared = self._namespace, payload.shared_refs
        known = {name: namespace[name] for name in shared if name in namespace}
        copies, gradients, findings = pickling.loads(pickled, self._find)
        helpers, updated, differing = self._match_helpers(findings.helpers, copies)
        if self._mode != "replace":
            self._match(copies, all_identities({n: v for n, v in known.items() if not shared[n]}))
        foreign = sorted(set(self._localise(findings.ranked, payload.source)))
        in_place_copies = ((path, copy) for path, (_, copy) in self._in_place.items())
        states = {p: vars(copy) for p, copy in in_place_copies if is_optimizer_or_scheduler(copy)}
        values, states, helpers = self._tied_to_our_own((copies, states, helpers))
        self.models.update(self._replicas.arrivals())
        _refuse_stand_ins(values)

        unequal = self._load_in_place(states)
        namespace.update({**helpers, **values})
        parameters = {p: one for p, one in parameters_of(values).items() if p in gradients}
        for path, parameter in parameters.items():
            in_place.set_gradient(parameter, gradients[path])
        kept = shared_refs(
            values, {name: value for name, value in known.items() if payload.shared_refs[name]}
        )
        hooks = {path: modules.hook_count(one) for path, one in parameters.items()}
        return Loaded(
            unequal=unequal,
            untied=tuple(name for name in kept if kept[name] < payload.shared_refs[name]),
            unhooked=tuple(path for path in hooks if hooks[path] < payload.hooks[path]),
            foreign=tuple(foreign),
            updated=tuple(updated),
            kept=tuple(differing),
        )

    def _match_helpers(
        self, helpers: Mapping[str, Any], copies: Mapping[str, Any]
    ) -> tuple[dict[str, Any], list[str], list[str]]:
        """Those to set here, the names among them that had a value, and others that differ."""
        wanted, updated, differing = {}, [], []
        for name, theirs in sorted(helpers.items()):
            if name in copies:
                continue
            ours = self._namespace.get(name, _MISSING)
            from_cells = definitions.is_from_a_cell(ours) and definitions.is_from_a_cell(theirs)
            if ours is _MISSING:
                wanted[name] = theirs
            elif definitions.alike(ours, theirs):
                self._own.update({id(theirs): ours} if from_cells else {})
            elif from_cells and not definitions.from_the_same_cells(ours, theirs):
                wanted[name] = theirs
                updated.append(name)
            else:
                differing.append(name)
        return wanted, updated, differing

    def _localise(self, ranked: list[Any], source: Membership) -> Iterator[str]:
        """Yields the attributes that still hold the source's rank, and may not be meant to."""
        arriving = (i for i in ranked if id(i) not in self._own or is_optimizer_or_scheduler(i))
        for item in arriving:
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
            if id(copy) in self._own:
                continue
            insists = self._mode == "in-place"
            fits = id(existing) not in taken and in_place.fits(existing, copy, self._own)
            if insists and not fits:
                raise UsageError(
                    f"`{name}{path}` can't be loaded in place: this rank has none that is built "
                    "alike. Leave out --in-place to replace it."
                )
            if fits and (insists or in_place.same_classes(existing, copy)):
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
        pickled = pickling.dumps(
            copies, {key: [key] for key in own}, pickling.PickleFindings(), aliases
        )
        for model, stamp in self._replicas.arrivals().items():
            if id(model) in own:
                self.models[own[id(model)]] = stamp
        return pickling.loads(pickled, lambda keys: own[keys[0]])

    def _load_in_place(self, states: Mapping[str, dict[str, Any]]) -> tuple[str, ...]:
        """Returns what it leaves different."""
        for path, (existing, copy) in self._in_place.items():
            if path in states:
                in_place.take_attributes(existing, states[path])
            else:
                in_place.load_tensors(existing, copy)
        differences = Differences(self._own)
        pairs = self._in_place.items()
        return tuple(one for path, pair in pairs for one in differences.left_in(*pair, path))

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
