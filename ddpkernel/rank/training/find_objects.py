"""Finds the modules, parameters, optimizers and schedules in a value. Their identity matters."""

import contextlib
import functools
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from IPython.core.interactiveshell import InteractiveShell
from torch.optim.lr_scheduler import LRScheduler

_DEEPEST, _WIDEST, _MOST_FOLLOWED, _MOST_ENTERED = 4, 2000, 100, 2000
_SCALARS = (type(None), bool, int, float, str, bytes)
_IPYTHONS = ("In", "Out", "exit", "quit")
_OPAQUE = (torch.Tensor, InteractiveShell)  # the shell keeps whatever a cell displayed


def is_a(value: Any, kind: Any) -> bool:
    return issubclass(type(value), kind)  # isinstance would wake lazy proxies in the namespace


def attributes(value: Any) -> Mapping[str, Any]:
    """An instance's own, read without running any of its code."""
    if not is_a(value, type | types.ModuleType):
        with contextlib.suppress(AttributeError):
            return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    return {}


def variables(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """The user's own. IPython adds a name for each cell, so this must be quick."""
    return {
        name: value
        for name, value in dict(namespace).items()
        if type(name) is str and name[:1] != "_" and name not in _IPYTHONS
    }


def is_parameter(value: Any) -> bool:
    trains = is_a(value, torch.Tensor) and value.requires_grad and value.is_leaf
    return trains or is_a(value, torch.nn.Parameter)


def is_schedule(value: Any) -> bool:
    return is_a(value, (LRScheduler, torch.amp.GradScaler))


def is_optimizer_or_scheduler(value: Any) -> bool:
    """Whether a module that has it as an attribute leaves it out of its state dict."""
    return is_a(value, torch.optim.Optimizer) or is_schedule(value)


def outermost(value: Any) -> Iterator[tuple[str, Any]]:
    # By path, through containers and objects, and of what is found only into schedules.
    queue, seen = deque([("", value, 0)]), {id(vars(sys.modules["__main__"]))}
    while queue:
        path, item, depth = queue.popleft()
        if _is_held(item):
            yield path, item
            if not is_schedule(item):
                continue
        if depth < _DEEPEST and id(item) not in seen and len(seen) < _MOST_ENTERED:
            seen.add(id(item))
            queue += ((path + step, child, depth + 1) for step, child in _children(item))


def everything(value: Any) -> Iterator[tuple[str, Any]]:
    # Also the modules and parameters inside modules, and their optimizers and schedules.
    for path, item in outermost(value):
        parts = [("", item)]
        if is_a(item, torch.nn.Module) and "_modules" in vars(item):
            parts = [*item.named_modules(), *item.named_parameters()]
        for name, part in parts:
            yield (its_path := f"{path}.{name}" if name else path), part
            for attribute, inner in [] if is_schedule(part) else list(vars(part).items()):
                for step, one in outermost(inner) if is_optimizer_or_scheduler(inner) else ():
                    if is_optimizer_or_scheduler(one):
                        yield f"{its_path}.{attribute}{step}", one


def parameter_groups(optimizer: Any) -> list[dict[str, Any]]:
    # A wrapper has them as a property, which may fail.
    with contextlib.suppress(Exception):
        return [{"params": (), **group} for group in optimizer.param_groups]
    return []


def identities(value: Any) -> set[int]:
    # Of all that it holds or trains.
    held = [item for _, item in everything(value)]
    optimizers = (item for item in held if is_a(item, torch.optim.Optimizer))
    groups = (group for optimizer in optimizers for group in parameter_groups(optimizer))
    return {id(item) for item in (*held, *(p for group in groups for p in group["params"]))}


def module_names(namespace: Mapping[str, Any], modules: Iterable[Any]) -> dict[int, str]:
    """A module's own variable, or else that of a module around it, as torch.compile makes."""
    wanted, own = set(map(id, modules)), list(variables(namespace).items())
    wrappers = ((name, vars(v)) for name, v in own if is_a(v, torch.nn.Module))
    inside = [(name, child) for name, its in wrappers for child in its.get("_modules", {}).values()]
    return {id(value): name for name, value in inside + own if id(value) in wanted}


def _is_held(value: Any) -> bool:
    return is_a(value, torch.nn.Module) or is_optimizer_or_scheduler(value) or is_parameter(value)


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    form, items = "[{!r}]", list[tuple[Any, Any]]()
    if is_a(value, dict):
        items = list(itertools.islice(dict.items(value), _WIDEST))
    elif is_a(value, list | tuple):
        items = list(itertools.islice(enumerate(value), _WIDEST))
    elif is_a(value, types.FunctionType | types.MethodType | functools.partial):
        form, items = "<{}>", list(captured(value))
    elif not is_a(value, _OPAQUE):
        form, items = ".{}", list(attributes(value).items())
    for at, (key, item) in enumerate(items):
        # A long container is data, except for what it holds directly.
        worth = _is_held(item) if at >= _MOST_FOLLOWED else type(item) not in _SCALARS
        if worth and type(key) in (str, int):
            yield form.format(key), item


def captured(function: Any) -> Iterator[tuple[str | int, Any]]:
    if is_a(function, functools.partial):
        yield "function", function.func
        yield from enumerate(function.args)
        yield from function.keywords.items()
    elif is_a(function, types.MethodType):
        yield "self", function.__self__
    else:
        yield from enumerate(function.__defaults__ or ())
        yield from (function.__kwdefaults__ or {}).items()
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # not yet set
                yield name, cell.cell_contents
