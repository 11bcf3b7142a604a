"""Loads a copied model, parameter or optimizer in place, so that its holders see the change."""

import dataclasses
import types
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddpkernel.rank.training.find_objects import is_a, is_parameter, is_schedule

_OF_A_PARAMETER = ("shape", "dtype", "device", "requires_grad")
_PLAIN = (type(None), bool, int, float, str, torch.dtype)


class WeightsOnly(torch.nn.Module):
    """Stands in for a DDP model on a subgroup, which can't be pickled."""

    def __init__(self, module: torch.nn.Module, training: bool) -> None:
        super().__init__()
        self.module, self.training = module, training


def _kind(value: Any) -> str:
    is_ddp = is_a(value, WeightsOnly | DistributedDataParallel)
    return "DDP" if is_ddp else type(value).__qualname__


def fits(existing: Any, copy: Any, own: Mapping[int, Any]) -> bool:
    """Whether the two are built alike. `own` has what stands for the copy's parameters."""
    if _kind(existing) != _kind(copy):
        return False
    if is_parameter(copy):
        return all(getattr(existing, a) == getattr(copy, a) for a in _OF_A_PARAMETER)
    if is_a(copy, torch.nn.Module):
        return _build(existing) == _build(copy)
    if is_a(copy, torch.optim.Optimizer):
        return _parameter_ids(existing, {}) == _parameter_ids(copy, own)
    return is_schedule(copy)


def refill(existing: Any, copy: Any) -> None:
    if is_parameter(copy):
        existing.detach().copy_(copy.detach())
    else:
        existing.load_state_dict(copy.state_dict())


def set_gradient(parameter: Any, gradient: torch.Tensor | None) -> None:
    """In place if it can, since DDP's buckets or a CUDA graph may be views of it."""
    both = (parameter.grad, gradient)
    if gradient is not None and all(getattr(g, "layout", None) is torch.strided for g in both):
        parameter.grad.detach().copy_(gradient.detach())
    else:
        parameter.grad = gradient if gradient is None else gradient.to(parameter.device)


def tensor_pairs(existing: Any, copy: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each tensor that refilling sets, with the copy's."""
    if is_parameter(copy):
        yield existing, copy
    elif is_a(copy, torch.nn.Module):
        ours = dict([*existing.named_parameters(), *existing.named_buffers()])
        for name, theirs in (*copy.named_parameters(), *copy.named_buffers()):
            if name in ours:
                yield ours[name], theirs


def left_unequal(existing: Any, copy: Any) -> Iterator[str]:
    """What no state dict holds. It may be meant to differ, as a module's own rank is."""
    if isinstance(copy, torch.nn.Module):
        ours, theirs = dict(_settings(existing)), dict(_settings(copy))
        yield from (path for path in theirs | ours if not _same(ours.get(path), theirs.get(path)))


def _settings(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    for name, module in model.named_modules():
        prefix = f".{name}" if name else ""
        # DDP's own follow the last step, and this rank's device.
        attributes = {} if _kind(module) == "DDP" else vars(module)
        for attribute, value in attributes.items():
            for step, part in () if attribute.startswith("_") else _parts(value):
                if _is_plain(part):
                    yield f"{prefix}.{attribute}{step}", part
    yield from ((f".{name}", buffer) for name, buffer in model.named_buffers())
    for name, parameter in model.named_parameters():
        yield f".{name}.requires_grad", parameter.requires_grad


def _parts(value: Any) -> list[tuple[str, Any]]:
    if is_a(value, dict):
        return [(f"[{key!r}]", item) for key, item in value.items() if type(key) in _PLAIN]
    if is_a(value, types.SimpleNamespace | Namespace) or dataclasses.is_dataclass(type(value)):
        return [(f".{name}", item) for name, item in getattr(value, "__dict__", {}).items()]
    return [("", value)]


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(type(item) in _PLAIN for item in value)
    return type(value) in _PLAIN or type(value) is torch.Tensor


def _same(ours: Any, theirs: Any) -> bool:
    if not (isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor)):
        return repr(ours) == repr(theirs)
    try:
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True, check_device=False)
    except (AssertionError, RuntimeError):
        return False
    return True


def _build(model: Any) -> tuple[object, object]:
    kinds = {name: _kind(module) for name, module in model.named_modules()}
    state = model.state_dict().items()
    return kinds, {k: (getattr(v, "shape", None), getattr(v, "dtype", None)) for k, v in state}


def _parameter_ids(optimizer: Any, own: Mapping[int, Any]) -> list[list[int]]:
    return [[id(own.get(id(p), p)) for p in group["params"]] for group in optimizer.param_groups]
