"""Notes what a statement does outside the process, since such a statement must not run again.

An audit hook sees what Python does. Writes from C show in the count of bytes that Linux keeps for
the thread.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from ddpkernel.boundary import contained
from ddpkernel.rank import frames
from ddpkernel.rank.compat.c10d import untraced


class Effect(NamedTuple):
    text: str = ""
    guarded: bool = True  # see file_guard.py


PROMPT = Effect("asked for input", False)
_PROGRAM, _FILES = Effect("started a program", False), Effect("changed a file")
_RAW_WRITE = Effect("wrote to a file", False)
_EVENTS = {
    **dict.fromkeys(("os.system", "subprocess.Popen", "os.posix_spawn", "os.forkpty"), _PROGRAM),
    **dict.fromkeys(("os.kill", "os.killpg"), Effect("sent a signal", False)),
    **dict.fromkeys(("open", "os.remove", "os.rename", "os.rmdir", "os.mkdir"), _FILES),
    **dict.fromkeys(("os.truncate", "os.link", "os.symlink"), _FILES._replace(guarded=False)),
    "socket.connect": Effect("used the network"),
}
_NO_FILE_OF_THE_USERS = ("/dev/", "/proc/", "/.cache/", "__pycache__", "torchinductor_")


class Effects:
    def __init__(self) -> None:
        self._thread, self._on = threading.get_ident(), False
        self._counters: int | None = None
        with contextlib.suppress(OSError):  # some sandboxes keep none
            self._counters = os.open("/proc/thread-self/io", os.O_RDONLY)
        self._found, self._written, self._python_wrote = Effect(), 0, False
        # A second audit hook would slow every `id()` down again.
        self.on_open: Callable[[Any, str | None], None] = lambda *_: None

        @untraced
        def hear(event: str, arguments: tuple[Any, ...]) -> None:
            if event not in _EVENTS:
                return
            if event == "open":
                self.on_open(*arguments[:2])
            if self._on and threading.get_ident() == self._thread:
                with contained:  # it would fail the user's call
                    self._hear(event, arguments)

        sys.addaudithook(hear)

    def begin(self) -> None:
        self._found, self._written, self._python_wrote = Effect(), self._bytes_written(), False
        self._on = True

    def end(self) -> Effect:
        if self._on and not self._python_wrote and self._bytes_written() > self._written:
            self.note(_RAW_WRITE)
        self._on = False
        return self._found

    def note(self, effect: Effect) -> None:
        if self._found.guarded:
            self._found = effect

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        effect = _EVENTS[event]
        if event == "open":
            flags = arguments[2]
            if not flags & (os.O_WRONLY | os.O_RDWR) or isinstance(arguments[0], int):
                return
            self._python_wrote = True
            effect = effect._replace(guarded=bool(flags & (os.O_TRUNC | os.O_APPEND | os.O_EXCL)))
        if effect.text == _FILES.text:
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if any(part in path for part in _NO_FILE_OF_THE_USERS) or (
                event == "os.mkdir" and os.path.isdir(path)
            ):
                return
        stack = frames.callers()
        if not any("importlib._bootstrap" in frame.f_code.co_filename for frame in stack):
            # A library asks a program about the machine, or keeps files of its own.
            caller = next((f for f in stack if not frames.is_plumbing(f)), None)
            by_a_library = caller is not None and not frames.is_users(caller)
            self.note(effect._replace(guarded=effect.guarded or by_a_library))

    def _bytes_written(self) -> int:
        if self._counters is None:
            return 0
        return int(os.pread(self._counters, 512, 0).partition(b"\nwrite_bytes:")[2].split()[0])
