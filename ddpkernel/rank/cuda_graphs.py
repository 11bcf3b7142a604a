"""Follows the collectives and optimizer steps in CUDA graphs.

A replay issues what was captured, with no call that the intercept could see, so it is recorded
here. And NCCL's abort waits until every graph that captured the communicator is destroyed.
"""

import functools
import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

from ddpkernel.rank import frames, patches
from ddpkernel.rank.collectives.groups import Groups
from ddpkernel.rank.collectives.intercept import Intercept
from ddpkernel.rank.collectives.op_log import OpRecord
from ddpkernel.rank.compat.c10d import untraced
from ddpkernel.rank.gate import Gate
from ddpkernel.rank.training.steps import Steps


@dataclass
class _Captured:
    operations: list[OpRecord] = field(default_factory=list)
    optimizers: weakref.WeakKeyDictionary[Any, None] = field(
        default_factory=weakref.WeakKeyDictionary
    )


class CudaGraphs:
    def __init__(self, groups: Groups, intercept: Intercept, steps: Steps, gate: Gate) -> None:
        self._intercept, self._steps, self._gate = intercept, steps, gate
        self._captured: weakref.WeakKeyDictionary[Any, _Captured] = weakref.WeakKeyDictionary()
        self._was_reset: weakref.WeakSet[Any] = weakref.WeakSet()
        patches.wrap("torch.cuda:CUDAGraph.capture_begin", self._following_capture)
        patches.wrap("torch.cuda:CUDAGraph.replay", self._following_replay)
        groups.before_abort.append(self._reset)

    def take_reset(self) -> list[Any]:
        """The graphs that an abort has emptied since this was last asked."""
        graphs, self._was_reset = list(self._was_reset), weakref.WeakSet()
        return graphs

    def _following_capture(self, real: Any) -> Any:
        @functools.wraps(real)
        @untraced
        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
            real(graph, *args, **kwargs)
            captured = self._captured[graph] = _Captured()
            self._intercept.pending_ops.captured = captured.operations
            self._steps.captured = captured.optimizers

        return capture_begin

    def _following_replay(self, real: Any) -> Any:
        def launch(graph: Any, captured: _Captured) -> None:
            frame = frames.cell_frame(sys._getframe())
            with self._intercept.issuing_again(captured.operations, frame):
                real(graph)
            for optimizer in list(captured.optimizers) if captured.operations else ():
                self._gate.note_queued(optimizer)

        @functools.wraps(real)
        @untraced
        def replay(graph: Any) -> None:
            captured = self._captured.get(graph)
            if captured is None or not (captured.operations or captured.optimizers):
                real(graph)
            elif (optimizer := next(iter(captured.optimizers), None)) is None:
                launch(graph, captured)
            else:
                members = {rank for one in captured.operations for rank in one.log.channel.members}
                self._gate.steps_with(optimizer, tuple(sorted(members)))
                self._steps.run(functools.partial(launch, graph, captured), optimizer)

        return replay

    def _reset(self) -> None:
        for graph, captured in list(self._captured.items()):
            if captured.operations:
                del self._captured[graph]
                self._was_reset.add(graph)
                graph.reset()
