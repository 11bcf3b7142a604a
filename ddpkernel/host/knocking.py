"""Finds out which other hosts this one can reach. Their systems answer, however busy they are."""

import contextlib
import errno
import socket
from collections.abc import Mapping


class Knocker:
    def __init__(self) -> None:
        self._knocks: dict[str, tuple[socket.socket, int]] = {}

    def knock(self, doors: Mapping[str, tuple[str, int]]) -> frozenset[str]:
        """Never waits: it returns the hosts that answered the round before."""
        answered = frozenset(name for name, knock in self._knocks.items() if _was_refused(*knock))
        self._knocks = {}
        for name, door in doors.items():
            with contextlib.suppress(OSError):
                caller = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
                self._knocks[name] = caller, caller.connect_ex(door)
        return answered


def closed_door() -> socket.socket:
    """A port that is ours and accepts nothing, so that a knock on it is refused."""
    door = socket.socket()
    door.bind(("", 0))
    return door


def _was_refused(caller: socket.socket, at_once: int) -> bool:
    with caller:
        return errno.ECONNREFUSED in (
            at_once,
            caller.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR),
        )
