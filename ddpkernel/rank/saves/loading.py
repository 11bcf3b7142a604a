"""Fills models, optimizers and the like from a checkpoint. All is read before any is changed."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ddpkernel.protocol.errors import SaveError
from ddpkernel.protocol.hosts import RankSpec
from ddpkernel.protocol.saves import TENSORS
from ddpkernel.rank.compat import modules
from ddpkernel.rank.saves.checkpoint import Reader
from ddpkernel.rank.saves.storage import Storage
from ddpkernel.rank.saves.training_state import gradient_of
from ddpkernel.rank.state import live, randomness
from ddpkernel.rank.state.find import is_a, is_schedule, once_each, plainness
from ddpkernel.rank.state.shards import Pieces, Shard, Weights, named_modules
from ddpkernel.rank.training import optimizers
from ddpkernel.rank.training.ddp import DdpHandler


class Load:
    def __init__(
        self, spec: RankSpec, storage: Storage, own: dict[str, Any], replicas: DdpHandler
    ) -> None:
        self._spec, self._storage, self._replicas = spec, storage, replicas
        self.manifest, self.own, self._device = storage.manifest, own, torch.device(spec.device)
        self.reader = Reader(storage.directory / TENSORS)
        self._assignments: list[Callable[[], object]] = []
        self.filled: live.Objects = {}
        self.details: dict[str, Any] = {}  # of those: see training_state.details_of
        self.missing: list[str] = []

    def prepare(
        self,
        objects: live.Objects,
        details: Callable[[str], Any],
        weights: Weights,
        is_wanted: Callable[[Any], bool] = lambda _: True,
    ) -> None:
        own, self._objects = self.own, objects
        models = self._found(own["models"], lambda one: is_a(one, torch.nn.Module))
        found = self._found(own["optimizers"], lambda one: is_a(one, torch.optim.Optimizer))
        if (own["models"] or own["optimizers"]) and not (models or found):
            names = ", ".join(f"`{name}`" for name in self.missing)
            raise SaveError(f"there is nothing to load {names} into. `%ddp resume` builds it all.")
        loose = self._found(own["loose"], lambda one: is_a(one, torch.Tensor))
        same_class = (
            p for p, kind in own["schedules"].items() if kind in ("", type(objects.get(p)).__name__)
        )
        schedules = self._found(same_class, is_schedule)
        self.missing += [
            path for path in own["schedules"] if path not in {*schedules, *self.missing}
        ]
        tensors = live.Tensors(weights, models, loose)  # all of them name an optimizer's parameters
        others = tuple(f"{path}." for path, one in (models | loose).items() if not is_wanted(one))
        models, found, schedules, self.filled, self._objects = (
            {path: one for path, one in some.items() if is_wanted(one)}
            for some in (models, found, schedules, self.filled, objects)
        )
        self.details = {path: details(path) for path in (*models, *found, *schedules)}
        for path, model in models.items():
            self._prepare_model(path, model, tensors.by_model[path])
        for path, optimizer in found.items():
            self._prepare_optimizer(path, optimizer, tensors.trained_by(path, optimizer), weights)
        shards = {
            key: one for key, one in tensors.shards.items() if not f"{key}.".startswith(others)
        }
        for key, shard in shards.items():
            self._later(self._filler(key, shard), shard.tensor)
            if shard.parameter is not None:
                self._later(setattr, shard.parameter, "grad", None)
                self._later(optimizers.mend, shard.parameter)
        for key, shard in shards.items():
            self._prepare_gradient(key, shard)
            if key in loose and shard.parameter is not None:
                self._later(shard.parameter.requires_grad_, key not in own["frozen"])
        for path, schedule in schedules.items():
            self._later(_load_schedule, schedule, self.details[path])
        self._prepare_generators()

    def commit(self) -> None:
        with torch.no_grad():
            while self._assignments:
                self._assignments.pop(0)()

    def _later(self, function: Callable[..., object], *args: Any) -> None:
        self._assignments.append(functools.partial(function, *args))

    def _found(self, wanted: Iterable[str], fits: Callable[[Any], bool]) -> live.Objects:
        objects = {path: self._objects.get(path) for path in wanted}
        # Two that were saved apart may be one object by now, which can't take both.
        kept = once_each(
            {p: objects[p] for p in sorted(objects, key=plainness) if fits(objects[p])}
        )
        found = {path: one for path, one in objects.items() if path in kept}
        self.missing += [path for path in objects if path not in found]
        self.filled |= found
        return found

    def _filler(self, key: str, shard: Shard) -> Callable[[Any], None]:
        """Reads the shard. The result copies that into a tensor that lies as the shard's does."""
        stored = self.manifest.stored_key(key, self._spec.rank)
        if (saved := self.reader.entries.get(stored)) is None:
            raise SaveError(f"the save has no `{key}`.")
        if saved.shape != shard.shape:
            raise SaveError(
                f"`{key}` is {list(shard.shape)}, and the save's is {list(saved.shape)}."
            )
        read = self.reader.tensors(stored, [(at, view.shape) for at, view in shard.pieces])
        return lambda tensor: _fill(shard.split(tensor), read)

    def _prepare_gradient(self, key: str, shard: Shard) -> None:
        is_spread = len(shard.owners) != 1 and gradient_of(key) in self.reader.entries
        has_one = key in self.own["gradients"] or is_spread
        if has_one and shard.parameter is not None and shard.tensor.numel():
            self._later(_set_gradient, shard, self._filler(gradient_of(key), shard))

    def _prepare_model(self, name: str, model: Any, shards: Mapping[str, Shard]) -> None:
        saved, extra = self.own["models"][name], self.details[name].get("extra", {})
        for weight in set(saved["names"]).symmetric_difference(shards):
            lacks = "the save" if weight in shards else f"`{name}`"
            raise SaveError(
                f"`{name}` is not built as the saved one was: {lacks} has no `{weight}`."
            )
        for prefix, module in named_modules(model):
            self._later(setattr, module, "training", saved["training"].get(prefix, module.training))
            if prefix in extra and modules.has_extra_state(module):
                self._later(module.set_extra_state, extra[prefix])
            if module in self._replicas.models():
                layout = self.manifest.contents.layouts.get(saved.get("replicas", {}).get(prefix))
                self._later(
                    self._replicas.reduce_as, module, saved.get("reduced", {}).get(prefix, {})
                )
                self._later(self._replicas.set_layout, module, layout)
        frozen = set(saved["frozen"])
        for weight, shard in shards.items():
            if shard.parameter is not None and shard.parameter.requires_grad == (weight in frozen):
                self._later(setattr, shard.parameter, "requires_grad", weight not in frozen)

    def _prepare_optimizer(
        self, name: str, optimizer: Any, groups: list[list[live.Named]], weights: Weights
    ) -> None:
        saved, details = self.own["optimizers"][name], self.details[name]
        if "groups" not in details:
            raise SaveError(f"the settings of `{name}` can't be read.")
        kind = type(local := live.local_optimizer(optimizer)).__name__
        if saved.get("class", kind) != kind:
            raise SaveError(f"`{name}` is now {kind}, and the saved one was {saved['class']}.")
        settings = [dict(group) for group in details["groups"]]
        names = [sorted(n for named in group for n, _ in named) for group in groups]
        if names != [sorted(group.pop("params")) for group in settings]:
            raise SaveError(f"`{name}` trains other parameters than the saved one did.")
        fields: dict[str, list[str]] = {}
        for key in (key for key in self.reader.entries if key.startswith(f"{name}.state.")):
            weight, _, field = key.removeprefix(f"{name}.state.").rpartition(".")
            fields.setdefault(weight, []).append(field)
        if saved["with state"] is not None:
            fields = {weight: fields.get(weight, []) for weight in saved["with state"]}
        own = {id(p) for group in local.param_groups for p in group["params"]}
        for named in (named for group in groups for named in group):
            (first, shard), makers = named[0], {}
            if id(shard.parameter) in own:
                for field in fields.get(first, ()) if shard.tensor.numel() else ():
                    makers[field] = self._state_maker(name, field, named, saved, weights)
                self._later(_set_state, local, shard.parameter, makers)
        self._later(_set_other_state, local, details.get("state", {}))
        for layer in live.layers(optimizer):
            self._later(_set_options, layer, settings)
            self._later(optimizers.set_steps, layer, saved["steps"])

    def _state_maker(
        self, name: str, field: str, named: live.Named, saved: Mapping[str, Any], weights: Weights
    ) -> Callable[[Any], Any]:
        """The result gives that field of a parameter's state, using the present one if it fits."""
        weight, shard = named[0]
        key = f"{name}.state.{weight}.{field}"
        device = torch.device("cpu") if field in saved["on host"] else self._device
        if (about := self.reader.entries[self.manifest.stored_key(key, self._spec.rank)]) is None:
            value = self.reader.value(self.manifest.stored_key(key, self._spec.rank))
            return lambda _: value
        if about.shape == shard.shape:
            fillers = [self._filler(f"{name}.state.{n}.{field}", one) for n, one in named]
            like, device = shard.tensor, shard.tensor.device if about.shape else device
        else:
            like = torch.zeros(about.shape, dtype=about.dtype, device=device)
            if placements := saved["placements"].get((field, weight)):
                from torch.distributed.tensor import zeros

                like = zeros(
                    about.shape, device_mesh=shard.tensor.device_mesh, placements=placements
                )
            fillers = [self._filler(key, weights.of_tensor(like, False))]

        def make(existing: Any) -> Any:
            fits = is_a(existing, torch.Tensor) and existing.shape == like.shape
            if not (fits and existing.dtype == about.dtype):
                existing = torch.zeros_like(like, dtype=about.dtype, device=device)
            for fill in fillers:
                fill(existing)
            return existing

        return make

    def _prepare_generators(self) -> None:
        states = self._storage.for_this_rank(
            self._spec.rank, self._storage.own(self._spec.rank), "generators"
        )
        for path, state in self.own["generators"].items():
            if state in states.values() and randomness.is_generator(one := self._objects.get(path)):
                self.filled[path] = one
                self._later(randomness.set_state, one, state)


