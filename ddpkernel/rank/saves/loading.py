"""Loads a save into the live objects. All is read and checked before anything is changed."""

import contextlib
import functools
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ddpkernel.protocol.errors import SaveError
from ddpkernel.protocol.hosts import RankSpec
from ddpkernel.protocol.saves import TENSORS, Manifest, rank_file, variant_key
from ddpkernel.rank.compat import modules
from ddpkernel.rank.saves import live, paths, randomness, values
from ddpkernel.rank.saves.changes import Change
from ddpkernel.rank.saves.checkpoint import Reader
from ddpkernel.rank.saves.paths import Path
from ddpkernel.rank.saves.shards import Pieces, Shard, Weights, named_modules
from ddpkernel.rank.training import optimizers
from ddpkernel.rank.training.find_objects import is_a, is_schedule, variables


def read_own(directory: pathlib.Path, manifest: Manifest, rank: int) -> dict[str, Any]:
    """This rank's file. If it has none, the last rank's, since rank 0 is often special."""
    donor = rank if rank in manifest.ranks else manifest.ranks[-1]
    return dict(torch.load(directory / rank_file(donor), map_location="cpu", weights_only=False))


class Load:
    def __init__(
        self, namespace: dict[str, Any], spec: RankSpec, directory: pathlib.Path, manifest: Manifest
    ) -> None:
        self._namespace, self._spec, self._manifest = namespace, spec, manifest
        self._directory, self._device = directory, torch.device(spec.device)
        self._own = read_own(directory, manifest, spec.rank)
        self._reader = Reader(directory / TENSORS)
        self._assignments: list[Callable[[], object]] = []
        self.step = manifest.step
        self.missing: list[str] = []
        self.changes = {path: Change(*change) for path, change in self._own["changes"].items()}

    def prepare(self, weights: Weights, changed_since: Mapping[Path, Change]) -> None:
        own = self._own
        models = self._found(own["models"], lambda one: is_a(one, torch.nn.Module))
        found = self._found(own["optimizers"], lambda one: is_a(one, torch.optim.Optimizer))
        if (own["models"] or own["optimizers"]) and not (models or found):
            names = ", ".join(f"`{name}`" for name in self.missing)
            raise SaveError(f"there is nothing to load {names} into. `%ddp resume` builds it all.")
        loose = self._found(own["loose"], lambda one: is_a(one, torch.Tensor))
        tensors = live.Tensors(weights, models, loose)
        for path, model in models.items():
            self._prepare_model(path, model, tensors.by_model[path])
        for path, optimizer in found.items():
            self._prepare_optimizer(path, optimizer, tensors.trained_by(path, optimizer), weights)
        for key, shard in tensors.shards.items():
            self._later(self._filler(key, shard), shard.tensor)
            if shard.parameter is not None:
                self._later(setattr, shard.parameter, "grad", None)
        for path, schedule in self._found(own["schedules"], is_schedule).items():
            self._later(
                _load_schedule, schedule, values.unpack(own["schedules"][path], self._device)
            )
        self._prepare_values(changed_since)
        self._prepare_randomness()

    def commit(self, replayed: bool) -> list[str]:
        """Returns the names of what did not come back."""
        with torch.no_grad():
            for assignment in self._assignments:
                assignment()
        absent = set(self._own["variables"]) - variables(self._namespace).keys() if replayed else ()
        # What a statement that failed or only read has bound, is not worth naming.
        unbuilt = (name for name in absent if self.changes.get((name,), (0, True))[1])
        return list(dict.fromkeys([*self.missing, *self._manifest.left_out, *sorted(unbuilt)]))

    def _later(self, function: Callable[..., object], *args: Any) -> None:
        self._assignments.append(functools.partial(function, *args))

    def _found(self, wanted: Any, fits: Callable[[Any], bool]) -> live.Objects:
        found = {}
        for path in wanted:
            with contextlib.suppress(LookupError):
                if fits(value := paths.resolve(self._namespace, path)):
                    found[path] = value
        self.missing += [paths.text(path) for path in wanted if path not in found]
        return found

    def _stored_key(self, key: str) -> str:
        for index, ranks in enumerate(self._manifest.variants.get(key, ())):
            if self._spec.rank in ranks:
                return variant_key(key, ranks, index)
        return key

    def _filler(self, key: str, shard: Shard) -> Callable[[Any], None]:
        """Reads the shard. The result copies that into a tensor that lies as the shard's does."""
        stored = self._stored_key(key)
        if (saved := self._reader.entries.get(stored)) is None:
            raise SaveError(f"the save has no `{key}`.")
        if saved.shape != shard.shape:
            raise SaveError(
                f"`{key}` is {list(shard.shape)}, and the save's is {list(saved.shape)}."
            )
        read = self._reader.tensors(stored, [(at, view.shape) for at, view in shard.pieces])
        return lambda tensor: _fill(shard.split(tensor), read)

    def _prepare_model(self, path: Path, model: Any, shards: Mapping[str, Shard]) -> None:
        saved, name = self._own["models"][path], paths.text(path)
        for weight in set(saved["names"]).symmetric_difference(shards):
            lacks = "the save" if weight in shards else f"`{name}`"
            raise SaveError(
                f"`{name}` is not built as the saved one was: {lacks} has no `{weight}`."
            )
        for prefix, module in named_modules(model):
            self._later(setattr, module, "training", saved["training"].get(prefix, module.training))
            if prefix in saved["extra"] and modules.has_extra_state(module):
                self._later(
                    module.set_extra_state, values.unpack(saved["extra"][prefix], self._device)
                )
        frozen = set(saved["frozen"])
        for weight, shard in shards.items():
            if shard.parameter is not None and shard.parameter.requires_grad == (weight in frozen):
                self._later(setattr, shard.parameter, "requires_grad", weight not in frozen)

    def _prepare_optimizer(
        self, path: Path, optimizer: Any, groups: list[list[live.Named]], weights: Weights
    ) -> None:
        saved, name = self._own["optimizers"][path], paths.text(path)
        settings = values.unpack(saved["groups"], self._device)
        names = [sorted(n for named in group for n, _ in named) for group in groups]
        if names != [sorted(group.pop("params")) for group in settings]:
            raise SaveError(f"`{name}` trains other parameters than the saved one did.")
        fields: dict[str, list[str]] = {}
        for key in (key for key in self._reader.entries if key.startswith(f"{name}.state.")):
            weight, _, field = key.removeprefix(f"{name}.state.").rpartition(".")
            fields.setdefault(weight, []).append(field)
        if saved["with state"] is not None:
            fields = {weight: fields[weight] for weight in saved["with state"]}
        local = live.local_optimizer(optimizer)
        own = {id(p) for group in local.param_groups for p in group["params"]}
        for named in (named for group in groups for named in group):
            (first, shard), makers = named[0], {}
            if id(shard.parameter) in own:
                for field in fields.get(first, ()) if shard.tensor.numel() else ():
                    makers[field] = self._state_maker(name, field, named, saved, weights)
                self._later(_set_state, local, shard.parameter, makers)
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
        if (about := self._reader.entries[self._stored_key(key)]) is None:
            value = self._reader.value(self._stored_key(key))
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

    def _prepare_values(self, changed_since: Mapping[Path, Change]) -> None:
        saved, trained, done = self._own["values"], set(self._manifest.trained), set[Path]()
        for path in sorted(saved, key=len):
            change = changed_since.get(path) or self.changes.get(path)
            if (change or paths.text(path) in trained) and not values.is_inside(path, done):
                try:
                    value = values.unpack(saved[path], self._device)
                except Exception:  # its class is gone
                    self.missing.append(paths.text(path))
                else:
                    done.add(path)
                    self._later(self._restore, path, value, bool(change and change.in_place))
        # These were too large to keep before training had touched them.
        for path, change in changed_since.items():
            if change.in_place and change.by_training and not values.is_inside((*path, ""), done):
                with contextlib.suppress(LookupError):
                    parts = (
                        part for _, part in paths.walk("", paths.resolve(self._namespace, path))
                    )
                    if not any(paths.is_stateful(p) or randomness.is_generator(p) for p in parts):
                        self.missing.append(paths.text(path))

    def _restore(self, path: Path, value: Any, in_place: bool) -> None:
        try:
            values.restore(self._namespace, path, value, in_place)
        except Exception:  # what held it is gone, or won't take it
            self.missing.append(paths.text(path))

    def _prepare_randomness(self) -> None:
        states, generators = dict(self._own["random"]), dict(self._own["generators"])
        if self._spec.rank not in self._manifest.ranks:
            # It takes over only a stream that all ranks shared.
            first = read_own(self._directory, self._manifest, self._manifest.ranks[0])
            comparable = len(self._manifest.ranks) > 1 or first["seed"] == torch.initial_seed()
            states = {n: s for n, s in states.items() if comparable and first["random"].get(n) == s}
            generators = {
                p: s
                for p, s in generators.items()
                if comparable and first["generators"].get(p) == s
            }
            died = self._spec.rank < self._manifest.world_size
            if died and ("torch" not in states or generators != self._own["generators"]):
                self.missing.append("its random generators")
        self._later(randomness.set_default_states, self._device, states)
        for path, generator in self._found(generators, randomness.is_generator).items():
            self._later(randomness.set_state, generator, generators[path])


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
        for option, value in saved.items():
            if is_a(group.get(option), torch.Tensor):  # a compiled step or a CUDA graph holds it
                group[option][...] = value
            else:
                group[option] = value


def _load_schedule(schedule: Any, state: dict[str, Any]) -> None:
    if modules.has_scaled_step(schedule):
        modules.forget_scaled_step(schedule)
    schedule.load_state_dict(state)
