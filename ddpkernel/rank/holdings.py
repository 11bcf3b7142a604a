"""Finds the modules, parameters and optimizers that a value holds. Their identity matters."""

import contextlib
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

_DEEPEST, _MOST_SEEN = 4, 20_000
_OPAQUE = (type, types.ModuleType, types.FunctionType, torch.Tensor)


def is_a(value: Any, kind: Any) -> bool:
    return issubclass(type(value), kind)  # isinstance would wake lazy proxies in the namespace


def variables(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """The user's own."""
    hidden = ("In", "Out", "exit", "quit")
    named = ((str(name), value) for name, value in list(namespace.items()))
    return {name: value for name, value in named if name[:1] != "_" and name not in hidden}


def is_parameter(value: Any) -> bool:
    trains = is_a(value, torch.Tensor) and value.requires_grad and value.is_leaf
    return trains or is_a(value, torch.nn.Parameter)


def outermost(value: Any) -> Iterator[tuple[str, Any]]:
    """By path, through containers and objects, and not into what is found."""
    queue, seen = deque([("", value, 0)]), {id(vars(sys.modules["__main__"]))}
    while queue:
        path, item, depth = queue.popleft()
        if is_a(item, torch.nn.Module | torch.optim.Optimizer) or is_parameter(item):
            yield path, item
        elif depth < _DEEPEST and id(item) not in seen:
            seen.add(id(item))
            room = max(_MOST_SEEN - len(seen) - len(queue), 0)
            children = itertools.islice(_children(item), room)
            queue += ((path + step, child, depth + 1) for step, child in children)


def everything(value: Any) -> Iterator[tuple[str, Any]]:
    """Also the modules and parameters inside modules."""
    for path, item in outermost(value):
        yield path, item
        if is_a(item, torch.nn.Module) and "_modules" in vars(item):
            inner = itertools.chain(item.named_modules(), item.named_parameters())
            yield from ((f"{path}.{name}", part) for name, part in inner if name)


def identities(value: Any) -> set[int]:
    """Of all that it holds or trains."""
    held = [item for _, item in everything(value)]
    optimizers = (item for item in held if is_a(item, torch.optim.Optimizer))
    groups = (group for one in optimizers for group in vars(one).get("param_groups", ()))
    return {id(item) for item in (*held, *(p for group in groups for p in group["params"]))}


def module_names(namespace: Mapping[str, Any], modules: Iterable[Any]) -> dict[int, str]:
    """A module's own variable, or else that of a module around it, as torch.compile makes."""
    wanted, own = set(map(id, modules)), list(variables(namespace).items())
    wrappers = ((name, vars(v)) for name, v in own if is_a(v, torch.nn.Module))
    inside = [(name, child) for name, its in wrappers for child in its.get("_modules", {}).values()]
    return {id(value): name for name, value in inside + own if id(value) in wanted}


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if is_a(value, dict):
        keyed = itertools.islice(dict.items(value), _MOST_SEEN)
        yield from ((f"[{key!r}]", item) for key, item in list(keyed) if type(key) in (str, int))
    elif is_a(value, list | tuple):
        yield from ((f"[{at}]", item) for at, item in enumerate(value))
    elif not is_a(value, _OPAQUE):
        with contextlib.suppress(AttributeError):
            attributes = list(object.__getattribute__(value, "__dict__").items())
            yield from ((f".{name}", item) for name, item in attributes)
