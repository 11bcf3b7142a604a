"""Holds TCP ports from when they are chosen until their server listens.

A port that is chosen and let go can be given to anyone, and ranks ask for many.
"""

import contextlib
import errno
import json
import socket
from collections.abc import Iterator
from pathlib import Path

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
    try:
        given = json.loads(Path(connection_file).read_bytes())
        if not isinstance(given, dict):
            raise ValueError("it holds no JSON object")
        ports = [int(given[name]) for name in _CHANNELS if name in given]
        if not all(0 <= port < 1 << 16 for port in ports):
            raise ValueError("a port is out of range")
    except FileNotFoundError:
        return []  # ipykernel writes it
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"The connection file {connection_file} can't be read: {error}") from None
    on_tcp = given.get("transport", "tcp") == "tcp" and "ip" in given
    return [(str(given["ip"]), port) for port in ports if on_tcp]
