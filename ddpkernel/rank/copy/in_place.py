"""Loads a copied model, parameter or optimizer in place, so that its holders see the change."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddpkernel.rank.state import definitions
from ddpkernel.rank.state.find import is_a, is_parameter, is_schedule
from ddpkernel.rank.training import optimizers

_OF_A_PARAMETER = ("shape", "dtype", "device", "requires_grad")
_PICKLES_ALL = (
    getattr(object, "__getstate__", None),
    torch.optim.Optimizer.__getstate__,  # pickling.py sees to that
    torch.amp.GradScaler.__getstate__,
)


class WeightsOnly(torch.nn.Module):
    """Stands in for a DDP model on a subgroup, which can't be pickled."""

    def __init__(self, module: torch.nn.Module, training: bool) -> None:
        super().__init__()
        self.module, self.training = module, training


def _kind(value: Any) -> str:
    is_ddp = is_a(value, WeightsOnly | DistributedDataParallel)
    return "DDP" if is_ddp else type(value).__qualname__


def fits(existing: Any, copy: Any, own: Mapping[int, Any]) -> bool:
    """Whether it can take the copy's state. `own` has what stands for the copy's parameters."""
    if _kind(existing) != _kind(copy):
        return False
    if is_parameter(copy):
        return all(getattr(existing, a) == getattr(copy, a) for a in _OF_A_PARAMETER)
    if is_a(copy, torch.nn.Module):
        return _build(existing) == _build(copy)
    if is_a(copy, torch.optim.Optimizer):
        return _parameter_ids(existing, {}) == _parameter_ids(copy, own)
    return is_schedule(copy)


def load_tensors(existing: Any, copy: Any) -> None:
    """Loads a parameter, or a module's state dict."""
    if is_parameter(copy):
        existing.detach().copy_(copy.detach())
        optimizers.mend(existing)
    else:
        existing.load_state_dict(copy.state_dict())


def set_gradient(parameter: Any, gradient: torch.Tensor | None) -> None:
    # In place if it can, since DDP's buckets or a CUDA graph may be views of it.
    both = (parameter.grad, gradient)
    if gradient is not None and all(getattr(g, "layout", None) is torch.strided for g in both):
        parameter.grad.detach().copy_(gradient.detach())
    else:
        parameter.grad = gradient if gradient is None else gradient.to(parameter.device)


def tensor_pairs(existing: Any, copy: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each tensor that loading sets, with the copy's."""
    if is_parameter(copy):
        yield existing, copy
    elif is_a(copy, torch.nn.Module):
        ours = dict([*existing.named_parameters(), *existing.named_buffers()])
        for name, theirs in (*copy.named_parameters(), *copy.named_buffers()):
            if name in ours:
                yield ours[name], theirs


def is_kept(value: Any, attribute: str) -> bool:
    """Whether an optimizer keeps its own: its hooks, which their handles must still remove."""
    return is_a(value, torch.optim.Optimizer) and attribute.endswith("_hooks")


def take_attributes(existing: Any, state: Mapping[str, Any]) -> None:
    """Gives an optimizer, scheduler or scaler all that the source's has."""
    own = vars(existing)
    # A class that chooses what to pickle may have left out something that it still needs.
    chooses = getattr(type(existing), "__getstate__", None) not in _PICKLES_ALL
    for name in [name for name in own if not (chooses or is_kept(existing, name))]:
        del own[name]
    own.update({name: value for name, value in state.items() if not is_kept(existing, name)})


def same_classes(existing: Any, copy: Any) -> bool:
    """Whether each part of the one runs the code of the other's, or differs from it on purpose."""
    parts = [[*o.modules()] if is_a(o, torch.nn.Module) else [o] for o in (existing, copy)]
    pairs = {(type(ours), type(theirs)) for ours, theirs in zip(*parts, strict=True)}
    return all(
        definitions.from_the_same_cells(*pair) or definitions.alike(*pair)
        for pair in pairs
        if definitions.is_from_a_cell(pair[0]) or definitions.is_from_a_cell(pair[1])
    )


def _build(model: Any) -> tuple[object, object]:
    kinds = {name: _kind(module) for name, module in model.named_modules()}
    state = model.state_dict().items()
    return kinds, {k: (getattr(v, "shape", None), getattr(v, "dtype", None)) for k, v in state}


def _parameter_ids(optimizer: Any, own: Mapping[int, Any]) -> list[list[int]]:
    return [[id(own.get(id(p), p)) for p in group["params"]] for group in optimizer.param_groups]
