"""Holds a rank before an optimizer step until its peers have come to that step too.

A rank's position among a set of peers is how many collectives it has issued with just those ranks
in this cell, and then how many steps it has come to since. It only grows. A peer is waited for
until its position is at least ours, so one that skips a step, as under `model.join()`, lets the
others go on with its next collective. So does one that finishes the cell.

A peer that skips a step may also wait for us in some other way. Only the front can see that, and
it then sends StepWithout.
"""

import time

from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.snapshots import STEP, Call, Channel
from ddpkernel.rank.collectives.board import Board
from ddpkernel.rank.collectives.op_log import Waiting, peers_key

_STEP_BITS = 32
_FINISHED = "finished"
_CALL = Call(STEP, "", 0)


class Arrivals:
    def __init__(self, board: Board, rank: int) -> None:
        self._board, self._rank = board, rank
        self.begin_cell(())

    def begin_cell(self, ranks: Ranks) -> None:
        """`ranks` run it, or all do if there are none."""
        self._running = set(ranks)
        self.positions: dict[str, int] = {}
        self.finished = False
        self._excused: dict[tuple[str, int], int] = {}  # each peer with the position that it missed

    def finish_cell(self) -> None:
        self.finished = True
        self._board.post(_FINISHED, 1)

    def note_collective(self, key: str) -> None:
        position = (self.positions.get(key, 0) >> _STEP_BITS) + 1 << _STEP_BITS
        self.positions[key] = position
        self._board.post(key, position)

    def arrive(self, peers: Ranks) -> Waiting:
        key = peers_key(peers)
        position = self.positions[key] = self.positions.get(key, 0) + 1
        self._board.post(key, position)
        self._board.post(f"{key} step", position)
        awaited = tuple(peer for peer in peers if self._is_awaited(key, peer))
        return Waiting(key, position, Channel("", peers), awaited, _CALL, time.monotonic())

    def _is_awaited(self, key: str, peer: int) -> bool:
        if peer == self._rank or (self._running and peer not in self._running):
            return False
        # One that was only slow has since come to the step that it missed.
        missed = self._excused.get((key, peer))
        return missed is None or self._board.read(peer, f"{key} step") >= missed

    def missing(self, waiting: Waiting) -> Ranks:
        read = self._board.read
        return tuple(
            peer
            for peer in waiting.awaited
            if read(peer, waiting.key) < waiting.position and not read(peer, _FINISHED)
        )

    def excuse(self, waiting: Waiting) -> None:
        for peer in self.missing(waiting):
            self._excused[waiting.key, peer] = waiting.position
        waiting.awaited = ()
