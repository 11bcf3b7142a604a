"""Each optimizer's count of steps, and the variables that go with it."""

import contextlib
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch.optim.lr_scheduler import LRScheduler

from ddpkernel.boundary import contained
from ddpkernel.protocol.training import OptimizerState
from ddpkernel.rank.compat import c10d, cuda, modules
from ddpkernel.rank.state.digest import sample
from ddpkernel.rank.state.find import (
    all_variables,
    by_path,
    everything,
    is_a,
    outermost,
    parameter_groups,
    variables,
)
from ddpkernel.rank.training.counters import Counters

# On the optimizer, so that `%ddp copy` carries it along. No state dict holds it.
_STEPS = "_ddpkernel_steps"
_TORN = "_ddpkernel_torn"
_SPOILED = "_ddpkernel_spoiled"
_SAMPLED = 8  # elements

_Gradient = tuple[Callable[[], Any], int]  # a weak reference, and its version


@dataclass
class _InThisCell:
    steps_before: int
    sample: list[torch.Tensor]


class Optimizers:
    """Observes steps. Nothing that it does in a step waits for the device."""

    def __init__(self, namespace: Mapping[str, Any], counters: Counters) -> None:
        self._namespace, self._counters = namespace, counters
        self.last: Callable[[], Any] = lambda: None  # that stepped
        self.last_step = 0
        self._applied: weakref.WeakKeyDictionary[Any, _Gradient] = weakref.WeakKeyDictionary()
        # The gradients that an error has found waiting, so that later cells' errors are silent.
        self._found: dict[int, _Gradient] = {}
        self._found_earlier: dict[int, _Gradient] = {}
        self.begin_cell()

    def begin_cell(self) -> None:
        self._found_earlier = dict(self._found)
        self._stepped: weakref.WeakKeyDictionary[Any, _InThisCell] = weakref.WeakKeyDictionary()
        self._stepped_last: Callable[[], Any] = lambda: None  # quicker to ask than those
        self._schedulers: list[tuple[weakref.ref[Any], int]] = []  # each with its count at first

    def step_begins(self, optimizer: Any, number: int) -> None:
        self._counters.note(number)
        if (self._stepped_last() is not optimizer) and optimizer not in self._stepped:
            if not self._stepped:
                self._schedulers = _schedulers_in(self._namespace)
            self._stepped[optimizer] = _InThisCell(steps_of(optimizer), _sample(optimizer))
        self._stepped_last = weakref.ref(optimizer)

    def step_ends(self, optimizer: Any, whole: bool) -> None:
        self.last, self.last_step = weakref.ref(optimizer), steps_of(optimizer) + whole
        vars(optimizer).update({_STEPS: self.last_step, _TORN: not whole})
        if (gradient := last_gradient(optimizer)) is not None:
            self._applied[optimizer] = weakref.ref(gradient), modules.version(gradient)

    def spoil(self, optimizer: Any) -> None:
        _spoil(optimizer, self._namespace)

    def adopt(self, optimizer: Any, step: int) -> None:
        """As the one that stepped last."""
        self.last, self.last_step = (
            (lambda: None) if optimizer is None else weakref.ref(optimizer),
            step,
        )

    def scheduler_is_due(self) -> bool:
        """Whether one that has followed each step so far has yet to follow the last."""
        for reference, at_first in list(self._schedulers):
            if (scheduler := reference()) is not None:
                record = self._stepped.get(optimizer := _optimizer_of(scheduler))
                taken = steps_of(optimizer) - record.steps_before if record else 0
                if taken > 1 and vars(scheduler).get("last_epoch", 0) - at_first == taken - 1:
                    return True
        return False

    def states(self, in_cell: bool, replicated: set[int]) -> list[OptimizerState]:
        """`replicated` has the ids of parameters that are known to be replicas."""
        stepped = dict(self._stepped) if in_cell else {}
        held = _held_by_variables(self._namespace)
        named = [item for *_, item in held.values() if is_a(item, torch.optim.Optimizer)]
        states = []
        for optimizer in {id(one): one for one in (*stepped, *named)}.values():
            with contained:  # then nothing is claimed of it
                state = _state(optimizer, stepped.get(optimizer), held, replicated)
                states.append(replace(state, pending=self._finds_new_gradients(optimizer)))
        return states

    def _finds_new_gradients(self, optimizer: Any) -> bool:
        if not self.has_new_gradients(optimizer):
            return False
        gradient = last_gradient(optimizer)
        self._found[id(optimizer)] = weakref.ref(gradient), modules.version(gradient)
        return not _is_still(gradient, self._found_earlier.get(id(optimizer)))

    def has_new_gradients(self, optimizer: Any) -> bool:
        if (gradient := last_gradient(optimizer)) is None:
            return False
        return not self.has_applied(optimizer, gradient) and bool(c10d.local_part(gradient).any())

    def has_applied(self, optimizer: Any, gradient: Any) -> bool:
        return _is_still(gradient, self._applied.get(optimizer))


def _is_still(gradient: Any, seen: _Gradient | None) -> bool:
    return seen is not None and seen[0]() is gradient and seen[1] == modules.version(gradient)


