"""Finds out which other hosts this one can reach. Their systems answer, however busy they are."""

import contextlib
import errno
import socket
from collections.abc import Mapping


class ReachabilityCheck:
    def __init__(self) -> None:
        self._attempts: dict[str, tuple[socket.socket, int]] = {}

    def attempt(self, addresses: Mapping[str, tuple[str, int]]) -> frozenset[str]:
        # Never waits: it returns the hosts that answered the round before.
        answered = frozenset(
            name for name, attempt in self._attempts.items() if _was_refused(*attempt)
        )
        self._attempts = {}
        for name, address in addresses.items():
            with contextlib.suppress(OSError):
                caller = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
                self._attempts[name] = caller, caller.connect_ex(address)
        return answered


def bind_closed_port() -> socket.socket:
    """A port that is ours and accepts nothing, so that a connection to it is refused."""
    bound = socket.socket()
    bound.bind(("", 0))
    return bound


def _was_refused(caller: socket.socket, at_once: int) -> bool:
    with caller:
        return errno.ECONNREFUSED in (
            at_once,
            caller.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR),
        )
