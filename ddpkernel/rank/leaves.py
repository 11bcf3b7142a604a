"""Takes a value apart into named leaves, without copying or changing it."""

import numbers
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch

_LONGEST_LIST = 64  # past it, a list of numbers is one leaf


def flatten(
    value: Any, path: str, grads: bool, within: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    parts = None if id(value) in within else _parts(value, grads)
    if not parts:
        yield path, "(itself)" if id(value) in within else _as_tensor(value)
    for step, part in parts or ():
        yield from flatten(part, path + step, grads, (*within, id(value)))


def _parts(value: Any, grads: bool) -> list[tuple[str, Any]] | None:
    if isinstance(value, torch.nn.Module):
        parts: list[tuple[str, Any]] = [*value.named_parameters(), *value.named_buffers()]
        return [(f".{name}", part) for name, part in parts]
    if isinstance(value, torch.Tensor):
        wants_grad = grads and value.is_leaf and value.requires_grad
        return [("", value.detach()), (".grad", value.grad)] if wants_grad else None
    if callable(getattr(type(value), "state_dict", None)):  # an optimizer, scheduler or scaler
        value = value.state_dict()
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", part) for key, part in value.items()]
    if isinstance(value, list | tuple | deque) and not _is_long_numbers(value):
        return [(f"[{index}]", part) for index, part in enumerate(value)]
    plain = type(value).__module__ in ("__main__", "argparse", "types") or hasattr(
        type(value), "__dataclass_fields__"
    )
    if plain and hasattr(value, "__dict__") and not isinstance(value, type):
        return [(f".{name}", part) for name, part in vars(value).items()]
    return None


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
    return value.detach() if isinstance(value, torch.Tensor) else value
