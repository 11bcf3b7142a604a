"""Holds TCP ports from when they are chosen until their server listens.

A port that is chosen and let go can be given to anyone, and ranks ask for many.
"""

import contextlib
import errno
import json
import socket
from collections.abc import Iterator

from ddpkernel.protocol.errors import UsageError

_CHANNELS = ("shell_port", "iopub_port", "stdin_port", "control_port", "hb_port")


class Reservations(contextlib.ExitStack):
    def hold(self, ip: str, port: int = 0) -> int:
        """Linux now gives it to nobody who asks for any port, yet lets a server listen on it."""
        reservation = self.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((ip, port))
        return int(reservation.getsockname()[1])

    def hold_for_a_kernel(self, ip: str) -> dict[str, object]:
        """The settings that make a KernelManager use these ports."""
        return {"ip": ip, "cache_ports": False, **{name: self.hold(ip) for name in _CHANNELS}}


@contextlib.contextmanager
def holding_jupyters_ports(connection_file: str) -> Iterator[None]:
    with Reservations() as reservations:
        for ip, port in _addresses_in(connection_file):
            try:
                reservations.hold(ip, port)
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise UsageError(
                        f"Jupyter chose port {port} for the kernel, but another process has "
                        "taken it. Start the kernel again."
                    ) from None
        yield


def _addresses_in(connection_file: str) -> list[tuple[str, int]]:
    """No addresses for a missing or broken file, which is ipykernel's to write or report."""
    with (
        contextlib.suppress(OSError, ValueError, KeyError, TypeError),
        open(connection_file, encoding="utf-8") as file,
    ):
        given = json.load(file)
        if given["transport"] == "tcp":
            return [(given["ip"], int(given[name])) for name in _CHANNELS]
    return []
