"""Finds the ranks that step together: those of the model that owns an optimizer's parameters."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.rank.compat import ddp, fsdp1, modules, pipelining
from ddpkernel.rank.state.find import parameter_groups
from ddpkernel.rank.training.state import Training


def find_peers(
    optimizer: Any, training: Training, members: Callable[[Any], Ranks], world_size: int
) -> Ranks:
    """In order. There are none for a model that the kernel doesn't know to be shared."""
    parameters = [p for group in parameter_groups(optimizer) for p in group["params"]]
    meshes = {p.device_mesh for p in parameters if modules.is_dtensor(p)}
    found = {frozenset(mesh.mesh.flatten().tolist()) for mesh in meshes}
    groups = _groups(optimizer, set(map(id, parameters)), training)
    found.update(frozenset(members(group)) for group in groups)
    widest = [one for one in found if one and not any(one < other for other in found)]
    if len(widest) == 1:
        return tuple(sorted(widest[0]))
    # Groups that cross, as a pipeline's and its replicas' do, tie all ranks together.
    crossing = len(widest) > 1 and math.prod(map(len, widest)) == world_size
    return tuple(range(world_size)) if crossing else ()


def _groups(optimizer: Any, trained: set[int], training: Training) -> Iterator[Any]:
    if hasattr(optimizer, "consolidate_state_dict"):  # ZeRO
        yield optimizer.process_group
    for model in training.ddp.models():
        if not trained.isdisjoint(map(id, ddp.synced_parameters(model))):
            yield model.process_group
    for wrapper in training.fsdp1.wrappers():
        for part in fsdp1.flattened(wrapper):
            if id(part.parameter) in trained:
                yield from part.groups
                break
    for module, group in pipelining.stages_with_groups():
        if not trained.isdisjoint(map(id, module.parameters())):
            yield group
