"""Sends a rank's events to its agent, in step with what it writes to descriptors 1 and 2.

Each event is in shared memory before the call returns, so a crash loses nothing, and output keeps
flowing while C code holds the GIL. The agent's side is in host/ranks.py.
"""

import contextlib
import ctypes
import mmap
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Callable

import msgspec

from ddpkernel.protocol.event_buffer import ASLEEP_AT, BUFFER_BYTES, FIRST_AT, FULL_AT, encode_event
from ddpkernel.protocol.events import RankEvent, Warned
from ddpkernel.protocol.hosts import Descriptors
from ddpkernel.rank.frames import start_service_thread

_libc = ctypes.CDLL(None)


class EventWriter:
    def __init__(self, descriptors: Descriptors) -> None:
        self._wakeup = descriptors.wakeup
        self.buffer = mmap.mmap(descriptors.events, BUFFER_BYTES)
        self.buffer.seek(FIRST_AT)
        self.open = True  # whether text may go straight into it
        self._warnings: list[Warned] = []
        self._doorbell = socket.socket(fileno=descriptors.doorbell)
        self._lock = threading.RLock()
        self._syncing = False
        self._received = b""
        self._unread = select.poll()
        self.written = select.poll()  # the same, for `write`, since two threads can't share one
        # The doorbell goes last: the agent rings it before it empties stderr.
        for fd in (descriptors.stdout_reader, descriptors.stderr_reader, descriptors.doorbell):
            self._unread.register(fd, select.POLLIN)
            self.written.register(fd, select.POLLIN)
        self.on_native_warning: Callable[[Warned], None] = self.emit
        self.diverting: set[object] = set()  # whatever may want some thread's output now
        self.divert: Callable[[RankEvent], bool] = lambda event: False
        self.forked = False  # a child of the rank writes to the descriptors instead
        os.register_at_fork(after_in_child=self._leave_to_the_parent)
        start_service_thread("bell", self._answer_doorbell)

    def emit(self, event: RankEvent) -> None:
        if not (self.forked or self.divert(event)):
            self.send(event)

    def send(self, event: RankEvent) -> None:
        data = memoryview(encode_event(event))
        with self._lock:
            self.catch_up()
            try:
                self.open = False  # or another thread's text could land inside a long event
                while data:
                    if self.buffer.tell() == BUFFER_BYTES:
                        self._rewind()
                    data = data[self.buffer.write(data[: BUFFER_BYTES - self.buffer.tell()]) :]
            finally:
                self.open = True
            self.wake_agent()
            self._hand_over_warnings()

    def wake_agent(self) -> None:
        self.buffer[ASLEEP_AT] = 0
        with contextlib.suppress(BlockingIOError):  # it has been woken often enough
            os.write(self._wakeup, b".")

    def _rewind(self) -> None:
        # If this is interrupted, the buffer stays full and the next event does it again.
        self.buffer[FULL_AT] = 1
        while self.buffer[FULL_AT]:
            self._sync()
        self.buffer.seek(FIRST_AT)

    def _leave_to_the_parent(self) -> None:
        self.forked, self.open = True, False

    def catch_up(self) -> None:
        """Returns once the agent has taken all descriptor text, and handed back its warnings."""
        if self.forked:
            return
        with self._lock:
            if not self._syncing and self._unread.poll(0):
                self._sync()
                self._hand_over_warnings()

    def flush_descriptors(self) -> None:
        for stream in (sys.__stdout__, sys.__stderr__):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()  # type: ignore[union-attr]
        _libc.fflush(None)
        self.catch_up()

    def _sync(self) -> None:
        self._syncing = True  # a signal handler or finaliser may print meanwhile
        try:
            with contextlib.suppress(BlockingIOError):  # an answer that an interrupt left behind
                self._received += self._doorbell.recv(1 << 20, socket.MSG_DONTWAIT)
            answered = self._received.count(b"]\n")
            self._doorbell.sendall(b"?")
            while self._received.count(b"]\n") == answered:
                self._received += self._doorbell.recv(1 << 16)
            *answers, self._received = self._received.split(b"\n")
            for answer in filter(None, answers):
                self._warnings += msgspec.json.decode(answer, type=list[Warned])
        finally:
            self._syncing = False

    def _hand_over_warnings(self) -> None:
        warnings, self._warnings = self._warnings, []
        for warning in warnings:
            self.on_native_warning(warning)

    def _answer_doorbell(self) -> None:
        bell = select.poll()
        bell.register(self._doorbell, select.POLLIN)
        while bell.poll()[0][1] == select.POLLIN:
            self.catch_up()
            time.sleep(0.05)
