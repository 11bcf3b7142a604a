"""Names what the user's variables hold by paths, such as `trainer.state.step`, and walks them."""

import io
import logging
import types
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from IPython.core.interactiveshell import InteractiveShell

from ddpkernel.rank.compat import modules
from ddpkernel.rank.saves import randomness
from ddpkernel.rank.training.find_objects import attributes, is_a, is_parameter, is_schedule

# A variable's name, then attributes as text and items as tuples of one key.
Path = tuple[Any, ...]
SCALARS = (type(None), bool, int, float, complex, str, bytes)
CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType)

_DEEPEST, _MOST_PATHS, _SMALL, _WIDEST = 4, 1000, 64, 4000
_NOT_ENTERED = (*CODE, torch.Tensor, InteractiveShell, logging.Logger, torch.utils.data.Dataset)
_TORCHS_OWN = ("training", "state", "param_groups", "defaults", "step")


def text(path: Path) -> str:
    return path[0] + "".join(f"[{s[0]!r}]" if type(s) is tuple else f".{s}" for s in path[1:])  # type: ignore[no-any-return]


def resolve(namespace: Mapping[str, Any], path: Path) -> Any:
    """Raises LookupError if nothing is there."""
    value = namespace[path[0]]
    for step in path[1:]:
        try:
            # Not by indexing, which would add the key to a defaultdict.
            if type(step) is tuple and is_a(value, dict) and step[0] not in value:
                raise KeyError(step[0])
            value = value[step[0]] if type(step) is tuple else getattr(value, step)
        except (AttributeError, TypeError) as error:
            raise LookupError(text(path)) from error
    return value


def assign(namespace: dict[str, Any], path: Path, value: Any) -> None:
    if len(path) == 1:
        namespace[path[0]] = value
    elif type(path[-1]) is tuple:
        resolve(namespace, path[:-1])[path[-1][0]] = value
    else:
        setattr(resolve(namespace, path[:-1]), path[-1], value)


def is_stateful(value: Any) -> bool:
    """Whether a replay builds it, and a load fills it."""
    holds = is_a(value, (torch.nn.Module, torch.optim.Optimizer)) or is_schedule(value)
    return holds or is_parameter(value) or modules.is_dtensor(value)


def has_position(value: Any) -> bool:
    """Whether it is an iterator or an open file, which no save can hold."""
    if is_a(value, io.IOBase):
        return not value.closed and value.seekable()
    return hasattr(type(value), "__next__")


def walk(name: str, root: Any) -> Iterator[tuple[Path, Any]]:
    """Outermost first. An object that is reached twice is given once."""
    queue: deque[tuple[Path, Any, int]] = deque([((name,), root, 0)])
    seen, budget = set(), _MOST_PATHS
    while queue:
        path, value, depth = queue.popleft()
        if type(value) in SCALARS:
            budget -= 1
            if budget > 0:
                yield path, value
        elif id(value) not in seen:
            seen.add(id(value))
            budget -= not is_stateful(value)
            if budget > 0 or is_stateful(value):
                yield path, value
            if depth < _DEEPEST and budget > 0:
                queue += ((path + steps, part, depth + 1) for steps, part in _parts(value))


def is_entered_by_key(value: Any) -> bool:
    small = is_a(value, dict) and dict.__len__(value) <= _SMALL
    return small and all(type(key) in (str, int) for key in dict.keys(value))


def _parts(value: Any) -> list[tuple[Path, Any]]:
    if is_entered_by_key(value):
        return [(((key,),), item) for key, item in dict.items(value)]
    if is_a(value, dict | list | tuple):
        items = list(islice(dict.items(value) if is_a(value, dict) else enumerate(value), _SMALL))
        if any(is_stateful(item) for _, item in items):
            items = list(
                islice(dict.items(value) if is_a(value, dict) else enumerate(value), _WIDEST)
            )
        short = len(items) < _SMALL
        return [(((k,),), v) for k, v in items if type(k) in (str, int) and _leads_on(v, short)]
    if is_a(value, torch.nn.Module):
        return [
            ((*filter(None, prefix.split(".")), name), part)
            for prefix, module in (value.named_modules() if "_modules" in vars(value) else ())
            if module is value or type(module).__module__ == "__main__"
            for name, part in _own_attributes(module)
        ]
    if is_a(value, _NOT_ENTERED) or is_schedule(value) or hasattr(type(value), "__next__"):
        return []
    return [((name,), part) for name, part in _own_attributes(value)]


def _leads_on(item: Any, in_a_short_one: bool) -> bool:
    """Whether an item of a list may hold more than data."""
    holds = in_a_short_one and (attributes(item) or type(item) in (tuple, list, dict))
    return is_stateful(item) or randomness.is_generator(item) or bool(holds and _has_state(item))


def _has_state(value: Any) -> bool:
    parts = value.values() if type(value) is dict else attributes(value).values() or value
    return any(map(is_stateful, islice(parts, _SMALL)))


def _own_attributes(value: Any) -> list[tuple[str, Any]]:
    """A library's private attributes are left alone: setting some and not others could break it."""
    home, torchs = str(type(value).__module__), is_stateful(value)
    if torchs and home.startswith("torch."):
        return []
    return [
        (name, part)
        for name, part in list(attributes(value).items())
        if type(name) is str
        and not (torchs and name in _TORCHS_OWN)
        and (name[:1] != "_" or (home == "__main__" and not torchs))
    ]
