"""Pickles a value for another rank: by value, but with that rank's own globals and device.

`%ddp copy` and saves each add rows to the table of this one pickler.
"""

import marshal
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from torch.nn.utils import parametrize

from ddpkernel.rank.compat import c10d
from ddpkernel.rank.state import constructors
from ddpkernel.rank.state.find import is_a

Reducer = Callable[[Any], Any]


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, **options: Any) -> None:
        super().__init__(file, protocol=5, **options)
        self.files: set[str] = set()  # of the code that it has met
        self._by_type: dict[type, Reducer] = {}

    def reducers(self, kind: type) -> Iterator[tuple[bool, Reducer]]:
        """Each with whether it is for this type. The first that is, is used."""
        yield kind is types.CodeType, self.reduce_code
        yield kind is types.FunctionType, self.reduce_function
        yield kind.__module__ == parametrize.__name__, self.reduce_parametrized
        yield issubclass(kind, torch.optim.Optimizer), self.reduce_optimizer
        yield issubclass(kind, dist.ProcessGroup), self.reduce_group
        yield kind is torch.device, self.reduce_device
        yield True, self.reduce_other

    def dump(self, value: Any) -> None:
        try:
            super().dump(value)
        finally:
            self._by_type.clear()  # a cycle through it would keep all that was pickled alive

    def reducer_override(self, value: Any) -> Any:
        if (reducer := self._by_type.get(kind := type(value))) is None:
            reducer = self._by_type[kind] = next(one for fits, one in self.reducers(kind) if fits)
        return reducer(value)

    def reduce_other(self, value: Any) -> Any:
        return super().reducer_override(value)

    def reduce_code(self, code: types.CodeType) -> Any:
        self.files.add(code.co_filename)
        return marshal.loads, (marshal.dumps(code),)  # cloudpickle drops the file's name

    def reduce_function(self, function: Any) -> Any:
        """With the receiver's globals, in place of a frozen copy of the source's."""
        if (reduced := super().reducer_override(function)) is NotImplemented:
            return reduced
        make, (code, _, *arguments), (attributes, slots), *rest = reduced
        module = sys.modules.get(name := function.__globals__.get("__name__"))
        if self.is_from_the_notebook(function):
            slots["__globals__"] = self.globals_to_carry(slots["__globals__"])
        elif getattr(module, "__dict__", None) is function.__globals__ and getattr(
            module, "__spec__", None
        ):
            slots["__globals__"] = {}  # a library's wrapper around something from a cell
        else:
            return reduced
        return make, (code, _Globals(name), *arguments), (attributes, slots), *rest

    def is_from_the_notebook(self, function: Any) -> bool:
        return function.__globals__ is vars(sys.modules["__main__"])

    def globals_to_carry(self, used: dict[str, Any]) -> dict[str, Any]:
        return {}

    def reduce_parametrized(self, module: Any) -> Any:
        is_made = type(module).__module__ == parametrize.__name__ and is_a(module, torch.nn.Module)
        if not (is_made and parametrize.is_parametrized(module)):
            return self.reduce_other(module)
        plain, restore = type(module).__bases__[:1], constructors.parametrize_again
        return object.__new__, plain, dict(vars(module)), None, None, restore

    def reduce_optimizer(self, optimizer: Any) -> Any:
        """Torch's own pickle leaves out its hooks, and all that a subclass adds."""
        kind: Any = type(optimizer)
        if kind.__getstate__ is not torch.optim.Optimizer.__getstate__:
            return self.reduce_other(optimizer)
        state = dict(vars(optimizer))
        if hasattr(state.get("step"), "_wrapped_by_lr_sched"):
            state["step"] = constructors.NotedStep(optimizer)
        return object.__new__, (kind,), state

    def reduce_group(self, group: Any) -> Any:
        is_default = group is c10d.default_group()
        return (constructors.default_group, ()) if is_default else self.reduce_other(group)

    def reduce_device(self, device: torch.device) -> Any:
        on_host = device.type in ("cpu", "meta")
        return NotImplemented if on_host else (constructors.own_device, (device.type,))


class _Globals:
    """Stands for that module's namespace on whichever rank loads it."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return constructors.globals_of, (self._module,)
