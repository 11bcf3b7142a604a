"""Wakes the threads that gloo forgets when a connection closes in the middle of a message.

Gloo fails the operations that are waiting to start, but not one that is being read or written. Its
thread sleeps on in the message's buffer until the timeout, and nothing in torch's interface reaches
it. The kernel says which address a thread sleeps on, which finds the buffer, and gloo's own method
then gives it the error that it missed.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Collection, Iterator

from ddpkernel.rank.compat import c10d
from ddpkernel.rank.compat.memory import WORD, words_at

_BUFFER_TABLE = "_ZTVN4gloo9transport3tcp13UnboundBufferE"
_CONTEXT_TABLE = "_ZTVN4gloo9transport3tcp7ContextE"
_SIGNAL = (
    "_ZN4gloo9transport3tcp13UnboundBuffer15signalExceptionENSt15__exception_ptr13exception_ptrE"
)
# How far into a buffer its two condition variables lie: past its mutex, and short of its end.
_SLEEPS_AT = range(64, 200, WORD)
_MESSAGE = b"Connection closed by peer, in the middle of a message"


def contexts_of(address: int) -> set[int]:
    """A connection and a buffer each point to their group's context from an early field."""
    return {word for word in words_at(address, 8) if _is_a(_CONTEXT_TABLE, word)}


def wake(contexts: Collection[int]) -> None:
    # Only once their connections are closed. Then nothing else can wake or free the buffer.
    for address in _slept_on() if contexts else ():
        for buffer in _buffers_around(address):
            if not contexts_of(buffer).isdisjoint(contexts):
                _fail(buffer)


def _buffers_around(address: int) -> Iterator[int]:
    start, table = address - address % WORD - _SLEEPS_AT[-1], _address(_BUFFER_TABLE)
    for at, word in enumerate(words_at(start, len(_SLEEPS_AT)) if table and start > 0 else ()):
        if word == table + 2 * WORD:
            yield start + at * WORD


def _slept_on() -> Iterator[int]:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError, IndexError):  # it has ended, or is running
            with open(f"/proc/self/task/{thread}/syscall") as call:
                first_argument = call.read().split()[1]
            yield int(first_argument, 16)


def _is_a(table: str, address: int) -> bool:
    # An object starts with a pointer to the third word of its class's table.
    return bool(_address(table)) and words_at(address, 1) == [_address(table) + 2 * WORD]


@functools.cache
def _address(symbol: str) -> int:
    """0 in a build that hides it, where a stranded rank can only be replaced."""
    try:
        return ctypes.cast(c10d.native_library()[symbol], ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0


def _call(symbol: str, *arguments: object) -> int:
    function = ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * len(arguments))
    return int(function(_address(symbol))(*arguments) or 0)


def _fail(buffer: int) -> None:
    """buffer->signalException(std::make_exception_ptr(std::runtime_error(_MESSAGE)))"""
    if _address(_SIGNAL):
        error, pointer = _call("__cxa_allocate_exception", 8 * WORD), ctypes.c_void_p()
        kind, destructor = _address("_ZTISt13runtime_error"), _address("_ZNSt13runtime_errorD1Ev")
        _call("__cxa_init_primary_exception", error, kind, destructor)
        _call("_ZNSt13runtime_errorC1EPKc", error, _MESSAGE)
        _call("_ZNSt15__exception_ptr13exception_ptrC1EPv", ctypes.byref(pointer), error)
        _call(_SIGNAL, buffer, ctypes.byref(pointer))
