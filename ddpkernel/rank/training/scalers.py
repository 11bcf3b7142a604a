"""Lets a GradScaler begin a new step after one that a failure cut short."""

from collections.abc import Mapping
from typing import Any

import torch

from ddpkernel.boundary import contained
from ddpkernel.rank.compat import modules
from ddpkernel.rank.state.find import is_a, outermost, variables


class _NextScale:
    """Stands in for a scaler's `scale`, once. The cut step can be finished by hand until then."""

    def __init__(self, scaler: Any) -> None:
        self._scaler = scaler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        del self._scaler.scale
        modules.forget_scaled_step(self._scaler)
        return self._scaler.scale(*args, **kwargs)


def discard_scaled_steps(namespace: Mapping[str, Any]) -> None:
    # Or the next unscale_() would raise, saying that it has been called already.
    for value in variables(namespace).values():
        with contained:
            for _, item in outermost(value):
                if is_a(item, torch.amp.GradScaler) and modules.has_scaled_step(item):
                    item.scale = _NextScale(item)
