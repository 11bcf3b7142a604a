"""What a rank waits for before an optimizer step, so that all ranks step or none does.

It waits on the CPU, and never for its own GPU unless it must:

1. Until the NCCL operations ahead of the step are sure to finish (collectives/matching.py). The
   step's kernels are only queued, and after an abort they would run on unreduced gradients.
2. Until its peers have come to the same step (collectives/arrivals.py). From then on it must step.

A peer can still die after that, with its part of an operation undone. So the gate remembers each
step that is queued, lets those finish before an abort, and marks any that can't as spoiled.
"""

import os
import sys
import time
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from ddpkernel.boundary import contained
from ddpkernel.protocol.execute import Execute
from ddpkernel.protocol.hosts import RankSpec
from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.training import StepWithout
from ddpkernel.rank import frames
from ddpkernel.rank.collectives.arrivals import Arrivals
from ddpkernel.rank.collectives.board import Board
from ddpkernel.rank.collectives.groups import Groups
from ddpkernel.rank.collectives.matching import Matching
from ddpkernel.rank.collectives.op_log import OpLog
from ddpkernel.rank.compat import cuda
from ddpkernel.rank.interrupts import Interrupts
from ddpkernel.rank.state.find import parameter_groups
from ddpkernel.rank.training.peers import find_peers
from ddpkernel.rank.training.state import Training

_UNRECORDED_SECONDS, _SPIN_SECONDS = 0.0002, 0.0005
_LONGEST_PAUSE = 0.002
# For queued steps to finish before an abort: while their partners are there, and after that.
_DRAIN_SECONDS, _LAST_CHANCE_SECONDS = 30.0, 0.4


class Gate:
    def __init__(
        self,
        spec: RankSpec,
        board: Board,
        op_log: OpLog,
        groups: Groups,
        training: Training,
        interrupts: Interrupts,
        health: cuda.Health,
    ) -> None:
        self._spec, self._board, self._op_log, self._groups = spec, board, op_log, groups
        self._training, self._interrupts, self._health = training, interrupts, health
        self.arrivals = Arrivals(board, spec.rank)
        self._matching = Matching(board, op_log, self._wait_until)
        # By an optimizer's first parameter, since a loop may make a new optimizer for each step.
        self._peers: MutableMapping[Any, Ranks] = WeakIdKeyDictionary()
        self._issued_at_step: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._queued: weakref.WeakKeyDictionary[Any, cuda.StreamMark] = weakref.WeakKeyDictionary()
        self._partners: set[int] = set()
        groups.before_abort.append(self._finish_queued_steps)

    def begin_cell(self, request: Execute) -> None:
        self._board.begin_cell(request.token)
        self.arrivals.begin_cell(request.ranks)
        self._peers.clear()
        self._op_log.waiting = None

    def await_operations(self) -> None:
        if self._op_log.unmatched:
            self._health.check()  # or peers would count on operations that will never run
            self._partners |= self._matching.await_operations()
        # An abort completes them too, but the interrupt is armed before it.
        if self._op_log.uses_nccl and self._groups.nccl_was_aborted():
            self._interrupts.give_up_if_halted()

    def await_peers(self, optimizer: Any, sleep: Callable[[float], object]) -> None:
        issued, peers = self._op_log.issued, self._peers_of(optimizer)
        # Steps with no communication between them, as in local SGD, are each rank's own affair.
        together = self._issued_at_step.get(optimizer) != issued
        if len(peers) > 1:
            waiting = self.arrivals.arrive(peers)
            if together and not self._soon(lambda: not self.arrivals.missing(waiting)):
                waiting.site = frames.site_of(frames.cell_frame(sys._getframe()))
                with self._op_log.waits(waiting):
                    self._wait_until(lambda: not self.arrivals.missing(waiting), sleep)
        self._issued_at_step[optimizer] = issued

    @property
    def is_holding(self) -> bool:
        waiting = self._op_log.waiting
        return bool(waiting and not waiting.over and self.arrivals.missing(waiting))

    def step_without(self, request: StepWithout) -> None:
        # From the control thread. The front may have seen a wait that is over by now.
        waiting = self._op_log.waiting
        if waiting and request == StepWithout(waiting.channel.members, waiting.position):
            self.arrivals.excuse(waiting)

    def withdraw_if_lost(self) -> str:
        """Returns the device's error, if it has one. Peers then stop counting on this rank."""
        if error := self._health.error():
            self._board.withdraw()
        return error

    def note_queued(self, optimizer: Any) -> None:
        """Its step is about to be queued behind all that has been so far."""
        if self._partners or self._op_log.unmatched:
            self._queued[optimizer] = cuda.StreamMark()

    def steps_with(self, optimizer: Any, ranks: Ranks) -> None:
        """For a step that is queued in one piece with its collectives, as in a CUDA graph."""
        if len(ranks) > len(self._peers_of(optimizer)) and self._board.has_all(ranks):
            self._peers[_first_parameter(optimizer)] = ranks

    def _peers_of(self, optimizer: Any) -> Ranks:
        if (peers := self._peers.get(first := _first_parameter(optimizer))) is None:
            peers = ()
            with contained:  # a broken model, which a repair will name
                members, size = self._groups.members_of, self._spec.world_size
                peers = find_peers(optimizer, self._training, members, size)
            peers = self._peers[first] = peers if self._board.has_all(peers) else ()
        return peers

    @staticmethod
    def _soon(condition: Callable[[], bool]) -> bool:
        """Most waits are over in less time than it takes to put one on record."""
        give_up = time.monotonic() + _UNRECORDED_SECONDS
        while not (is_met := condition()) and time.monotonic() < give_up:
            os.sched_yield()
        return is_met

    def _wait_until(
        self, condition: Callable[[], bool], sleep: Callable[[float], object] = time.sleep
    ) -> None:
        began = time.monotonic()
        while not condition():
            self._interrupts.give_up_if_halted()
            if (waited := time.monotonic() - began) < _SPIN_SECONDS:
                os.sched_yield()
            else:
                sleep(min(waited / 16, _LONGEST_PAUSE))

    def _finish_queued_steps(self) -> None:
        give_up = time.monotonic() + _DRAIN_SECONDS
        while (behind := self._still_queued()) and time.monotonic() < give_up:
            if not self._partners or any(map(self._board.is_gone, self._partners)):
                give_up = min(give_up, time.monotonic() + _LAST_CHANCE_SECONDS)
            time.sleep(0.002)
        for optimizer in behind:
            self._training.optimizers.spoil(optimizer)
        self._queued.clear()
        self._partners = set()
        self._board.withdraw()

    def _still_queued(self) -> list[Any]:
        try:
            return [one for one, mark in list(self._queued.items()) if not mark.is_completed()]
        except RuntimeError:  # the device has failed, and all that is on it is lost anyway
            return []


def _first_parameter(optimizer: Any) -> Any:
    for group in parameter_groups(optimizer):
        for parameter in group["params"]:
            return parameter
    return optimizer
