"""Takes a value apart into named leaves, without copying or changing it."""

import numbers
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch

from ddpkernel.rank.compat import modules
from ddpkernel.rank.state import definitions

_Parts = list[tuple[str, Any]]
_LONGEST_LIST = 64  # past it, a list of numbers is one leaf


def flatten(
    value: Any, path: str, grads: bool, within: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    parts = [] if id(value) in within else _parts(value, grads)
    if not parts:
        yield path, "(itself)" if id(value) in within else _as_tensor(value)
    for step, part in parts:
        yield from flatten(part, path + step, grads, (*within, id(value)))


def instances_in(value: Any, path: str, within: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The modules in the value, and the instances of classes from cells, by path."""
    if id(value) in within or isinstance(value, torch.Tensor):
        return
    if isinstance(value, torch.nn.Module) or any(
        map(definitions.is_from_a_cell, type(value).__mro__)
    ):
        yield path, value
    if isinstance(value, torch.nn.Module):
        parts = [(f".{name}", child) for name, child in value.named_children()]
    else:
        parts = _items(value) + _attributes(value)
    for step, part in parts:
        yield from instances_in(part, path + step, (*within, id(value)))


def _parts(value: Any, grads: bool) -> _Parts:
    if isinstance(value, torch.nn.Module):
        parts = [*value.named_parameters(), *value.named_buffers()]
        return [(f".{name}", part) for name, part in (*parts, *modules.other_state(value))]
    if isinstance(value, torch.Tensor):
        wants_grad = grads and (value.retains_grad or (value.is_leaf and value.requires_grad))
        return [("", value.detach()), (".grad", value.grad)] if wants_grad else []
    if isinstance(value, numpy.ma.MaskedArray):
        return [("", value.filled(0)), (".mask", numpy.ma.getmaskarray(value))]
    if isinstance(value, torch.optim.Optimizer):
        trained = (p for group in value.param_groups for p in group["params"]) if grads else ()
        gradients = [(f"['params'][{at}].grad", p.grad) for at, p in enumerate(trained)]
        return _items(value.state_dict()) + gradients
    if callable(getattr(type(value), "state_dict", None)):  # a scheduler or scaler
        state = value.state_dict()
        return _items(state) + [(s, v) for s, v in _attributes(value) if s[1:] not in state]
    return _items(value) + _attributes(value)


def _items(value: Any) -> _Parts:
    if isinstance(value, Mapping):
        # Other keys, such as the parameters in an optimizer's state, may look alike.
        keyed = enumerate(value.items())
        return [(f"[{k!r}]" if _is_plain(k) else f"[key {at}]", v) for at, (k, v) in keyed]
    if isinstance(value, list | tuple | deque) and not _is_long_numbers(value):
        return [(f"[{index}]", part) for index, part in enumerate(value)]
    for kind in (list, set, frozenset):
        if isinstance(value, kind) and _attributes(value):
            return [("", kind(value))]
    return []


def _is_plain(key: Any) -> bool:
    return not isinstance(key, torch.Tensor | torch.nn.Module)


def _attributes(value: Any) -> _Parts:
    plain = type(value).__module__ in ("__main__", "argparse", "types") or hasattr(
        type(value), "__dataclass_fields__"
    )
    if not (plain and hasattr(value, "__dict__")) or isinstance(value, type):
        return []
    return [(f".{name}", part) for name, part in vars(value).items()]


def _is_long_numbers(value: Any) -> bool:
    if len(value) <= _LONGEST_LIST:
        return False
    kinds = set(map(type, value))
    return kinds == {float} or (kinds == {int} and max(map(abs, value)) < 1 << 63)


def _as_tensor(value: Any) -> Any:
    """Numbers of any kind, so that all can be compared within a tolerance."""
    if isinstance(value, list | tuple | deque) and value:
        value = numpy.array(value)
    elif isinstance(value, numbers.Complex) and not isinstance(value, bool):
        value = value if numpy.asarray(value).dtype.kind == "O" else numpy.asarray(value)
    if isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
        shareable = value.flags.writeable and all(stride >= 0 for stride in value.strides)
        return torch.from_numpy(value if shareable else value.copy())
    if isinstance(value, torch.Tensor) and value.is_quantized:
        return value.dequantize()
    if isinstance(value, types.FunctionType):  # a lambda has no pickle
        return f"{value.__qualname__} {definitions.code_of(value)}".encode()
    return value.detach() if isinstance(value, torch.Tensor) else value
