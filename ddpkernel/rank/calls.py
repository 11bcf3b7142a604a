"""For each c10d operator, what all members of a call must agree on."""

import zlib
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch

from ddpkernel.model.ranksets import Ranks
from ddpkernel.model.snapshots import Call

_REDUCTIONS = {
    op.value: name for name, op in torch.distributed.ReduceOp.RedOpType.__members__.items()
}


class Operator(NamedTuple):
    name: str  # as users know it
    tensors: Callable[[Sequence[Any]], Sequence[torch.Tensor]]  # those that are alike on all ranks
    sized: bool = True


def _first(args: Sequence[Any]) -> Sequence[torch.Tensor]:
    tensors: Sequence[torch.Tensor] = args[0]
    return tensors


# Uneven all_gather and reduce_scatter are legal, so there the whole list is what must agree.
OPERATORS = {
    "allreduce_": Operator("all_reduce", _first),
    "allreduce_coalesced_": Operator("all_reduce_coalesced", _first),
    "broadcast_": Operator("broadcast", _first),
    "reduce_": Operator("reduce", _first),
    "allgather_": Operator("all_gather", lambda args: args[0][0]),
    "_allgather_base_": Operator("all_gather_into_tensor", lambda args: args[1:2]),
    "allgather_coalesced_": Operator("all_gather_coalesced", lambda args: args[1]),
    "allgather_into_tensor_coalesced_": Operator("all_gather_into_tensor", lambda args: args[1]),
    "reduce_scatter_": Operator("reduce_scatter", lambda args: args[1][0]),
    "_reduce_scatter_base_": Operator("reduce_scatter_tensor", lambda args: args[:1]),
    "reduce_scatter_tensor_coalesced_": Operator("reduce_scatter_tensor", _first),
    "gather_": Operator("gather", lambda args: args[1]),
    "gather_into_tensor_": Operator("gather_into_tensor", lambda args: args[1:2]),
    "scatter_": Operator("scatter", _first),
    "alltoall_": Operator("all_to_all", lambda args: args[1][:1], sized=False),
    "alltoall_base_": Operator("all_to_all_single", lambda args: args[1:2], sized=False),
    "barrier": Operator("barrier", lambda args: ()),
    "monitored_barrier_": Operator("monitored_barrier", lambda args: ()),
    "send": Operator("send", _first),
    "recv_": Operator("recv", _first),
    "recv_any_source_": Operator("recv", _first),
}

# dtype and shape of each tensor, the reduction, and the root's rank in the group
Facts = tuple[tuple[tuple[torch.dtype, torch.Size], ...], int | None, int | None]


def describe(operator: Operator, facts: Facts, members: Ranks) -> Call:
    tensors, reduction, root = facts
    options = [] if reduction is None else [_REDUCTIONS.get(reduction, str(reduction))]
    if root is not None:
        options.append(f"root {members[root] if 0 <= root < len(members) else root}")
    shown = [_dtype(d) + (str(list(shape)) if operator.sized else "") for d, shape in tensors]
    if len(shown) > 1 and len(set(shown)) == 1:
        shown = [f"{len(shown)} x {shown[0]}"]
    elif len(shown) > 8:
        shown = [*shown[:8], f"and {len(shown) - 8} more"]

    # Shapes that differ only by dimensions of size 1 lay out the same data, and a message is
    # often sent flat and received in shape.
    message = operator.name in ("send", "recv")
    compared = [
        (
            _dtype(dtype),
            operator.sized and (prod(shape) if message else [n for n in shape if n != 1]),
        )
        for dtype, shape in tensors
    ]
    code = zlib.crc32(repr((message or operator.name, compared, options)).encode())
    return Call(operator.name, ", ".join(shown + options), code)


def _dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