def _set_gradient(shard: Shard, fill: Callable[[Any], None]) -> None:
    if shard.parameter.grad is None:  # a flat parameter's is filled in several parts
        shard.parameter.grad = torch.zeros_like(shard.tensor)
    fill(shard.parameter.grad)


def _set_other_state(optimizer: Any, saved: Mapping[Any, Any]) -> None:
    """Some optimizers keep state under keys that are no parameters."""
    for key in [key for key in optimizer.state if not is_a(key, torch.Tensor)]:
        del optimizer.state[key]
    optimizer.state.update(saved)


def _fill(pieces: Pieces, read: list[torch.Tensor]) -> None:
    for (_, view), data in zip(pieces, read, strict=True):
        view.copy_(data)


def _set_state(optimizer: Any, parameter: Any, makers: Mapping[str, Callable[[Any], Any]]) -> None:
    existing = optimizer.state.pop(parameter, {})
    if makers:
        optimizer.state[parameter] = {
            field: make(existing.get(field)) for field, make in makers.items()
        }


def _set_options(optimizer: Any, settings: list[dict[str, Any]]) -> None:
    for group, saved in zip(optimizer.param_groups, settings, strict=True):
        # Such as `initial_lr`, which the next scheduler would take in place of the rate.
        for added in group.keys() - saved.keys() - {"params", *getattr(optimizer, "defaults", ())}:
            del group[added]
        for option, value in saved.items():
            if is_a(group.get(option), torch.Tensor):  # a compiled step or a CUDA graph holds it
                group[option][...] = value
            else:
                group[option] = value


def _load_schedule(schedule: Any, state: dict[str, Any]) -> None:
    if modules.has_scaled_step(schedule):
        modules.forget_scaled_step(schedule)
    schedule.load_state_dict(state)
