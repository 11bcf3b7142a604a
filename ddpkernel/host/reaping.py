"""Makes sure that nothing the agent started outlives it."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Collection, Iterator

import psutil

from ddpkernel.protocol.hosts import FAREWELL_SIGNAL

_PR_SET_CHILD_SUBREAPER = 36
_FAREWELL_SECONDS = 1.0


def adopt_orphans() -> None:
    """Descendants stay ours, even those that leave their process group or lose their parent."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap() -> Iterator[tuple[int, int]]:
    """The pid and status of each child that has ended."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def send_signal(pid: int, number: int, group: bool = False) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        (os.killpg if group else os.kill)(pid, number)


def end_descendants(ranks: Collection[int], spare: Collection[int] = ()) -> None:
    """Gives ranks a moment to flush their files, then kills everything below this process."""
    for pid in ranks:
        send_signal(pid, FAREWELL_SIGNAL)
    waiting, deadline = set(ranks), time.monotonic() + _FAREWELL_SECONDS
    while waiting and time.monotonic() < deadline:
        waiting -= {pid for pid, _ in reap()}
        time.sleep(0.005)
    deadline = time.monotonic() + 2
    # Again and again, because a process may fork between the listing and the signal.
    while time.monotonic() < deadline:
        doomed = [p for p in psutil.Process().children(recursive=True) if p.pid not in spare]
        if not doomed:
            return
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        time.sleep(0.005)
        list(reap())
