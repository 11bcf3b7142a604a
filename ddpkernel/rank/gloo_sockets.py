"""Frees a rank that is blocked in gloo, by shutting down that group's own sockets.

Nothing else does: gloo ignores both abort() and signals. Each gloo device has one epoll loop,
which watches its listening socket and its connections and nothing else. That is how its sockets
are told from the user's and ZeroMQ's.
"""

import contextlib
import os
import re
import socket
from typing import NamedTuple

_WATCHED = re.compile(r"tfd:\s*(\d+) .* ino:([0-9a-f]+)")


class Loop(NamedTuple):
    epoll: int
    listener: int  # an inode, which proves that the descriptor number is still this loop's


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
        for fd, inode in _watched(epoll).items():
            if inode in new and (duplicate := _duplicate(fd, inode)):
                with duplicate:
                    if _listens(duplicate) and not _is_pythons(epoll):
                        loops.append(Loop(epoll, inode))
    return loops


def cut(loops: list[Loop]) -> None:
    # Gloo closes the other descriptors as soon as one fails, so all are duplicated first.
    duplicates = [
        _duplicate(fd, inode)
        for loop in loops
        if loop.listener in (watched := _watched(loop.epoll)).values()
        for fd, inode in watched.items()
        if inode != loop.listener
    ]
    for duplicate in filter(None, duplicates):
        with duplicate, contextlib.suppress(OSError):
            duplicate.shutdown(socket.SHUT_RDWR)


def _watched(epoll: int) -> dict[int, int]:
    try:
        with open(f"/proc/self/fdinfo/{epoll}") as info:
            return {int(fd): int(inode, 16) for fd, inode in _WATCHED.findall(info.read())}
    except OSError:
        return {}


def _duplicate(fd: int, inode: int) -> socket.socket | None:
    try:
        copy = os.dup(fd)
    except OSError:
        return None
    if os.readlink(f"/proc/self/fd/{copy}") != f"socket:[{inode}]":
        os.close(copy)
        return None
    return socket.socket(fileno=copy)


def _listens(candidate: socket.socket) -> bool:
    is_tcp = candidate.family in (socket.AF_INET, socket.AF_INET6)
    return is_tcp and bool(candidate.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


def _is_pythons(epoll: int) -> bool:
    """Python, libuv and ZeroMQ close their loops on exec, and gloo doesn't."""
    return not os.get_inheritable(epoll)
