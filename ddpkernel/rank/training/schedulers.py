"""What optimizers, schedulers and loss scalers will do next, which a failure can leave uneven."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from ddpkernel.protocol.training import Schedule
from ddpkernel.rank.training.find_objects import is_a, parameter_groups, variables

_KINDS = (torch.optim.Optimizer, LRScheduler)


class Schedules:
    def __init__(self) -> None:
        self._at_start: dict[str, str] = {}

    def begin_cell(self, namespace: Mapping[str, Any]) -> None:
        self._at_start = _read(namespace)

    def states(self, namespace: Mapping[str, Any], in_cell: bool) -> dict[str, Schedule]:
        return {
            name: Schedule(state, in_cell and state != self._at_start.get(name))
            for name, state in _read(namespace).items()
        }


def read_scalers(namespace: Mapping[str, Any]) -> dict[str, str]:
    """It waits for the device, so it is only for after a repair."""
    named = variables(namespace).items()
    return {name: repr(v.state_dict()) for name, v in named if is_a(v, torch.amp.GradScaler)}


def _read(namespace: Mapping[str, Any]) -> dict[str, str]:
    """By variable: an optimizer's learning rates, or a scheduler's count of steps."""
    return {name: _state(v) for name, v in variables(namespace).items() if is_a(v, _KINDS)}


def _state(value: Any) -> str:
    if isinstance(value, LRScheduler):
        return repr(vars(value).get("last_epoch"))
    rates = (group.get("lr") for group in parameter_groups(value))
    return repr([rate for rate in rates if isinstance(rate, float)])
