"""The small values that steer training, and that a failure can leave uneven between ranks."""

import dataclasses
import itertools
import types
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ddpkernel.boundary import contained
from ddpkernel.protocol.training import Counter, CounterKind
from ddpkernel.rank.state.find import attributes, is_a, parameter_groups, variables

_DEEPEST, _MOST_FIELDS, _MOST_PARTS = 3, 64, 1000
_MOST_NOTED, _NOTED_STEPS = 64, 4
_TRAINING = (torch.nn.Module, torch.optim.Optimizer, LRScheduler, torch.amp.GradScaler)
_CODE = (types.ModuleType, types.FunctionType, types.MethodType, type)
_WRAPPED = ("module", "_orig_mod")  # where DDP and torch.compile keep the user's model

_Reading = tuple[CounterKind, str, str]  # its kind, its variable and its value


class Counters:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._namespace = namespace
        self._before: dict[str, _Reading] = {}
        self._at_first_step: dict[str, _Reading] = {}
        self._names: list[str] = []
        self._at_steps: deque[tuple[int, list[str], list[Any]]] = deque(maxlen=_NOTED_STEPS)

    def begin_cell(self) -> None:
        self._before, self._at_first_step, self._names = self._read(), {}, []
        self._at_steps.clear()

    def note(self, step: int) -> None:
        # As a step begins. What differs between ranks even then, differs by design.
        if not self._at_steps:
            self._at_first_step = self._read()
        if len(self._at_steps) < 2:  # by the second, the loop has bound all its names
            whole = (name for name, value in variables(self._namespace).items() if _is_whole(value))
            self._names = list(whole)[-_MOST_NOTED:]
        self._at_steps.append((step, self._names, [*map(self._namespace.get, self._names)]))

    def states(self, in_cell: bool) -> dict[str, Counter]:
        now = self._read(scalers=True)
        before, first = (self._before, self._at_first_step) if in_cell else (now, {})
        at_steps: dict[str, dict[str, str]] = {}
        for step, names, values in self._at_steps if in_cell else ():
            for name, value in zip(names, values, strict=True):
                at_steps.setdefault(name, {})[str(step)] = repr(value) if _is_whole(value) else ""
        return {
            path: Counter(
                *reading,
                before[path][2] if path in before else None,
                at_steps.get(path, {}),
                first[path][2] if path in first else None,
            )
            for path, reading in now.items()
        }

    def _read(self, scalers: bool = False) -> dict[str, _Reading]:
        # By the expression for each. A scaler's state waits for the device.
        found: dict[str, _Reading] = {}
        seen: set[int] = set()
        named = variables(self._namespace).items()
        level = [(name, name, value) for name, value in named if type(value) not in _CODE]
        for _ in range(_DEEPEST):  # outermost first, so that each gets its shortest name
            parts, level = level, []
            for name, path, value in parts:
                if _is_whole(value) or id(value) not in seen:
                    seen.add(id(value))
                    with contained:
                        for step, kind, reading in _readings(value, scalers):
                            found[path + step] = kind, name, repr(reading)
                        level += [(name, path + step, part) for step, part in fields_of(value)]
            del level[_MOST_PARTS:]
        return found


def _is_whole(value: Any) -> bool:
    return type(value) in (int, bool) and value.bit_length() < 64


def _readings(value: Any, scalers: bool) -> Iterator[tuple[str, CounterKind, object]]:
    if _is_whole(value):
        yield "", "number", value
    elif is_a(value, torch.nn.Module):
        yield ".training", "mode", value.training
        for name in (name for name in _WRAPPED if name in vars(value)["_modules"]):
            yield f".{name}.training", "mode", getattr(value, name).training
    elif is_a(value, torch.optim.Optimizer):
        for at, group in enumerate(parameter_groups(value)):
            if isinstance(group.get("lr"), float):
                yield f".param_groups[{at}]['lr']", "rate", float(group["lr"])
    elif is_a(value, LRScheduler):
        yield (
            ".last_epoch",
            "plateau" if is_a(value, ReduceLROnPlateau) else "scheduler",
            value.last_epoch,
        )
    elif scalers and is_a(value, torch.amp.GradScaler) and (state := value.state_dict()):
        yield "", "scaler", (state["scale"], state["_growth_tracker"])


def fields_of(value: Any) -> list[tuple[str, Any]]:
    # Of a small container, a simple object or a trainer, as in `state.step`.
    kind, own = type(value), attributes(value)
    if kind is dict and len(value) <= _MOST_FIELDS:
        return [(f"[{key!r}]", item) for key, item in value.items() if type(key) is str]
    if kind in (list, tuple) and len(value) <= _MOST_FIELDS:
        return [(f"[{at}]", item) for at, item in enumerate(value) if is_a(item, _TRAINING)]
    if not own or is_a(value, _TRAINING):
        return []
    simple = kind in (types.SimpleNamespace, Namespace) or dataclasses.is_dataclass(kind)
    if simple or kind.__module__ == "__main__" or any(is_a(v, _TRAINING) for v in own.values()):
        public = ((f".{name}", item) for name, item in own.items() if not name.startswith("_"))
        return list(itertools.islice(public, _MOST_FIELDS))
    return []
