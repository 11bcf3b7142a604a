"""The models and optimizers of a save, as entries of a distributed checkpoint.

They are in the variables' pickles too, which use the same pieces. The checkpoint is for what can't
be unpickled: for filling live and rebuilt objects, for other sizes, and for torchrun scripts.
"""

import io
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from ddpkernel.boundary import contained
from ddpkernel.protocol.saves import Inventory, Item, Stepping
from ddpkernel.rank.compat import ddp, modules
from ddpkernel.rank.state import live
from ddpkernel.rank.state.constructors import Membership
from ddpkernel.rank.state.find import by_path, is_a, once_each
from ddpkernel.rank.state.memory import Piece, Pieces
from ddpkernel.rank.state.shards import Shard, Weights, is_dense, named_modules
from ddpkernel.rank.training import optimizers
from ddpkernel.rank.training.state import Training

_NOT_ITS_OWN = ("state", "param_groups", "step", "optimizer", "_optimizer", "optim")


def details_of(path: str) -> str:
    """The entry that has what the checkpoint lacks of a model, an optimizer or a schedule."""
    return f"<{path}>"


def gradient_of(key: str) -> str:
    return f"gradients/{key}"


class _Stored(NamedTuple):
    item: Item  # without its pieces' names, which take time to find
    pieces: list[Piece]


