"""The closed list of what no pickle can bring back, so that its statements have to run again.

That is whatever is tied to the ranks' connections: sharded models, subgroups, meshes, ZeRO and
pipelines, and the models that those two work on; and models that won't pickle, as TorchScript's.
Some of these would pickle without complaint, and
come back wrong. Pickles refer to them, and to their parts, by path.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddpkernel.rank.compat import fsdp, fsdp1, modules, pipelining
from ddpkernel.rank.state import live
from ddpkernel.rank.state.find import by_path, is_a, is_among, is_held, once_each, parameter_groups
from ddpkernel.rank.state.library_reducers import REBUILT_KINDS
from ddpkernel.rank.state.shards import Weights

_is_listed: dict[str, bool] = {}  # by the class's full name


def _is_of_a_listed_kind(value: Any) -> bool:
    kind = type(value)
    if (name := f"{kind.__module__}.{kind.__qualname__}") not in _is_listed:
        _is_listed[name] = is_among(kind, *REBUILT_KINDS)
    return _is_listed[name]


def candidates(values: Mapping[str, Any]) -> live.Objects:
    """Under every path."""
    return by_path(values, lambda one: is_held(one) or _is_of_a_listed_kind(one)) | by_path(values)


def find(values: Mapping[str, Any], models: live.Objects, default_group: Any) -> live.Objects:
    shared = (default_group, dist.group.WORLD)
    found = {
        path: one
        for path, one in once_each(candidates(values)).items()
        if _is_of_a_listed_kind(one) and not any(one is group for group in shared)
    }
    worked_on = {id(p) for one in found.values() for p in _parameters_of(one)}
    for path, model in models.items():
        parts, parameters = list(model.modules()), list(model.parameters())
        groups = (m.process_group for m in parts if is_a(m, DistributedDataParallel))
        if (
            any(
                fsdp.is_sharded(part) or is_among(type(part), "torch.ScriptModule")
                for part in parts
            )
            or any(modules.is_shard(p) or id(p) in worked_on for p in parameters)
            or any(all(group is not one for one in shared) for group in groups)
        ):
            found[path] = model
    return found


def _parameters_of(value: Any) -> list[Any]:
    if is_a(value, torch.optim.Optimizer):
        return [p for group in parameter_groups(value) for p in group["params"]]
    return [p for module in pipelining.modules_of(value) for p in module.parameters()]


def is_only_groups(value: Any) -> bool:
    """A rank has a number in place of a group that it is not in."""
    if type(value) in (list, tuple, dict):
        return all(map(is_only_groups, value.values() if type(value) is dict else value))
    return value is None or type(value) is int or is_a(value, dist.ProcessGroup)


def parts(root: Any, weights: Weights) -> dict[str, Any]:
    """By names that are the same once it is rebuilt, at any size."""
    found = {"": root}
    if is_a(root, torch.optim.Optimizer):
        for depth, layer in enumerate(live.layers(root)):
            found |= {f"{depth}": layer, f"{depth} groups": layer.param_groups}
            found |= {f"{depth} group {at}": group for at, group in enumerate(layer.param_groups)}
    elif is_a(root, torch.nn.Module):
        found |= {f"module {name}": module for name, module in root.named_modules()}
        for name, shard in weights.of_model(root).items():
            tensor = found[name] = shard.tensor if shard.parameter is None else shard.parameter
            if modules.is_dtensor(tensor):
                found[f"mesh {name}"] = tensor.device_mesh
    return found


def outline(root: Any, weights: Weights) -> dict[str, str]:
    """What must be equal in a model that is to take the saved one's state."""
    if not is_a(root, torch.nn.Module):
        return {"class": type(root).__name__}
    found = {f"`{name}`" if name else "class": type(m).__name__ for name, m in root.named_modules()}
    for name, module in root.named_modules():
        if fsdp.is_sharded(module) or fsdp1.WRAPPED_MODULE in dict(module.named_children()):
            found[f"precision of `{name}`" if name else "precision"] = fsdp.precision_of(module)
    for name, shard in weights.of_model(root).items():
        found[f"`{name}`"] = (
            f"{type(shard.tensor).__name__} {list(shard.shape)} {shard.tensor.dtype}"
        )
    return found


def hook_count(root: Any) -> int:
    """Of those that the notebook registered. Torch has its own, which come and go."""
    if not is_a(root, torch.nn.Module):
        return 0
    hooks = (hook for module in root.modules() for hook in modules.hooks_in(module))
    homes = (str(getattr(hook, "__module__", "torch")) for hook in hooks)
    return sum(not home.startswith(("torch", "ddpkernel")) for home in homes)
