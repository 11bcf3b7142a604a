"""Tells that NCCL operations will finish, without waiting for the GPU to get to them.

The ranks of a host act them out on the CPU. Each takes its operations in the order that it issued
them, offers one, and clears it when all members offer the same or have cleared it. That rules out
a missing partner, a mismatch and a cycle across groups. The last of a run on one channel stands
for the run, since its digest covers those before it.

Where that doesn't work out, as with a member on another host, the rank waits for its stream.
"""

import itertools
import operator
from collections.abc import Callable

from ddpkernel.rank.collectives.board import Board
from ddpkernel.rank.collectives.op_log import ChannelLog, OpLog, OpRecord
from ddpkernel.rank.compat import cuda

_SEQ_BITS = 40
_WORD = (1 << 64) - 1


class Matching:
    def __init__(
        self, board: Board, op_log: OpLog, wait_until: Callable[[Callable[[], bool]], None]
    ) -> None:
        self._board, self._op_log, self._wait_until = board, op_log, wait_until

    def await_operations(self) -> set[int]:
        """Until none of them can hold up the stream. Returns the ranks that they depend on."""
        unmatched, partners = self._op_log.unmatched, set[int]()
        issued, stream = list(unmatched), None
        still_open: dict[ChannelLog, list[OpRecord]] = {}
        for log, run in itertools.groupby(issued, operator.attrgetter("log")):
            entries = still_open.pop(log, []) + list(run)
            last, local = entries[-1], self._board.has_all(log.channel.members)
            if local:
                partners.update(log.channel.members)
                self._board.post(f"{log.salt} offers", self._offer(last))
            if not (local and (last.done or self._is_matched(last))):
                stream = stream or cuda.StreamMark()
                self._wait(last, local, stream, issued)
            if not (last.done or last.holds_up_stream or (local and self._is_matched(last))):
                still_open[log] = [entry for entry in entries if not entry.done]  # none awaits it
            elif local:
                self._board.post(f"{log.salt} cleared", self._number(last))
        for _ in issued:
            unmatched.popleft()
        unmatched.extendleft(entry for run in still_open.values() for entry in reversed(run))
        return partners

    def _wait(
        self, entry: OpRecord, local: bool, stream: cuda.StreamMark, issued: list[OpRecord]
    ) -> None:
        held = [e for e in issued if e.serial <= entry.serial and e.holds_up_stream and not e.done]
        for one in held:
            one.blocking = one.holds_host = True
        try:
            # Not its Work, which also counts as completed once its communicator has an error.
            self._wait_until(lambda: (local and self._is_matched(entry)) or stream.is_completed())
        finally:
            for one in held:
                one.holds_host = False

    def _is_matched(self, entry: OpRecord) -> bool:
        read, salt = self._board.read, entry.log.salt
        offer, number = self._offer(entry), self._number(entry)
        return all(
            read(member, f"{salt} offers") == offer
            or 0 <= read(member, f"{salt} cleared") - number < 1 << _SEQ_BITS - 1
            for member in entry.log.channel.members
        )

    def _number(self, entry: OpRecord) -> int:
        # Messages are numbered afresh with each generation.
        generation = 0 if entry.log.channel.tag is None else self._op_log.generation
        return (generation << _SEQ_BITS | entry.seq) & _WORD

    def _offer(self, entry: OpRecord) -> int:
        return hash((self._number(entry), entry.digest)) & _WORD
