"""What optimizers and schedulers will do next, which a failure can leave uneven."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from ddpkernel.rank.holdings import is_a, variables


def schedules(namespace: Mapping[str, Any]) -> dict[str, str]:
    """By variable: an optimizer's learning rates, or a scheduler's count of steps."""
    found = {}
    for name, value in variables(namespace).items():
        if is_a(value, torch.optim.Optimizer):
            rates = (group.get("lr") for group in vars(value).get("param_groups", ()))
            found[name] = repr([rate for rate in rates if type(rate) is float])
        elif is_a(value, LRScheduler):
            found[name] = repr(vars(value).get("last_epoch"))
    return found
