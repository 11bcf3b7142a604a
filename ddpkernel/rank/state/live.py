"""Finds the models, optimizers and the like in the user's variables, and names their tensors.

The names are those of torch.distributed.checkpoint.state_dict, under the path of each object.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ddpkernel.rank.compat import fsdp1
from ddpkernel.rank.state.find import by_path, is_a, is_schedule, once_each, plainness, variables
from ddpkernel.rank.state.shards import Shard, Weights, named_modules

Objects = dict[str, Any]  # by path
Named = list[tuple[str, Shard]]


def find(namespace: Mapping[str, Any]) -> Objects:
    """Each once, under its plainest path."""
    return once_each(by_path(variables(namespace)))


def outermost_models(objects: Objects, weights: Weights) -> Objects:
    # Without those that are part of another. Of a model and its wrapper, the shorter path.
    models = [
        (p, m) for p, m in objects.items() if is_a(m, torch.nn.Module) and "_modules" in vars(m)
    ]
    shards = {path: weights.of_model(model) for path, model in models}
    models.sort(
        key=lambda one: (-len(shards[one[0]]), plainness(one[0])[:2], -len([*one[1].modules()]))
    )
    kept, seen = {}, set[int]()
    for path, model in models:
        parts = {id(module) for _, module in named_modules(model) if _holds_weights(module)}
        if shards[path] and not (parts and parts <= seen):
            kept[path] = model
            seen |= parts
    return kept


def is_wrapper(module: Any) -> bool:
    """Whether its attributes are torch's own, and describe how it runs the module inside."""
    return (
        type(module).__module__.startswith(
            ("torch.nn.parallel", "torch.distributed.algorithms", "torch._dynamo")
        )
        or fsdp1.WRAPPED_MODULE in vars(module)["_modules"]
    )


def _holds_weights(module: Any) -> bool:
    return not vars(module)["_modules"] or bool(vars(module)["_parameters"])


def distinct_optimizers(objects: Objects) -> Objects:
    """A library's wrapper shares the state of the optimizer inside it."""
    optimizers = [(p, one) for p, one in objects.items() if is_a(one, torch.optim.Optimizer)]
    optimizers.sort(key=lambda one: plainness(one[0]), reverse=True)
    return dict({id(local_optimizer(one).state): (p, one) for p, one in optimizers}.values())


def schedules(objects: Objects) -> Objects:
    return {path: one for path, one in objects.items() if is_schedule(one)}


def layers(optimizer: Any) -> list[Any]:
    """It, and those that it wraps: accelerate's, Lightning's and ZeRO's each hold another."""
    own = vars(optimizer)
    for name in ("optimizer", "_optimizer", "optim"):
        if name in own and is_a(own[name], torch.optim.Optimizer):
            return [optimizer, *layers(own[name])]
    return [optimizer]


def local_optimizer(optimizer: Any) -> Any:
    """The one that has this rank's state."""
    return layers(optimizer)[-1]


class Tensors:
    """All weights, by their keys in the checkpoint."""

    def __init__(self, weights: Weights, models: Objects, loose: Objects) -> None:
        self._weights = weights
        self.by_model = {path: weights.of_model(model) for path, model in models.items()}
        self.shards: dict[str, Shard] = {}
        self._by_parameter: dict[int, list[tuple[str, str, Shard]]] = {}
        for path, shards in self.by_model.items():
            known = set(self._by_parameter)
            for name, shard in shards.items():
                self.shards[f"{path}.{name}"] = shard
                if shard.parameter is not None and id(shard.parameter) not in known:
                    self._by_parameter.setdefault(id(shard.parameter), []).append(
                        (path, name, shard)
                    )
        self.loose: list[str] = []
        held = {id(shard.tensor) for shard in self.shards.values()} | self._by_parameter.keys()
        for path, tensor in loose.items():
            shard = weights.of_tensor(tensor, tensor.is_leaf)
            if id(shard.tensor) not in held:
                self.loose.append(path)
                self._add(path, shard)

    def _add(self, path: str, shard: Shard) -> None:
        self.shards[path] = shard
        self._by_parameter[id(shard.tensor)] = [("", path, shard)]

    def trained_by(self, path: str, optimizer: Any) -> list[list[Named]]:
        """For each parameter of each group, its names. A flat parameter has several."""
        groups = [group["params"] for group in optimizer.param_groups]
        for at, parameter in enumerate(p for group in groups for p in group):
            if id(parameter) not in self._by_parameter:  # no variable has it
                self._add(f"{path}.params[{at}]", self._weights.of_tensor(parameter, True))
        places = [[self._by_parameter[id(p)] for p in group] for group in groups]
        one_model = len({model for group in places for p in group for model, _, _ in p}) == 1
        return [[_named(parameter, one_model) for parameter in group] for group in places]


def _named(places: Iterable[tuple[str, str, Shard]], one_model: bool) -> Named:
    return [
        (name if one_model or not model else f"{model}.{name}", shard)
        for model, name, shard in places
    ]
