"""Interrupts a running request, and releases it from the collectives that it waits in."""

import contextlib
import time

from ddpkernel.rank import frames
from ddpkernel.rank.collectives.groups import Groups
from ddpkernel.rank.collectives.op_log import OpLog, OpRecord
from ddpkernel.rank.compat import cuda
from ddpkernel.rank.interrupts import Interrupts

# Long enough for a rank that is not blocked to leave the cell, and be spared an abort.
_RELEASE_SECONDS = 0.02
# Aborting NCCL spoils what queued kernels compute, so a stream that is moving is left to finish.
_STALLED_SECONDS = 0.4


class Halting:
    def __init__(self, op_log: OpLog, groups: Groups, interrupts: Interrupts) -> None:
        self._op_log, self._groups, self._interrupts = op_log, groups, interrupts

    def halt(self, token: str) -> None:
        if self._interrupts.halt(token):
            frames.start_service_thread("release", lambda: self._release(token))

    def _release(self, token: str) -> None:
        cuda.prepare_thread(self._groups.device)
        while True:
            time.sleep(_RELEASE_SECONDS)
            stalled_on_nccl(self._op_log, blocking_only=False)
            with self._groups.lock, contextlib.suppress(RuntimeError):  # repairing will report it
                if self._interrupts.token != token:
                    return
                self._interrupts.signal_again_if_deferred()
                self._groups.abort_waiting()


def stalled_on_nccl(op_log: OpLog, blocking_only: bool) -> OpRecord | None:
    """Waits until all operations have finished, or one has made no way for a while."""
    watched, since = None, 0.0
    while oldest := op_log.oldest_on_nccl(blocking_only):
        if oldest is not watched:
            watched, since = oldest, time.monotonic()
        elif time.monotonic() - since > _STALLED_SECONDS:
            return oldest
        time.sleep(0.005)
    return None
