"""Finds the GPU memory that values hold, without running any of their code."""

from collections.abc import Mapping
from typing import Any

import torch

from ddpkernel.protocol.training import MemoryUse
from ddpkernel.rank.compat import c10d, cuda
from ddpkernel.rank.state.find import gpu_tensors_in, is_a, variables

_LARGEST = 4
_WORTH_NAMING = 0.02  # of all that the rank holds


def memory_use(
    namespace: Mapping[str, Any], locals_: Mapping[str, Any], device: torch.device
) -> MemoryUse:
    """`locals_` are those of the functions that the error passed, by how each is shown."""
    values = {f"`{name}`": value for name, value in variables(namespace).items()} | dict(locals_)
    held, counted, sizes, with_graphs = cuda.memory(device).current, set(), {}, []
    # Memory that several hold counts for the model, and not for its optimizer or its trainer.
    for name in sorted(values, key=lambda name: _remoteness(values[name])):
        sizes[name] = 0
        for tensor in gpu_tensors_in(values[name]):
            if tensor.grad_fn is not None and name not in with_graphs:
                with_graphs.append(name)
            local = c10d.local_part(tensor)
            if local.layout is torch.strided and type(local) in (torch.Tensor, torch.nn.Parameter):
                storage = local.untyped_storage()
                sizes[name] += storage.nbytes() * (storage.data_ptr() not in counted)
                counted.add(storage.data_ptr())
    largest = sorted(sizes.items(), key=lambda one: -one[1])[:_LARGEST]
    return MemoryUse(
        held,
        tuple(one for one in largest if one[1] > held * _WORTH_NAMING),
        max(held - sum(sizes.values()), 0),
        tuple(with_graphs),
    )


def _remoteness(value: Any) -> int:
    kinds = (torch.nn.Module, torch.optim.Optimizer, torch.Tensor)
    return next((at for at, kind in enumerate(kinds) if is_a(value, kind)), len(kinds))
