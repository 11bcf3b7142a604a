"""Finds the modules, parameters, optimizers and schedules in a value, with a path to each.

This is for naming them, and for telling which are the same object. What a save holds is never
decided here: a pickle goes to any depth.
"""

import contextlib
import functools
import gc
import itertools
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy
import torch
from IPython.core.interactiveshell import InteractiveShell
from torch.optim.lr_scheduler import LRScheduler

from ddpkernel.boundary import contained

_DEEPEST, _WIDEST, _MOST_FOLLOWED, _MOST_ENTERED = 4, 2000, 100, 2000
_MOST_OBJECTS = 200_000  # that are searched for tensors, in one value
KERNELS_OWN = ("rank", "local_rank", "world_size", "device")
KEPT = "_kept"  # the variable for a function's locals
CACHED = type(functools.lru_cache(len))
_SCALARS = (type(None), bool, int, float, str, bytes)
_NUMBERS_AND_TEXTS = (*_SCALARS, complex, range, numpy.number, numpy.bool_)
_IPYTHONS = ("In", "Out", "exit", "quit")
_OPAQUE = (torch.Tensor, InteractiveShell)  # the shell keeps whatever a cell displayed
# From these, everything else can be reached.
_NOT_ENTERED = (type, types.ModuleType, types.FrameType, types.TracebackType, InteractiveShell)
# What Python, IPython and torch.compile put among the variables.
_NOT_THE_USERS = re.compile(
    r"_+|_i+|_i?\d+|_[dio]h|_exit_code|__\w+__|__(compiled|resume|builtins|import|func)_\w+"
)


def is_a(value: Any, kind: Any) -> bool:
    return issubclass(type(value), kind)  # isinstance would wake lazy proxies in the namespace


def is_scalar(value: Any, is_kind: bool = False) -> bool:
    return issubclass(value if is_kind else type(value), _NUMBERS_AND_TEXTS)


def is_among(kind: type, *names: str) -> bool:
    """Whether it derives from one of these classes, given as `package.Name`, with no import."""
    bases = (f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in kind.__mro__)
    return not set(names).isdisjoint(bases)


def attributes(value: Any) -> Mapping[str, Any]:
    """An instance's own, read without running any of its code."""
    if not is_a(value, type | types.ModuleType):
        with contextlib.suppress(AttributeError):
            return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    return {}


def fields(value: Any) -> Mapping[str, Any]:
    """Its attributes with its slots, or the data of a class that a cell defined."""
    if is_a(value, type):
        return class_data(vars(value)) if value.__module__ == "__main__" else {}
    if "__slots__" not in vars(type(value)):
        return attributes(value)
    found = dict(attributes(value))
    for name, slot in (item for base in type(value).__mro__ for item in vars(base).items()):
        if type(slot) is types.MemberDescriptorType and name[:2] != "__":
            with contextlib.suppress(AttributeError):  # it is not set
                found[name] = slot.__get__(value)
    return found


def field_of(value: Any, field: str) -> Any:
    if not field:
        return value
    return value.get(field) if is_a(value, dict) else getattr(value, field, None)


def set_field(value: Any, field: str, part: Any) -> None:
    if is_a(value, dict):
        value[field] = part
    else:  # a frozen dataclass takes it too
        (setattr if is_a(value, type) else object.__setattr__)(value, field, part)


def class_data(members: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: member
        for name, member in members.items()
        if not (name.startswith(("__", "_abc_")) or hasattr(type(member), "__get__"))
    }


def function_data(function: Any) -> dict[str, Any]:
    """Its attributes, such as a counter."""
    return {name: part for name, part in vars(function).items() if not name.startswith("__")}


