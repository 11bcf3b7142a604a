"""What optimizers and schedulers will do next, which a failure can leave uneven."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from ddpkernel.model.requests import Schedule
from ddpkernel.rank.holdings import parameter_groups

_KINDS = (torch.optim.Optimizer, LRScheduler)


class Schedules:
    def __init__(self) -> None:
        self._cell = ""
        self._at_start: dict[str, str] = {}

    def begin_cell(self, namespace: Mapping[str, Any], token: str) -> None:
        self._cell, self._at_start = token, _read(namespace)

    def survey(self, namespace: Mapping[str, Any], cell: str) -> dict[str, Schedule]:
        return {
            name: Schedule(state, cell == self._cell and state != self._at_start.get(name))
            for name, state in _read(namespace).items()
        }


def _read(namespace: Mapping[str, Any]) -> dict[str, str]:
    """By variable: an optimizer's learning rates, or a scheduler's count of steps."""
    found = ((str(name), v) for name, v in list(namespace.items()) if issubclass(type(v), _KINDS))
    return {name: _state(value) for name, value in found if not name.startswith("_")}


def _state(value: Any) -> str:
    if isinstance(value, LRScheduler):
        return repr(vars(value).get("last_epoch"))
    rates = (group.get("lr") for group in parameter_groups(value))
    return repr([rate for rate in rates if isinstance(rate, float)])
