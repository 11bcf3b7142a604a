"""For each c10d operator, what all members of a call must agree on."""

import zlib
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch

from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.snapshots import Call
from ddpkernel.rank.compat import reductions

_REDUCTIONS = {
    op.value: name for name, op in torch.distributed.ReduceOp.RedOpType.__members__.items()
}

Sizes = tuple[int, ...]
Exchange = tuple[Sizes, Sizes]  # the elements sent to each member, and those received
# Each tensor's dtype, shape and odd strides; the reduction; the root's rank in the group.
Facts = tuple[
    tuple[tuple[torch.dtype, torch.Size, Sizes | None], ...],
    int | None,
    int | None,
    Exchange | None,
]


class Operator(NamedTuple):
    name: str  # as users know it
    tensors: Callable[[Sequence[Any]], Sequence[torch.Tensor]]  # those that are alike on all ranks
    by_memory: bool = False  # backends take the tensor's memory as it lies, whatever its strides
    exchange: Callable[[Sequence[Any], int], Exchange] | None = None  # in place of shapes


def _first(args: Sequence[Any]) -> Sequence[torch.Tensor]:
    tensors: Sequence[torch.Tensor] = args[0]
    return tensors


def _exchange_of_lists(args: Sequence[Any], size: int) -> Exchange:
    return tuple(t.numel() for t in args[1]), tuple(t.numel() for t in args[0])


def _exchange_of_splits(args: Sequence[Any], size: int) -> Exchange:
    def sizes(tensor: torch.Tensor, splits: list[int]) -> Sizes:
        row = prod(tensor.shape[1:])
        return tuple(rows * row for rows in splits) or (tensor.numel() // size,) * size

    output, source, _, output_splits, source_splits = args[:5]
    return sizes(source, source_splits), sizes(output, output_splits)


# Uneven all_gather and reduce_scatter are legal, so there the whole list is what must agree.
OPERATORS = {
    "allreduce_": Operator("all_reduce", _first, by_memory=True),
    "allreduce_coalesced_": Operator("all_reduce_coalesced", _first),
    "broadcast_": Operator("broadcast", _first, by_memory=True),
    "reduce_": Operator("reduce", _first, by_memory=True),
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
    "alltoall_": Operator("all_to_all", lambda args: args[1][:1], exchange=_exchange_of_lists),
    "alltoall_base_": Operator(
        "all_to_all_single", lambda args: args[1:2], exchange=_exchange_of_splits
    ),
    "barrier": Operator("barrier", lambda args: ()),
    "monitored_barrier_": Operator("monitored_barrier", lambda args: ()),
    "send": Operator("send", _first),
    "recv_": Operator("recv", _first),
    "recv_any_source_": Operator("recv", _first),
}


class Schema:
    """Where an operator keeps each argument."""

    def __init__(self, operator: Operator, names: list[str]) -> None:
        def position(*choices: str) -> int | None:
            return next((names.index(name) for name in choices if name in names), None)

        self.operator = operator
        self.group = names.index("process_group")
        self.reduction, self.root = position("reduce_op"), position("root_rank")
        self._read_reduction = reductions.reader()
        self.peer, self.tag = position("dst", "src"), position("tag")

    def reduction_of(self, args: Sequence[Any]) -> int | None:
        read = self._read_reduction
        return read(args[self.reduction]) if read and self.reduction is not None else None

    def facts(self, args: Sequence[Any], size: int) -> Facts:
        operator = self.operator
        return (
            tuple(
                [
                    (t.dtype, t.shape, _strides(t) if operator.by_memory else None)
                    for t in operator.tensors(args)
                ]
            ),
            self.reduction_of(args),
            None if self.root is None else args[self.root],
            operator.exchange and operator.exchange(args, size),
        )


def _strides(tensor: torch.Tensor) -> Sizes | None:
    # None for the usual layout.
    usual = tensor.layout is not torch.strided or tensor.is_contiguous()
    return None if usual else tensor.stride()


def has_gaps(facts: Facts) -> bool:
    """Whether a tensor's elements fail to fill one stretch of memory, once each."""
    for _, shape, strides in facts[0]:
        filled = 1
        for stride, length in sorted(zip(strides or (), shape, strict=False)):
            if length > 1 and stride != filled:
                return True
            filled *= length
    return False


def describe(
    operator: Operator, facts: Facts, members: Ranks, tag: int = 0, batched: bool = False
) -> Call:
    tensors, reduction, root, exchange = facts
    options = [] if reduction is None else [_REDUCTIONS.get(reduction, str(reduction))]
    options += [f"tag {tag}"] * bool(tag) + ["in a batch"] * batched
    if root is not None:
        options.append(f"root {members[root] if 0 <= root < len(members) else root}")
    shown = [
        _dtype(dtype)
        + ("" if exchange else str(list(shape)))
        + (f" with strides {list(strides)}" if strides else "")
        for dtype, shape, strides in tensors
    ]
    if len(shown) > 1 and len(set(shown)) == 1:
        shown = [f"{len(shown)} x {shown[0]}"]

    # Shapes that differ only by dimensions of size 1 lay out the same data, and a message is
    # often sent flat and received in shape.
    message = operator.name in ("send", "recv")
    compared = [
        (
            _dtype(dtype),
            not exchange and (prod(shape) if message else [n for n in shape if n != 1]),
            [stride for stride, n in zip(strides or (), shape, strict=False) if n != 1],
        )
        for dtype, shape, strides in tensors
    ]
    code = zlib.crc32(repr((message or operator.name, compared, options)).encode())
    if exchange and {*map(len, exchange)} == {len(members)}:  # or else torch refuses it
        sends, receives = (_listed([str(size) for size in sizes]) for sizes in exchange)
        details = f"{_listed(shown)}, sends [{sends}], receives [{receives}]"
        return Call(operator.name, details, code, *exchange)
    return Call(operator.name, ", ".join(filter(None, [_listed(shown), *options])), code)


def _listed(items: list[str]) -> str:
    return ", ".join([*items[:8], f"and {len(items) - 8} more"] if len(items) > 8 else items)


def _dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
