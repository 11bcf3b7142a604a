"""Has gloo average where it can't: FSDP2 asks for the average of the ranks' gradients.

Its all_reduce refuses that, and its reduce_scatter_tensor sums whichever reduction is asked for.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ReduceOp

from ddpkernel.rank.collectives.signatures import Operator, Schema
from ddpkernel.rank.compat import c10d, reductions

_REFUSAL = (
    f"On gloo, reduce_scatter_tensor in torch {torch.__version__} would sum instead. It can only "
    "sum, or average floating-point tensors. Use all_reduce, or torch 2.9 or later."
)


def is_needed(operator: Operator) -> bool:
    return c10d.GLOO_LACKS_AVERAGE and operator.name in ("all_reduce", "reduce_scatter_tensor")


def averaging(schema: Schema, redispatch: Callable[..., Any]) -> Callable[..., Any]:
    scatters = schema.operator.name == "reduce_scatter_tensor"
    at = 1 if scatters else 0  # of the inputs

    def reduce(keys: Any, *args: Any) -> Any:
        reduction = schema.reduction_of(args)
        if reduction == ReduceOp.SUM.value or not (scatters or reduction == ReduceOp.AVG.value):
            return redispatch(keys, *args)
        group, inputs = c10d.unbox_group(args[schema.group]), args[at]
        tensors = inputs if isinstance(inputs, list) else [inputs]
        if tensors[0].is_meta or c10d.backend_name(group, tensors[0].device) != "gloo":
            return redispatch(keys, *args)
        if reduction != ReduceOp.AVG.value or not all(t.is_floating_point() for t in tensors):
            if scatters and group.size() > 1:
                raise RuntimeError(_REFUSAL)
            return redispatch(keys, *args)
        # Divided before the sum, since the result of an asynchronous call is not ours to touch.
        changed: Any = list(args)
        changed[schema.reduction] = reductions.boxed_sum()
        if scatters:
            shares = [tensor.detach() / group.size() for tensor in tensors]
            changed[at] = shares if tensors is inputs else shares[0]
        else:
            for tensor in tensors:
                tensor.detach().div_(group.size())
        return redispatch(keys, *changed)

    return reduce
