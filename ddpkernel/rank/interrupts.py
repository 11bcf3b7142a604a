"""Stops the user's code, and only the user's: an interrupt must never cost a reply."""

import asyncio
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

from IPython.core.events import EventManager
from IPython.core.interactiveshell import InteractiveShell

from ddpkernel.rank import frames, profile_function
from ddpkernel.rank.compat.c10d import untraced

# The front halts a rank, and signals it too if that is slow to work. The two are one interrupt.
# One that comes before any halt may be the user's own, so it is forgotten sooner.
_SAME_INTERRUPT_SECONDS, _SAME_UNHALTED_SECONDS = 10.0, 1.0
# For one __enter__ or __exit__. Cutting it could leave no_grad() or no_sync() on for good.
_CONTEXT_MANAGER_SECONDS = 0.05
_EXITED = ("return", "__exit__")
_RUNS_USER_CODE = (InteractiveShell.run_code.__code__, EventManager.trigger.__code__)


class Interrupts:
    def __init__(self) -> None:
        self.token: str | None = None  # of the request being served
        self.halted = False
        self.task: asyncio.Task[Any] | None = None  # of a cell that awaits
        self._halted_token: str | None = None
        self._pending = self._deferred = False
        self._same_until = 0.0
        self._spared: tuple[FrameType | None, float] = (None, 0.0)  # and until when
        self._lock = threading.Lock()

    def install(self) -> None:
        signal.signal(signal.SIGINT, self._on_signal)

    @contextmanager
    def serving(self, token: str) -> Iterator[None]:
        with self._lock:
            self.token = token
            self._same_until = 0.0
            self.halted = self._pending = token == self._halted_token  # the halt came first
        try:
            yield
        finally:
            with self._lock:
                self.token, self.halted, self._pending, self.task = None, False, False, None
                self._spared = (None, 0.0)

    def halt(self, token: str) -> bool:
        # From the control thread. Returns whether that request is being served.
        with self._lock:
            self._halted_token = token
            if token != self.token:
                return False
            self.halted = True
            if not self._just_raised():
                self._pending = True  # in case the signal is being ignored, as in os.system
                _signal_main()
            return True

    def signal_again_if_deferred(self) -> None:
        deferred, self._deferred = self._deferred, False
        if deferred and self._pending:
            _signal_main()

    def raise_pending(self) -> None:
        # For a signal that arrived between two statements of a cell.
        if self._pending:
            self._pending = False
            self._note_raised()
            raise KeyboardInterrupt

    def drop_pending(self) -> None:
        """For a cell that an error has ended first. The halt would hit a callback of IPython's."""
        if self.halted and self._pending:
            self._pending = False
            self._note_raised()

    def raise_now(self) -> NoReturn:
        """Halts the request from its own thread, at a place that the kernel has chosen."""
        self.halted = True
        self._note_raised()
        raise KeyboardInterrupt

    def give_up_if_halted(self) -> None:
        if self.halted and not frames.in_user_thread():
            raise KeyboardInterrupt

    def _note_raised(self) -> None:
        seconds = _SAME_INTERRUPT_SECONDS if self.halted else _SAME_UNHALTED_SECONDS
        self._same_until = time.monotonic() + seconds

    def _just_raised(self) -> bool:
        return time.monotonic() < self._same_until

    def _spares_context_manager(self, top: FrameType | None) -> bool:
        # Python 3.10 may run a signal's handler between an error and the call of __exit__.
        unwinding = sys.version_info < (3, 11) and sys.exc_info()[1] is not None
        method = _context_manager_method(top) or (top if unwinding else None)
        if method is not self._spared[0]:
            self._spared = method, time.monotonic() + _CONTEXT_MANAGER_SECONDS
        return method is not None and time.monotonic() < self._spared[1]

    @untraced
    def _raise_after_context_manager(self, frame: FrameType, event: str, _: Any) -> None:
        # A profile function. Another signal would land where the GIL is let go, as this did.
        if not (self._pending and self.halted):
            profile_function.remove()
        elif _in_user_code(frame) and not any(map(frames.is_kernels, frames.users_stack(frame))):
            method = _context_manager_method(frame)
            exited = method is frame and (event, frame.f_code.co_name) == _EXITED
            # Any other return may be an error's unwinding, and raising would erase that error.
            if exited or (method is None and event not in ("return", "c_exception")):
                self.raise_pending()

    @untraced
    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self.halted and self._just_raised():
            return
        # Raising inside the debugger would leave it half way through a stop. In a loop's mark, it
        # would take the place of the error that is leaving that loop.
        deferred = any(
            frames.is_debuggers(f) or frames.leaves_a_loop(f) for f in frames.walk(frame)
        )
        if self.halted and not deferred and self._spares_context_manager(frame):
            deferred = self._pending = True
            profile_function.install(self._raise_after_context_manager)
        self._deferred = deferred
        if not deferred and _in_user_code(frame):
            self._pending = False
            self._note_raised()
            raise KeyboardInterrupt
        if self.token is not None:
            self._pending = True
        if self.task is not None:
            self._note_raised()
            self.task.get_loop().call_soon_threadsafe(self.task.cancel)


def _signal_main() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _context_manager_method(top: FrameType | None) -> FrameType | None:
    """The outermost __enter__ or __exit__ on the stack."""
    stack = reversed(frames.users_stack(top))
    return next((f for f in stack if f.f_code.co_name in ("__enter__", "__exit__")), None)


def _in_user_code(top: FrameType | None) -> bool:
    for frame in frames.walk(top):
        if frame.f_code.co_name == "showtraceback":
            return False
        if frame.f_code in _RUNS_USER_CODE:
            return frame is not top
        if frame.f_code.co_filename in frames.cell_files:
            return True  # a callback or task that a cell left behind
    return False
