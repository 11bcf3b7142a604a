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
from dataclasses import dataclass
from typing import NamedTuple

from ddpkernel.rank.compat import gloo_buffers

_WATCHED = re.compile(r"tfd:\s*(\d+) .* data:\s*([0-9a-f]+) .* ino:([0-9a-f]+)")
_EPOLL_CTL_MOD = 3
_EPOLL_EVENT = struct.Struct("=IQ" if platform.machine() == "x86_64" else "IQ")
_CLOSING_SECONDS = 0.2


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


def open_files() -> set[tuple[int, str]]:
    files = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            files.add((int(name), os.readlink(f"/proc/self/fd/{name}")))
    return files


def loops_since(before: set[tuple[int, str]]) -> list[Loop]:
    """The loops that listen on a socket opened since then."""
    now = open_files()
    new = {int(link[8:-1]) for _, link in now - before if link.startswith("socket:[")}
    loops = []
    for epoll in (fd for fd, link in now if link == "anon_inode:[eventpoll]"):
        watched = _watched(epoll)
        for fd, _, inode in watched:
            if inode in new and (duplicate := _duplicate(fd, inode)):
                with duplicate:
                    if _listens(duplicate) and not _is_pythons(epoll):
                        loops.append(Loop(epoll, inode, _contexts(watched)))
    return loops


def abort(loops: list[Loop]) -> None:
    # Gloo closes the other descriptors as soon as one fails, so all are duplicated first.
    duplicates = []
    for loop in loops:
        connections, loop.aborted_at = _connections(loop), time.monotonic()
        loop.contexts.update(_contexts(connections))  # it may have connected lazily
        duplicates += [_duplicate(fd, inode) for fd, _, inode in connections]
    for duplicate in filter(None, duplicates):
        with duplicate, contextlib.suppress(OSError):
            duplicate.shutdown(socket.SHUT_RDWR)


def wake_stranded(loops: list[Loop]) -> bool:
    """After an abort, and while the group is held. False if gloo has yet to notice it."""
    for loop in loops:
        for connection in _connections(loop):
            if time.monotonic() - loop.aborted_at < _CLOSING_SECONDS:
                return False
            _silence(loop, connection)
    gloo_buffers.wake({context for loop in loops for context in loop.contexts})
    return True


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
    try:
        return os.readlink(f"/proc/self/fd/{fd}") == f"socket:[{inode}]"
    except OSError:
        return False


def _contexts(watched: list[_Watched]) -> set[int]:
    return {context for one in watched for context in gloo_buffers.contexts_of(one.handler)}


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


def _listens(candidate: socket.socket) -> bool:
    is_tcp = candidate.family in (socket.AF_INET, socket.AF_INET6)
    return is_tcp and bool(candidate.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


def _is_pythons(epoll: int) -> bool:
    """Python, libuv and ZeroMQ close their loops on exec, and gloo doesn't."""
    return not os.get_inheritable(epoll)