class TrainingState:
    def __init__(
        self,
        values: Mapping[str, Any],
        weights: Weights,
        seen: Training,
        pieces: Pieces,
        place: Membership,
    ) -> None:
        self._weights, self._seen, self._pieces, self._place = weights, seen, pieces, place
        self._stored: dict[str, _Stored] = {}
        self._steppings: dict[str, Stepping] = {}
        self._keys: dict[int, tuple[str, Any]] = {}  # of the tensors, by their ids
        self._dtensors = 0
        self.details: dict[str, Any] = {}
        objects = once_each(by_path(values))
        self.models = live.outermost_models(objects, weights)
        self.optimizers = live.distinct_optimizers(objects)
        loose = {p: one for p, one in objects.items() if is_a(one, torch.Tensor) and is_dense(one)}
        tensors = live.Tensors(weights, self.models, loose)
        self.own: dict[str, Any] = {
            "optimizers": {
                p: self._add_optimizer(p, o, tensors) for p, o in self.optimizers.items()
            },
            "models": {p: self._add_model(p, m, tensors) for p, m in self.models.items()},
            "loose": tensors.loose,
            "frozen": [path for path in tensors.loose if not loose[path].requires_grad],
            "gradients": self._add_weights(tensors),
            "schedules": {p: type(one).__name__ for p, one in live.schedules(objects).items()},
        }
        self.details |= {
            details_of(p): one.state_dict() for p, one in live.schedules(objects).items()
        }

    def inventory(self, digests: bool) -> Inventory:
        items = (
            replace(item, pieces=tuple(piece.name for piece in pieces if digests))
            for item, pieces in self._stored.values()
        )
        models = self.models.items()
        spoiled = (p for p, model in models if any(map(optimizers.is_marked, model.parameters())))
        return Inventory(
            self.step, self._steppings, tuple(self.models), tuple(items), tuple(spoiled)
        )

    def with_new_gradients(self) -> list[str]:
        has_them = self._seen.optimizers.has_new_gradients
        return [p for p, one in self.optimizers.items() if all(map(has_them, live.layers(one)))]

    def add_dtensor(self, tensor: Any) -> str:
        """Returns its key. One that has none yet, such as an average of weights, is added."""
        if id(tensor) in self._keys:
            return self._keys[id(tensor)][0]
        self._dtensors += 1
        key, shard = f"dtensors/{self._dtensors}", self._weights.of_tensor(tensor, False)
        self._add((key,), shard, shard.tensor)
        return key

    def find_step(self, in_training: bool, pickled: Container[int]) -> None:
        """It is that of the optimizer that stepped last, unless the user has replaced that one."""
        seen = self._seen.optimizers
        paths = (path for path, one in self.optimizers.items() if seen.last() in live.layers(one))
        path = self.own["last optimizer"] = next(paths, "")
        self.step = max((one.steps for one in self._steppings.values()), default=0)
        self.lacks_optimizer = False
        if path or in_training or not self.optimizers:
            self.step = seen.last_step
            self.lacks_optimizer = bool(self.step) and not (path or id(seen.last()) in pickled)

    def _add(
        self, nesting: tuple[Any, ...], shard: Shard, tensor: Any, trained: bool = False
    ) -> None:
        """The tensor lies as the shard's does."""
        key, views = ".".join(map(str, nesting)), shard.split(tensor)
        boxes = tuple((offset, tuple(view.shape)) for offset, view in views)
        self._keys.setdefault(id(tensor), (key, tensor))
        dtype = str(tensor.dtype).removeprefix("torch.")
        item = Item(key, nesting, dtype, shard.shape, boxes, (), shard.owners, trained)
        self._stored[key] = _Stored(item, [self._pieces.for_checkpoint(key, v) for _, v in views])

    def _add_value(self, nesting: tuple[Any, ...], value: Any) -> None:
        if is_a(value, torch.Tensor) and is_dense(value):
            self._add(nesting, self._weights.of_tensor(value, False), value)
            return
        key, data = ".".join(map(str, nesting)), io.BytesIO()
        with contained:  # it is from a cell, so only its variable can hold it
            torch.save(value, data)
            item = Item(key, nesting, "", (), (((), ()),), (), (self._place.rank,))
            self._stored[key] = _Stored(item, [self._pieces.for_checkpoint(key, data.getvalue())])

    def _add_weights(self, tensors: live.Tensors) -> list[str]:
        """Returns the keys of those that have a gradient."""
        nestings = {f"{p}.{name}": (p, name) for p, own in tensors.by_model.items() for name in own}
        with_gradients = []
        for key, shard in tensors.shards.items():
            trained = shard.parameter is not None and key not in tensors.loose
            self._add(nestings.get(key, (key,)), shard, shard.tensor, trained)
            gradient = getattr(shard.parameter, "grad", None)
            fits = (
                gradient is not None and is_dense(gradient) and gradient.shape == shard.tensor.shape
            )
            if fits and not any(part.is_partial() for part in getattr(gradient, "placements", ())):
                self._add((gradient_of(key),), shard, gradient)
                with_gradients.append(key)
        return with_gradients

    def _add_model(self, path: str, model: Any, tensors: live.Tensors) -> dict[str, Any]:
        parts, shards = list(named_modules(model)), tensors.by_model[path]
        parameters = {name: s.parameter for name, s in shards.items() if s.parameter is not None}
        replicas = {p: self._seen.ddp.describe(m) for p, m in parts if m in self._seen.ddp.models()}
        self.details[details_of(path)] = {
            "extra": {p: m.get_extra_state() for p, m in parts if modules.has_extra_state(m)},
            "attributes": {
                prefix: {
                    n: v for n, v in modules.own_attributes(m).items() if prefix + n not in shards
                }
                for prefix, m in parts
                if not live.is_wrapper(m)
            },
            "hook states": ddp.hook_states(model),
        }
        return {
            "names": list(shards),
            "training": {prefix: module.training for prefix, module in parts},
            "frozen": [name for name, one in parameters.items() if not one.requires_grad],
            "replicas": {prefix: key for prefix, (key, _, _) in replicas.items()},
            "reduced": {prefix: reduced for prefix, (_, reduced, _) in replicas.items()},
        }

    def _add_optimizer(self, path: str, optimizer: Any, tensors: live.Tensors) -> dict[str, Any]:
        local, groups = live.local_optimizer(optimizer), tensors.trained_by(path, optimizer)
        on_host, placements, with_state = set(), {}, []
        for weight, shard in (one for group in groups for named in group for one in named):
            state = local.state.get(shard.parameter, {})
            with_state += [weight] * bool(state)
            for field, value in state.items():
                nesting, is_tensor = (path, "state", weight, field), is_a(value, torch.Tensor)
                alike = is_tensor and is_dense(value) and value.shape == shard.tensor.shape
                if alike and type(value) is type(shard.tensor.data):
                    self._add(nesting, shard, value)
                else:
                    self._add_value(nesting, value)
                    if modules.is_dtensor(value):
                        placements[field, weight] = value.placements
                if is_tensor and value.device.type == "cpu":
                    on_host.add(field)
        settings = []
        for at, (group, parameters) in enumerate(zip(optimizer.param_groups, groups, strict=True)):
            settings.append({**group, "params": [n for named in parameters for n, _ in named]})
            for option, value in settings[-1].items():
                self._add_value((path, "param_groups", at, option), value)
        shards = [shard for group in groups for named in group for _, shard in named]
        layers, replicas = (
            [*live.layers(optimizer)],
            self._seen.ddp.replicated_parameters(self._place.world_size),
        )
        partitioned = any(hasattr(one, "consolidate_state_dict") for one in layers)
        stepping = self._steppings[path] = Stepping(
            max(map(optimizers.steps_of, layers)),
            any(map(optimizers.is_torn, layers)),
            all(not shard.owners or id(shard.parameter) in replicas for shard in shards),
            partitioned,
            any(map(optimizers.is_spoiled, layers)),
        )
        self.details[details_of(path)] = {
            "groups": settings,
            "state": {key: one for key, one in local.state.items() if not is_a(key, torch.Tensor)},
            "attributes": own_attributes(local),
        }
        return {
            "steps": stepping.steps,
            "class": type(local).__name__,
            "on host": on_host,
            "placements": placements,
            # Other ranks' state counts too, where the ranks share it out.
            "with state": None if partitioned or not all(s.owners for s in shards) else with_state,
        }


def own_attributes(optimizer: Any) -> dict[str, Any]:
    """What an optimizer's class has added to it."""
    return {
        name: part
        for name, part in vars(optimizer).items()
        if name not in _NOT_ITS_OWN and not name.endswith("_hooks") and "_ddpkernel" not in name
    }
