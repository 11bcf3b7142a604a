"""The whole training state: to compare between ranks, or between runs of different sizes."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy
import torch.distributed as dist

from ddpkernel.rank.compat import modules
from ddpkernel.rank.inspect.flatten import flatten
from ddpkernel.rank.state import live
from ddpkernel.rank.state.find import parameter_groups
from ddpkernel.rank.state.shards import Shard, Weights

_SAMPLED = 64  # elements of each parameter


def replicated_state(
    namespace: Mapping[str, Any], grads: bool
) -> tuple[dict[str, Any], list[tuple[str, Any]]]:
    """The objects by name, and their leaves. Buffers, FSDP1 and ZeRO differ by design."""
    objects = live.find(namespace)
    models, optimizers = (
        live.outermost_models(objects, Weights(0, 1, [])),
        live.distinct_optimizers(objects),
    )
    roots = models | optimizers | live.schedules(objects)
    leaves: list[tuple[str, Any]] = []
    for path, model in models.items():
        for name, parameter in model.named_parameters():
            if not _is_flattened(parameter):
                leaves += flatten(parameter, f"{path}.{name}", grads)
    for path, one in (optimizers | live.schedules(objects)).items():
        trained = (p for group in parameter_groups(one) for p in group["params"])
        if not (hasattr(one, "consolidate_state_dict") or any(map(_is_flattened, trained))):
            leaves += flatten(one, path, False)
    if not leaves:
        raise LookupError("no variable holds a replicated model or optimizer")
    return roots, leaves


def _is_flattened(parameter: Any) -> bool:
    return modules.is_shard(parameter) and not modules.is_dtensor(parameter)


def weights_sample(namespace: Mapping[str, Any], weights: Weights) -> str:
    # As JSON, the same elements of each parameter however it is sharded. A collective.
    own = {}
    for path, model in live.outermost_models(live.find(namespace), weights).items():
        for name, shard in weights.of_model(model).items():
            if shard.parameter is not None and shard.shape and 0 not in shard.shape:
                own[f"{path}.{name}"] = _elements(shard)
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, own)
    merged: dict[str, dict[str, float]] = {}
    for found in gathered:
        for key, elements in found.items():
            merged[key] = elements | merged.get(key, {})
    return json.dumps(merged)


def _elements(shard: Shard) -> dict[str, float]:
    count = math.prod(shard.shape)
    flat = numpy.unique(numpy.linspace(0, count - 1, _SAMPLED).astype(int))
    places = numpy.stack(numpy.unravel_index(flat, shard.shape), 1)
    found: dict[str, float] = {}
    for offset, view in shard.pieces:
        inside = places[((places >= offset) & (places - offset < tuple(view.shape))).all(1)]
        values = (
            view[tuple((inside - offset).T.tolist())].real.float().tolist() if len(inside) else []
        )
        found.update(zip(map(str, inside.tolist()), values, strict=True))
    return found
