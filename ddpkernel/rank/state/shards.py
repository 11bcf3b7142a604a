"""Where this rank's part of each weight lies in the whole. None of this communicates."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parameter import is_lazy

from ddpkernel.protocol.errors import SaveError
from ddpkernel.rank.compat import c10d, fsdp, fsdp1, modules

# What wrappers add to a name. A checkpoint has the names of the bare model.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", fsdp1.WRAPPED_MODULE)
Pieces = list[tuple[tuple[int, ...], torch.Tensor]]  # views, each with its offset in the whole


@dataclass
class Shard:
    shape: tuple[int, ...]  # of the whole
    owners: tuple[int, ...]  # the ranks that it is spread over; empty for all
    tensor: Any  # this rank's
    split: Callable[[Any], Pieces]  # that tensor, or another that lies as it does
    parameter: Any = None  # as an optimizer has it

    @property
    def pieces(self) -> Pieces:
        return self.split(self.tensor)


def is_dense(tensor: Any) -> bool:
    """A checkpoint has no place for other tensors, so only a pickle holds them."""
    local = c10d.local_part(tensor)
    plain = type(local).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    odd = local.is_quantized or local.is_nested or local.is_meta or is_lazy(local)
    return plain and local.layout is torch.strided and not odd


def shard_of(tensor: Any, rank: int, world_size: int) -> Shard:
    if not modules.is_dtensor(tensor):
        whole = (0,) * tensor.dim()
        return Shard(tuple(tensor.shape), (rank,), tensor, lambda one: [(whole, one.detach())])
    if any(placement.is_partial() for placement in tensor.placements):
        raise SaveError("a DTensor with a pending reduction can't be saved.")
    owners = tuple(sorted(tensor.device_mesh.mesh.flatten().tolist()))
    return Shard(tuple(tensor.shape), owners * (len(owners) < world_size), tensor, modules.chunks)


class Weights:
    """Lists a model's parameters and buffers as its state dict would, without running its hooks."""

    def __init__(self, rank: int, world_size: int, fsdp1_wrappers: list[Any]) -> None:
        self._rank, self._world_size = rank, world_size
        self._sharded = fsdp.sharded_by_gathered()
        self._flattened: dict[int, dict[str, fsdp1.Flattened]] = {}
        for flattened in (one for wrapper in fsdp1_wrappers for one in fsdp1.flattened(wrapper)):
            self._flattened.setdefault(id(flattened.module), {})[flattened.name] = flattened

    def of_tensor(self, tensor: Any, is_parameter: bool) -> Shard:
        tensor = self._sharded.get(id(tensor), tensor)
        shard = shard_of(tensor, self._rank, self._world_size)
        shard.parameter = tensor if is_parameter else None
        return shard

    def of_model(self, model: Any) -> dict[str, Shard]:
        shards = {}
        for prefix, module in named_modules(model):
            flattened = self._flattened.get(id(module), {})
            shards.update({prefix + name: self._of_flat(one) for name, one in flattened.items()})
            for name, tensor, is_parameter in modules.own_tensors(module):
                if name not in flattened and not fsdp1.is_flat(tensor) and is_dense(tensor):
                    shards[prefix + name] = self.of_tensor(tensor, is_parameter)
        return shards

    def _of_flat(self, one: fsdp1.Flattened) -> Shard:
        def split(tensor: Any) -> Pieces:
            flat = tensor.detach()[one.offset : one.offset + one.count]
            return list(_boxes(one.shape, one.start, flat))

        members = tuple(
            sorted(rank for g in one.groups for rank in dist.get_process_group_ranks(g))
        )
        everyone = math.prod(group.size() for group in one.groups) == self._world_size
        return Shard(one.shape, () if everyone else members, one.tensor, split, one.parameter)


def named_modules(model: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each with the prefix of its weights' names."""
    yield prefix, model
    is_ddp = isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel)
    for name, child in vars(model)["_modules"].items():
        if child is not None:
            yield from named_modules(
                child, prefix if is_ddp or name in _WRAPPERS else f"{prefix}{name}."
            )


def _boxes(
    shape: tuple[int, ...], start: int, flat: torch.Tensor
) -> Iterator[tuple[tuple[int, ...], torch.Tensor]]:
    """A run of a flattened tensor's elements, from `start` on, as boxes of the tensor itself."""
    if not shape:
        yield from (((), element) for element in flat)
        return
    row = math.prod(shape[1:])
    while len(flat):
        index, within = divmod(start, row)
        if within or len(flat) < row:
            count = min(len(flat), row - within)
            for offset, view in _boxes(shape[1:], within, flat[:count]):
                yield (index, *offset), view.unsqueeze(0)
        else:
            count = len(flat) // row * row
            yield (index, *[0] * len(shape[1:])), flat[:count].view(-1, *shape[1:])
        start, flat = start + count, flat[count:]
