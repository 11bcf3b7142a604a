"""Sends observations to the front, each once the device has computed the numbers in it."""

import os
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch

from ddpkernel import TrainingWarning
from ddpkernel.protocol.events import Observed, Sampled
from ddpkernel.protocol.evidence import Evidence, Observation
from ddpkernel.protocol.hosts import RankSpec
from ddpkernel.protocol.progress import Sample
from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.rank import frames
from ddpkernel.rank.compat import cuda

Make = Callable[..., Evidence | None]  # from the tensors, once they are on the host


class Reporter:
    def __init__(
        self,
        spec: RankSpec,
        emit: Callable[[Observed | Sampled], None],
        describe_line: Callable[[str, int], str],
    ) -> None:
        self._emit, self._describe_line, self._pid = emit, describe_line, os.getpid()
        self.everyone = tuple(range(spec.world_size))
        self.on_this_host, self.device = spec.on_this_host, torch.device(spec.device)
        self.watching = False
        self._waiting: deque[tuple[cuda.Download, Callable[[Any], None]]] = deque()

    @property
    def on(self) -> bool:
        return self.watching and os.getpid() == self._pid

    def place(self, top: FrameType | None = None) -> tuple[str, tuple[tuple[str, str], ...]]:
        """The user's line, and the filters in force there."""
        frame = next(filter(frames.is_users, frames.users_stack(top or sys._getframe(1))), None)
        location = self._describe_line(frame.f_code.co_filename, frame.f_lineno) if frame else ""
        return location, _filters()

    def report(
        self, key: str, ranks: Ranks, make: Make, *tensors: torch.Tensor, place: Any = None
    ) -> None:
        place = place or self.place()

        def send(on_host: Iterable[torch.Tensor]) -> None:
            if (evidence := make(*on_host)) is not None:
                self._emit(Observed(Observation(key, ranks, evidence, *place)))

        self._once_on_the_host(tensors, send)

    def sample(self, make: Callable[..., Sample], *tensors: torch.Tensor) -> None:
        self._once_on_the_host(tensors, lambda on_host: self._emit(Sampled(make(*on_host))))

    def _once_on_the_host(
        self, tensors: tuple[torch.Tensor, ...], send: Callable[[Any], None]
    ) -> None:
        if self._waiting or any(tensor.is_cuda for tensor in tensors):  # which keeps their order
            self._waiting.append((cuda.Download(tensors), send))
        else:
            send(tensor.cpu() for tensor in tensors)

    def send_ready(self) -> bool:
        """Returns whether that was all."""
        while self._waiting and self._waiting[0][0].is_completed():
            download, send = self._waiting.popleft()
            send(download.result())
        return not self._waiting

    def end(self) -> None:
        self.watching = False
        self._waiting.clear()


def _filters() -> tuple[tuple[str, str], ...]:
    """One that makes every warning an error is from before there were these, and doesn't count."""
    return tuple(
        (action, getattr(message, "pattern", message) or "")
        for action, message, category, module, _ in warnings.filters
        if issubclass(TrainingWarning, category)
        and (action != "error" or category is TrainingWarning)
        and (
            module is None
            or (module.match("__main__") if hasattr(module, "match") else module == "__main__")
        )
    )
