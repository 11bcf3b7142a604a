"""Finds what the cell waits for other than ranks: a DataLoader's worker, or a file lock."""

import contextlib
import faulthandler
import glob
import os
import re
import tempfile
import time
from pathlib import Path
from typing import Any

from ddpkernel.boundary import contained
from ddpkernel.protocol.snapshots import Blocker
from ddpkernel.rank import frames

_STACK_SIGNAL = 42  # makes a forked child write its stack, for which it needs no GIL
_LASTING_SECONDS = 10.0
# Locks that poll, by their file and function, with the attribute that has the path.
_POLLERS = {("/filelock/", "acquire"): "lock_file", ("/file_baton.py", "wait"): "lock_file_path"}

_Cause = tuple[
    str, int, object
]  # words, a worker's pid or 0, and what tells one wait from the next


class Blockers:
    def __init__(self) -> None:
        self._stacks = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._cause: _Cause | None = None
        self._since = self._read_at = 0.0
        self._blocker: Blocker | None = None
        os.register_at_fork(after_in_child=self._answer_the_signal)

    def _answer_the_signal(self) -> None:
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            faulthandler.register(_STACK_SIGNAL, self._stacks, all_threads=False)

    def find(self) -> Blocker | None:
        cause = _cause()
        return cause and Blocker(cause[0], self._stack_of(cause[1]) if cause[1] else "")

    def lasting(self) -> Blocker | None:
        # It is asked twice a second.
        cause, now = _cause(), time.monotonic()
        if cause != self._cause:
            self._cause, self._since, self._blocker = cause, now, None
        if cause and now - max(self._since, self._read_at) > _LASTING_SECONDS:
            self._blocker, self._read_at = self.find(), now
        return self._blocker

    def _stack_of(self, pid: int) -> str:
        with contextlib.suppress(OSError):
            caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())
            if caught and int(caught[1], 16) >> (_STACK_SIGNAL - 1) & 1:  # a spawned one would die
                self._stacks.truncate(0)
                os.kill(pid, _STACK_SIGNAL)
                time.sleep(0.1)
                self._stacks.seek(0)
                return str(self._stacks.read())
        return ""


@frames.looks_at_main_thread
def _cause() -> _Cause | None:
    stack = frames.users_stack(frames.main_frame())
    with contained:  # the main thread runs on while its objects are read
        for frame in stack:
            file, function = frame.f_code.co_filename, frame.f_code.co_name
            if function == "_try_get_data" and file.endswith("data/dataloader.py"):
                return _worker(frame.f_locals["self"])
            for (part, name), attribute in _POLLERS.items():
                if function == name and part in file:
                    return _lock(os.path.abspath(getattr(frame.f_locals["self"], attribute)))
        return _blocked_in_flock() if stack else None
    return None


def _worker(iterator: Any) -> _Cause:
    batch = iterator._rcvd_idx
    number = iterator._task_info[batch][0]
    return f"DataLoader worker {number}", iterator._workers[number].pid, (id(iterator), batch)


def _lock(path: str) -> _Cause:
    holders = []
    with contextlib.suppress(OSError):
        held = rf"(?m)^\d+: \w+ +\w+ +\w+ +(\d+) \w+:\w+:{os.stat(path).st_ino} "
        holders = re.findall(held, Path("/proc/locks").read_text())
    return (
        f"the lock on {path}" + (f", which process {holders[0]} holds" if holders else ""),
        0,
        None,
    )


def _blocked_in_flock() -> _Cause | None:
    waiting = rf"(?m)^\d+: +-> \w+ +\w+ +\w+ +{os.getpid()} \w+:\w+:(\d+) "
    for inode in re.findall(waiting, Path("/proc/locks").read_text()):
        for link in glob.glob("/proc/self/fd/*"):
            with contextlib.suppress(OSError):
                if os.stat(link).st_ino == int(inode) and "memfd:" not in os.readlink(link):
                    return _lock(os.readlink(link))
    return None
