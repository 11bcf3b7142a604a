"""One rank as its agent sees it: a pid, and the far ends of its descriptors."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import socket
import struct
import sys
import termios

import msgspec

from ddpkernel.protocol.event_buffer import ASLEEP_AT, BUFFER_BYTES, FIRST_AT, FULL_AT
from ddpkernel.protocol.events import Warned
from ddpkernel.protocol.hosts import Emitted, Exited
from ddpkernel.protocol.snapshots import LAST_OP_BYTES, LAST_OP_SEQ_BYTES, LastOp
from ddpkernel.protocol.torch_logs import extract_warnings

_F_SETPIPE_SZ = 1031
_MFD_CLOEXEC = 1
_PIPE_BYTES = 1 << 18
_MOST_WARNINGS = 100
_LOOKS_UNTIL_ASLEEP = 2


def read_available(fd: int, size: int | None = None) -> bytes:
    size = _available(fd) if size is None else size
    return os.read(fd, size) if size else b""


def _available(fd: int) -> int:
    return int(struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, b"\0\0\0\0"))[0])


def memory_file() -> int:
    # Conda's Python is built against a libc so old that it has no os.memfd_create.
    fd = int(ctypes.CDLL(None, use_errno=True).memfd_create(b"ddpkernel", _MFD_CLOEXEC))
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


class RankProcess:
    """The rank's side of this protocol is in rank/output/event_writer.py.

    The agent keeps both ends of each pipe, so none ever reports end of file.
    """

    def __init__(self, uid: str, shared: list[int]) -> None:
        self.uid, self._shared = uid, shared
        self.pid = 0
        self._pipes = [os.pipe() for _ in range(4)]
        self._stdout, self._stderr, self._wakeup, self._crash = (r for r, _ in self._pipes)
        for fd in (self._stdout, self._stderr):
            with contextlib.suppress(OSError):  # past the user's quota, pipes keep their size
                fcntl.fcntl(fd, _F_SETPIPE_SZ, _PIPE_BYTES)
        os.set_blocking(self._pipes[3][1], False)  # a crashing rank must never wait for us
        os.set_blocking(self._pipes[2][1], False)
        self._doorbell, self._far_doorbell = socket.socketpair()
        self._last_op = memory_file()
        os.ftruncate(self._last_op, LAST_OP_BYTES)
        self._events = memory_file()
        os.ftruncate(self._events, BUFFER_BYTES)
        self._buffer, self._read_to = mmap.mmap(self._events, BUFFER_BYTES), FIRST_AT
        self._buffer[ASLEEP_AT] = 1
        self._idle_looks = _LOOKS_UNTIL_ASLEEP + 1
        self._rung = False
        self._warnings: dict[Warned, None] = {}

    @property
    def far_ends(self) -> list[int]:
        # In the order of protocol.hosts.Descriptors.
        stdout, stderr, wakeup, crash = (w for _, w in self._pipes)
        doorbell = self._far_doorbell.fileno()
        return [
            stdout,
            stderr,
            wakeup,
            doorbell,
            crash,
            self._last_op,
            self._events,
            self._stdout,
            self._stderr,
            *self._shared,
        ]

    @property
    def watched(self) -> list[int]:
        return [self._stdout, self._stderr, self._wakeup, self._doorbell.fileno()]

    def collect(self) -> tuple[Emitted | None, bool]:
        """What the rank has written, and whether it was waiting for us to take that."""
        asked = bool(read_available(self._doorbell.fileno()))
        # Sizes first: the rank emits nothing while a descriptor holds text, so whatever is
        # in the buffer now was written before these bytes.
        stdout_size, stderr_size = _available(self._stdout), _available(self._stderr)
        events = self._take_events()
        if stderr_size and not (self._rung or asked):
            # Before the pipe empties, or the rank could miss a warning that is in our hands.
            self._doorbell.sendall(b"\n")
            self._rung = True
        stdout = read_available(self._stdout, stdout_size)
        stderr, warnings = extract_warnings(read_available(self._stderr, stderr_size))
        if len(self._warnings) < _MOST_WARNINGS:
            self._warnings.update(dict.fromkeys(warnings))
        if asked:
            self._answer()
        emitted = Emitted(self.uid, events, stdout, stderr)
        return emitted if events or stdout or stderr else None, asked

    @property
    def awake(self) -> bool:
        """Whether its buffer needs another look, even if nothing wakes us."""
        return self._idle_looks <= _LOOKS_UNTIL_ASLEEP

    def _take_events(self) -> bytes:
        woken, full = read_available(self._wakeup), self._buffer[FULL_AT]
        end = self._buffer.find(b"\0", self._read_to) % (BUFFER_BYTES + 1)
        events, self._read_to = self._buffer[self._read_to : end], end
        if full:
            self._buffer[FIRST_AT:end], self._read_to = bytes(end - FIRST_AT), FIRST_AT
            self._buffer[FULL_AT] = 0
        self._idle_looks = 0 if events or woken else self._idle_looks + 1
        # One more look follows, for a write that came before the rank saw this.
        self._buffer[ASLEEP_AT] = self._idle_looks >= _LOOKS_UNTIL_ASLEEP
        return events

    def _answer(self) -> None:
        # Cut to fit the socket's buffer, so that a stopped rank can't block the agent.
        warnings = [Warned(w.category, w.message[:1500], w.location, True) for w in self._warnings]
        self._doorbell.sendall(msgspec.json.encode(warnings[:_MOST_WARNINGS]) + b"\n")
        self._warnings, self._rung = {}, False

    def obituary(self, status: int) -> Exited:
        stacks = read_available(self._crash).decode(errors="replace")
        return Exited(self.uid, status, stacks, self._read_last_op(), tuple(self._warnings))

    def _read_last_op(self) -> LastOp | None:
        record = os.pread(self._last_op, LAST_OP_BYTES, 0)
        seq = int.from_bytes(record[:LAST_OP_SEQ_BYTES], sys.byteorder)
        try:
            op = msgspec.json.decode(record[LAST_OP_SEQ_BYTES:].partition(b"\0")[0], type=LastOp)
        except msgspec.DecodeError:
            return None
        return msgspec.structs.replace(op, seq=seq)

    def close(self) -> None:
        for fd in (*(end for pipe in self._pipes for end in pipe), self._last_op, self._events):
            os.close(fd)
        self._buffer.close()
        self._doorbell.close()
        self._far_doorbell.close()
