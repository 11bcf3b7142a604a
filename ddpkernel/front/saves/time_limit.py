"""Tells when a Slurm job is about to end, so that its training can be saved first."""

import math
import os
import time

from ddpkernel.cluster.remote import Remote

_LEAST_MARGIN_SECONDS = 120.0
_LOOK_SECONDS = 15.0  # a limit may be changed, and a preemption's grace time shortens it


class TimeLimit:
    def __init__(self, remote: Remote | None) -> None:
        self._remote = remote if remote and remote.has_a_job else None
        own = os.environ.get("SLURM_JOB_END_TIME", "")  # of the job that the kernel is in
        self._own_end = float(own) if own.isdigit() else math.inf
        self._next_look = 0.0
        self._heeded = math.inf  # the seconds that were left when it was last near

    @property
    def first_look(self) -> float:
        """Seconds from now."""
        return _LOOK_SECONDS if self._remote else max(self._left() - _LEAST_MARGIN_SECONDS, 0)

    def _left(self) -> float:
        return min(self._own_end, self._remote.ends_at if self._remote else math.inf) - time.time()

    def is_near(self, slowest_save: float) -> bool:
        """True as the margin begins, and again each time that what is left has halved."""
        if self._remote and time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _LOOK_SECONDS
            self._remote.look_at_the_job()
        left, margin = self._left(), max(_LEAST_MARGIN_SECONDS, 4 * slowest_save)
        if is_near := max(2 * slowest_save, 1) < left < min(margin, self._heeded / 2):
            self._heeded = left
        return is_near
