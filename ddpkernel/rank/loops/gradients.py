"""What a note has of an optimizer's gradients. They are seldom needed, so seldom copied."""

import weakref
from typing import Any

from ddpkernel.rank.compat import modules
from ddpkernel.rank.state.find import parameter_groups
from ddpkernel.rank.state.undo import Gradients, Undo
from ddpkernel.rank.training.optimizers import Optimizers, last_gradient

_MOST_COPIED_BYTES = 2e9


class GradientNote:
    def __init__(
        self, name: str, optimizer: Any, seen: Optimizers, is_spent: bool, may_copy: bool
    ) -> None:
        """One `may_copy` those that an epoch's last batches have left to the next epoch."""
        self._name, self.optimizer = name, optimizer
        gradient = last_gradient(optimizer)
        self._last = (
            None if gradient is None else (weakref.ref(gradient), modules.version(gradient))
        )
        self._is_spent = is_spent or (
            gradient is not None and seen.has_applied(optimizer, gradient)
        )
        self._copies: list[Any] | None = None
        if self._last and may_copy and not self._is_spent:
            own = [parameter.grad for parameter in self._parameters()]
            present = [one for one in own if one is not None]
            size = sum(one.numel() * one.element_size() for one in present)
            if size < _MOST_COPIED_BYTES and not any(map(modules.is_shard, self._parameters())):
                self._copies = [None if g is None else g.detach().to("cpu", copy=True) for g in own]

    def _parameters(self) -> list[Any]:
        return [one for group in parameter_groups(self.optimizer) for one in group["params"]]

    def add_to(self, undo: Undo, is_dropped: bool) -> None:
        parameters, now = self._parameters(), last_gradient(self.optimizer)
        if self._last is None or is_dropped:
            undo.gradients.append(Gradients(parameters, [None] * len(parameters)))
        elif self._copies is not None:
            undo.gradients.append(Gradients(parameters, self._copies))
        elif now is None or self._last[0]() is not now or self._last[1] != modules.version(now):
            if self._is_spent:
                undo.gradients.append(Gradients(parameters, None))
            else:
                undo.lacks.append(f"{self._name}'s gradients")
