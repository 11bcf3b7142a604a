"""sys.stdout and sys.stderr on a rank."""

import ctypes
import io
import logging
import os
import sys
from typing import Any

from ddpkernel.boundary import contained
from ddpkernel.protocol.event_buffer import ASLEEP_AT, TEXT
from ddpkernel.protocol.events import Logged, Write
from ddpkernel.rank import patches
from ddpkernel.rank.compat.c10d import untraced
from ddpkernel.rank.output.event_writer import EventWriter

_PIECE = 1 << 16
_LINE_BUFFERED = 1
_HANDLER = logging.StreamHandler.emit.__code__


class EventStream(io.TextIOBase):
    encoding = "UTF-8"
    errors = "backslashreplace"

    def __init__(self, name: str, fd: int, event_writer: EventWriter) -> None:
        self.name = name
        self._fd = fd
        self._event_writer = event_writer
        self._record, self._mid_line = TEXT[name], False
        self._forked_text = ""
        self.buffer = _SharedFile(fd, "wb", closefd=False)

    @untraced
    def write(self, text: str) -> int:
        writer, mid_line, self._mid_line = self._event_writer, self._mid_line, False
        try:
            # Most of a flood: plain text, with nothing before it on a descriptor. A line's end is
            # not checked, which leaves one system call for each print.
            plain = type(text) is str and "\0" not in text and not writer.diverting
            if plain and (
                (mid_line or not writer.written.poll(0))
                if text == "\n"
                else not (len(text) > _PIECE or text[-1:] == "\n" or writer.written.poll(0))
            ):
                record = self._record % text.encode()
                if writer.open:  # no other thread runs between this and the write
                    writer.buffer.write(record)
                    if writer.buffer[ASLEEP_AT]:
                        writer.wake_agent()
                    self._mid_line = text != "\n"
                    return len(text)
        except (ValueError, RuntimeError):  # it is full, the text has surrogates, or a thread polls
            pass
        return self._write_as_event(text)

    def _write_as_event(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if self._event_writer.forked:
            # Whole lines, so that those of several workers don't mix.
            self._forked_text += text
            if "\n" in text or "\r" in text:
                self.flush()
        elif type(text) is str and len(text) <= _PIECE:
            logged = text[1:] and text[-1] == "\n" and sys._getframe(2).f_code is _HANDLER
            self._event_writer.emit((Logged if logged else Write)(self.name, text))
        else:
            for start in range(0, len(text), _PIECE):
                self._event_writer.emit(Write(self.name, str.__str__(text[start : start + _PIECE])))
        return len(text)

    def flush(self) -> None:
        data, self._forked_text = self._forked_text.encode(errors=self.errors), ""
        while data:
            data = data[os.write(self._fd, data) :]

    @property
    def is_read_by_the_front(self) -> bool:
        return not self._event_writer.forked

    def fileno(self) -> int:
        return self._fd

    def writable(self) -> bool:
        return True

    def reconfigure(self, **options: Any) -> None:
        """Scripts ask for line buffering or UTF-8, and have both already."""

    def close(self) -> None:
        """Later cells need the stream."""


class _SharedFile(io.FileIO):
    def close(self) -> None:
        """A TextIOWrapper that the user put around it would close it when collected."""


def capture_streams(event_writer: EventWriter) -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream is not None:
            stream.reconfigure(line_buffering=True)
    libc = ctypes.CDLL(None)
    libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _LINE_BUFFERED, 0)
    patches.replace("sys:stdout", EventStream("stdout", 1, event_writer))
    patches.replace("sys:stderr", EventStream("stderr", 2, event_writer))
    patches.wrap_on_import("tqdm.std:tqdm.moveto", _moving_with_escapes)


def _moving_with_escapes(real: Any) -> Any:
    def moveto(bar: Any, rows: int) -> None:
        if getattr(bar.fp, "is_read_by_the_front", False):
            bar.fp.write(f"\x1b[{abs(rows)}{'B' if rows > 0 else 'A'}")
        else:
            real(bar, rows)

    return moveto


def restore_streams(ours: tuple[Any, ...]) -> None:
    """After a cell. A wrapper such as colorama's stays, and a stream that leads nowhere goes."""
    for name, stream in zip(("stdout", "stderr"), ours, strict=True):
        current = getattr(sys, name)
        with contained:
            current.flush()  # ipykernel does after each request, and stops serving if it raises
            if type(current).__module__ != "_io" or current.fileno() in (1, 2):
                continue
        setattr(sys, name, stream)
