"""Mends reduce_scatter_tensor where gloo sums, whichever reduction it is asked for.

FSDP2 asks it for the average of the ranks' gradients.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ReduceOp

from ddpkernel.rank.collectives.signatures import Operator, Schema
from ddpkernel.rank.compat import c10d

_REFUSAL = (
    f"On gloo, reduce_scatter_tensor in torch {torch.__version__} would sum instead. It can only "
    "sum, or average floating-point tensors. Use all_reduce, or torch 2.9 or later."
)


def is_needed(operator: Operator) -> bool:
    return c10d.GLOO_SCATTERS_ONLY_SUMS and operator.name == "reduce_scatter_tensor"


def averaging(schema: Schema, redispatch: Callable[..., Any]) -> Callable[..., Any]:
    def reduce_scatter(keys: Any, outputs: Any, inputs: Any, *others: Any) -> Any:
        args = (outputs, inputs, *others)
        group, reduction = c10d.unbox_group(args[schema.group]), schema.reduction_of(args)
        tensors = inputs if isinstance(inputs, list) else [inputs]
        on_gloo = not tensors[0].is_meta and c10d.backend_name(group, tensors[0].device) == "gloo"
        if not on_gloo or reduction == ReduceOp.SUM.value or group.size() == 1:
            return redispatch(keys, *args)
        if reduction != ReduceOp.AVG.value or not all(t.is_floating_point() for t in tensors):
            raise RuntimeError(_REFUSAL)
        # Before the sum, since the result of an asynchronous call is not ours to touch.
        shares = [tensor.detach() / group.size() for tensor in tensors]
        return redispatch(keys, outputs, shares if tensors is inputs else shares[0], *others)

    return reduce_scatter