def last_gradient(optimizer: Any) -> Any:
    """Of the last parameter that has one, which a backward reaches first."""
    with contained:  # a wrapper's groups may fail
        for group in reversed(optimizer.param_groups):
            for parameter in reversed(group["params"]):
                if (gradient := parameter.grad) is not None:
                    return gradient
    return None


def _schedulers_in(namespace: Mapping[str, Any]) -> list[tuple[weakref.ref[Any], int]]:
    found = {}
    for value in variables(namespace).values():
        with contained:
            for path, item in outermost(value):
                # One that another drives, as in SequentialLR, follows only some of the steps.
                if is_a(item, LRScheduler) and "._schedulers" not in path:
                    found[id(item)] = weakref.ref(item), item.last_epoch
    return list(found.values())


_Held = dict[int, tuple[str, str, Any]]  # by id: a variable, the path from it, and the object


def _held_by_variables(namespace: Mapping[str, Any]) -> _Held:
    """Each under the variable that holds it most directly, and a parameter under its model's."""
    held: _Held = {}
    best: dict[int, tuple[Any, ...]] = {}
    for name, value in variables(namespace).items():
        with contained:
            found = list(everything(value))
            is_model = is_a(value, torch.nn.Module)
            for path, item in found:
                if is_a(item, torch.Tensor | torch.nn.Module):
                    merit: tuple[Any, ...] = (not is_model, -len(found) * is_model, len(path), name)
                else:
                    merit = (len(path), name)
                if id(item) not in best or merit < best[id(item)]:
                    best[id(item)], held[id(item)] = merit, (name, path, item)
    return held


def _state(
    optimizer: Any, record: _InThisCell | None, held: _Held, replicated: set[int]
) -> OptimizerState:
    parameters = _parameters(optimizer)
    schedulers = [
        s for *_, s in held.values() if is_a(s, LRScheduler) and _optimizer_of(s) is optimizer
    ]
    parts = [held.get(id(part)) for part in (*parameters, optimizer, *schedulers)]
    name, path, _ = held.get(id(optimizer), ("", "", None))
    sampled = record.sample if record else _sample(optimizer)
    sharded = hasattr(optimizer, "consolidate_state_dict") or any(map(modules.is_shard, parameters))
    return OptimizerState(
        name=name + path,
        kind=type(optimizer).__name__,
        steps=steps_of(optimizer),
        stepped=record is not None,
        torn=record is not None and is_torn(optimizer),
        spoiled=is_spoiled(optimizer),
        sharded=sharded,
        replicated=bool(parameters) and all(id(p) in replicated for p in parameters),
        sample=repr([part.tolist() for part in sampled]),
        variables=tuple(dict.fromkeys(p[0] for p in parts if p)) if all(parts) else (),
    )


def steps_of(optimizer: Any) -> int:
    return int(vars(optimizer).get(_STEPS, 0))


def set_count(optimizer: Any, steps: int) -> None:
    vars(optimizer)[_STEPS] = steps


def set_steps(optimizer: Any, steps: int) -> None:
    vars(optimizer).update({_STEPS: steps, _TORN: False})
    mend(optimizer)


def is_torn(optimizer: Any) -> bool:
    return bool(vars(optimizer).get(_TORN))


def _spoil(optimizer: Any, namespace: Mapping[str, Any]) -> None:
    """It and its weights each stay so, until another state is loaded or copied into them."""
    trained = _parameters(optimizer)
    for part in (optimizer, *trained):
        vars(part)[_SPOILED] = True
    with contextlib.suppress(AttributeError):  # a wrapper may have no hooks
        optimizer.register_load_state_dict_post_hook(mend)
    for model in (
        m for m in by_path(all_variables(namespace)).values() if is_a(m, torch.nn.Module)
    ):
        for module in model.modules():
            if any(map(is_marked, module.parameters(recurse=False))):
                module.register_load_state_dict_post_hook(_mend_weights)


def mend(part: Any) -> None:
    vars(part).pop(_SPOILED, None)


def _mend_weights(module: Any, _: Any) -> None:
    for parameter in module.parameters(recurse=False):
        mend(parameter)


def is_marked(part: Any) -> bool:
    return bool(vars(part).get(_SPOILED))


def is_spoiled(optimizer: Any) -> bool:
    return any(map(is_marked, (optimizer, *_parameters(optimizer))))


def sample_of(optimizer: Any) -> str:
    # It waits for the device, unless a graph is being captured.
    return "" if cuda.capturing() else repr([part.tolist() for part in _sample(optimizer)])


def _optimizer_of(scheduler: Any) -> Any:
    return vars(scheduler).get("optimizer")


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in parameter_groups(optimizer) for parameter in group["params"]]


def _sample(optimizer: Any) -> list[torch.Tensor]:
    """A few weights and gradients, which are equal on all ranks if the model is replicated."""
    with contained:  # it has none, or they are of some unusual kind
        ends = [_parameters(optimizer)[at] for at in (0, -1)]
        tensors = (t for p in ends for t in (p, p.grad) if t is not None)
        return [sample(tensor, _SAMPLED) for tensor in tensors if tensor.layout is torch.strided]
    return []