def variables(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """The user's own. IPython adds a name for each cell, so this must be quick."""
    return {
        name: value
        for name, value in dict(namespace).items()
        if type(name) is str and name[:1] != "_" and name not in _IPYTHONS
    }


def all_variables(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """With the private ones, and names such as `Out`, which may be the user's too."""
    return {name: value for name, value in dict(namespace).items() if is_users(name)}


def is_users(name: Any) -> bool:
    return type(name) is str and (name[:1] != "_" or not _NOT_THE_USERS.fullmatch(name))


def is_parameter(value: Any) -> bool:
    trains = is_a(value, torch.Tensor) and value.requires_grad and value.is_leaf
    return trains or is_a(value, torch.nn.Parameter)


def is_schedule(value: Any) -> bool:
    return is_a(value, (LRScheduler, torch.amp.GradScaler))


def is_optimizer_or_scheduler(value: Any) -> bool:
    """Whether a module that has it as an attribute leaves it out of its state dict."""
    return is_a(value, torch.optim.Optimizer) or is_schedule(value)


def is_held(value: Any) -> bool:
    return is_a(value, torch.nn.Module) or is_optimizer_or_scheduler(value) or is_parameter(value)


def holds_training(value: Any) -> bool:
    return next(outermost(value), None) is not None


def outermost(value: Any, wanted: Callable[[Any], bool] = is_held) -> Iterator[tuple[str, Any]]:
    # By path, through containers and objects, and of what is found only into schedules.
    queue, seen = deque([("", value, 0)]), {id(vars(sys.modules["__main__"]))}
    while queue:
        path, item, depth = queue.popleft()
        if wanted(item):
            yield path, item
            if not is_schedule(item):
                continue
        if depth < _DEEPEST and id(item) not in seen and len(seen) < _MOST_ENTERED:
            seen.add(id(item))
            queue += ((path + step, child, depth + 1) for step, child in _children(item, wanted))


def by_path(values: Mapping[str, Any], wanted: Callable[[Any], bool] = is_held) -> dict[str, Any]:
    """What the variables hold under every path to it, the plainest first."""
    found = {}
    for name, value in values.items():
        for path, item in outermost(value, wanted):
            found[name + path] = item
            if is_a(item, torch.nn.Module):
                inside = (one for one in everything(item) if is_optimizer_or_scheduler(one[1]))
                found.update((name + path + inner, one) for inner, one in inside)
    return {path: found[path] for path in sorted(found, key=plainness)}


def once_each(found: Mapping[str, Any]) -> dict[str, Any]:
    first = {id(item): path for path, item in reversed(dict(found).items())}
    return {path: item for path, item in found.items() if first[id(item)] == path}


def plainness(path: str) -> tuple[bool, int, str]:
    return path[:1] == "_", len(re.findall(r"[.\[<]", path)), path


def variable_of(path: str) -> str:
    """Each of a function's locals counts as a variable of its own."""
    return re.split(r"(?<!^_kept)[.\[<]", path)[0]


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
    with contained:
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


def _children(value: Any, wanted: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    form, items = "[{!r}]", list[tuple[Any, Any]]()
    if is_a(value, dict):
        items = list(itertools.islice(dict.items(value), _WIDEST))
    elif is_a(value, list | tuple):
        items = list(itertools.islice(enumerate(value), _WIDEST))
    elif is_a(value, types.FunctionType | types.MethodType | functools.partial):
        form, items = "<{}>", list(captured(value))
    elif not is_a(value, _OPAQUE):
        form, items = ".{}", list(fields(value).items())
    for at, (key, item) in enumerate(items):
        # A long container is data, except for what it holds directly.
        worth = wanted(item) if at >= _MOST_FOLLOWED else type(item) not in _SCALARS
        if worth and type(key) in (str, int):
            yield form.format(key), item


def gpu_tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """With their gradients, by whatever references the garbage collector knows."""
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


def captured(function: Any) -> Iterator[tuple[str | int, Any]]:
    if is_a(function, functools.partial):
        yield "function", function.func
        yield from enumerate(function.args)
        yield from function.keywords.items()
    elif is_a(function, types.MethodType):
        yield "self", function.__self__
        yield "function", function.__func__
    else:
        yield from enumerate(function.__defaults__ or ())
        yield from (function.__kwdefaults__ or {}).items()
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # not yet set
                yield name, cell.cell_contents
