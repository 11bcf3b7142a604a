"""Finds the GPU memory that values hold, without running any of their code."""

import gc
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from IPython.core.interactiveshell import InteractiveShell

from ddpkernel.protocol.training import MemoryUse
from ddpkernel.rank.compat import c10d, cuda
from ddpkernel.rank.training.find_objects import captured, is_a, variables

_MOST_OBJECTS = 200_000  # in one value
_LARGEST = 4
_WORTH_NAMING = 0.02  # of all that the rank holds
# From these, everything else can be reached.
_NOT_ENTERED = (type, types.ModuleType, types.FrameType, types.TracebackType, InteractiveShell)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Those that are not on the CPU, and their gradients."""
    seen, stack = {id(value): value}, [value]
    while stack and len(seen) < _MOST_OBJECTS:
        item = stack.pop()
        if is_a(item, torch.Tensor):
            if not (item.is_cpu or item.is_meta):
                yield item
            parts = [item.grad] if item.is_leaf else []
        elif is_a(item, types.FunctionType):
            parts = [part for _, part in captured(item)]
        else:
            parts = [] if is_a(item, _NOT_ENTERED) else gc.get_referents(item)
        for part in parts:
            if gc.is_tracked(part) and id(part) not in seen and not _is_namespace(part):
                seen[id(part)] = part
                stack.append(part)


def _is_namespace(value: Any) -> bool:
    return type(value) is dict and "__builtins__" in value


def memory_use(
    namespace: Mapping[str, Any], locals_: Mapping[str, Any], device: torch.device
) -> MemoryUse:
    """`locals_` are those of the functions that the error passed, by how each is shown."""
    values = {f"`{name}`": value for name, value in variables(namespace).items()} | dict(locals_)
    held, counted, sizes, with_graphs = cuda.memory(device).current, set(), {}, []
    # Memory that several hold counts for the model, and not for its optimizer or its trainer.
    for name in sorted(values, key=lambda name: _remoteness(values[name])):
        sizes[name] = 0
        for tensor in tensors_in(values[name]):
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
