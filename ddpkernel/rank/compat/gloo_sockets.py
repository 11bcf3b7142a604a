"""Frees a rank that is blocked in gloo, by shutting down that group's own sockets.

Nothing else does: gloo ignores both abort() and signals. Each gloo device has one epoll loop,
which watches its listening socket and its connections and nothing else. That is how its sockets
are told from the user's and ZeroMQ's.
"""

import contextlib
import ctypes
import os
import platform
import re
import select
import socket
import struct
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ddpkernel.rank.compat import gloo_buffers

_WATCHED = re.compile(r"tfd:\s*(\d+) .* data:\s*([0-9a-f]+) .* ino:([0-9a-f]+)")
_EPOLL_CTL_MOD = 3
_EPOLL_EVENT = struct.Struct("=IQ" if platform.machine() == "x86_64" else "IQ")
_CLOSING_SECONDS = 0.2
_FIRST_DESCRIPTORS = 32  # gloo makes its loops before any connection

_listeners: set[int] = set()  # of the loops that have been found


class _Watched(NamedTuple):
    fd: int
    handler: int  # the address of gloo's object for it
    inode: int


@dataclass
class Loop:
    epoll: int
    listener: int  # an inode, which proves that the descriptor number is still this loop's
    contexts: set[int]
    aborted_at: float = 0.0


def next_descriptors() -> list[int]:
    """The numbers that the next files to be opened will get."""
    numbers: list[int] = []
    with contextlib.suppress(OSError):
        while len(numbers) < _FIRST_DESCRIPTORS:
            numbers.append(os.open("/", os.O_PATH))
    for number in numbers:
        os.close(number)
    return numbers


def new_loops(likely: list[int]) -> list[Loop]:
    """Those not found before. It looks at every descriptor only if the `likely` ones have none."""
    return _unknown_loops(likely) or _unknown_loops(map(int, os.listdir("/proc/self/fd")))


def _unknown_loops(descriptors: Iterable[int]) -> list[Loop]:
    loops = []
    for epoll in (fd for fd in descriptors if _link(fd) == "anon_inode:[eventpoll]"):
        watched = _watched(epoll)
        if _listeners.isdisjoint(one.inode for one in watched):
            listener = next((one.inode for one in sorted(watched) if _listens(one)), None)
            if listener and not _is_pythons(epoll):
                _listeners.add(listener)
                loops.append(Loop(epoll, listener, _contexts(watched)))
    return loops


def abort(loops: list[Loop]) -> None:
    # Gloo closes the other descriptors as soon as one fails, so all are duplicated first.
    duplicates = []
    for loop in loops:
        connections, loop.aborted_at = _connections(loop), time.monotonic()
        loop.contexts = loop.contexts or _contexts(connections)  # it may have connected lazily
        duplicates += [_duplicate(fd, inode) for fd, _, inode in connections]
    for duplicate in filter(None, duplicates):
        with duplicate, contextlib.suppress(OSError):
            duplicate.shutdown(socket.SHUT_RDWR)


def wake_stranded(loops: list[Loop]) -> bool:
    """After an abort, and while the group is held. False if gloo has yet to notice it."""
    closed = []
    for loop in loops:
        if (
            connections := _connections(loop)
        ) and loop.aborted_at > time.monotonic() - _CLOSING_SECONDS:
            continue
        closed.append(loop)
        for connection in connections:
            _silence(loop, connection)
    gloo_buffers.wake({context for loop in closed for context in loop.contexts})
    return len(closed) == len(loops)


def _silence(loop: Loop, connection: _Watched) -> None:
    """Gloo never closes one whose message has lost its buffer, and would spin on it for ever."""
    event = _EPOLL_EVENT.pack(select.EPOLLONESHOT, connection.handler)
    ctypes.CDLL(None).epoll_ctl(loop.epoll, _EPOLL_CTL_MOD, connection.fd, event)


def _connections(loop: Loop) -> list[_Watched]:
    watched = _watched(loop.epoll)
    others = [one for one in watched if one.inode != loop.listener]
    # The loop also watches a descriptor that only wakes it.
    return (
        [one for one in others if _is_socket(one.fd, one.inode)]
        if len(others) < len(watched)
        else []
    )


def _is_socket(fd: int, inode: int) -> bool:
    return _link(fd) == f"socket:[{inode}]"


def _link(fd: int) -> str:
    try:
        return os.readlink(f"/proc/self/fd/{fd}")
    except OSError:
        return ""


def _contexts(watched: list[_Watched]) -> set[int]:
    """A loop's connections all belong to one."""
    return next(filter(None, (gloo_buffers.contexts_of(one.handler) for one in watched)), set())


def _watched(epoll: int) -> list[_Watched]:
    try:
        with open(f"/proc/self/fdinfo/{epoll}") as info:
            found = _WATCHED.findall(info.read())
    except OSError:
        return []
    return [_Watched(int(fd), int(data, 16), int(inode, 16)) for fd, data, inode in found]


def _duplicate(fd: int, inode: int) -> socket.socket | None:
    try:
        copy = os.dup(fd)
    except OSError:
        return None
    if not _is_socket(copy, inode):
        os.close(copy)
        return None
    return socket.socket(fileno=copy)


def _listens(watched: _Watched) -> bool:
    if (candidate := _duplicate(watched.fd, watched.inode)) is None:
        return False
    with candidate:
        is_tcp = candidate.family in (socket.AF_INET, socket.AF_INET6)
        return is_tcp and bool(candidate.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


def _is_pythons(epoll: int) -> bool:
    """Python, libuv and ZeroMQ close their loops on exec, and gloo doesn't."""
    return not os.get_inheritable(epoll)
