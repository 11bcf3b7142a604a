"""The processes and sockets that one set of hosts needs.

The first are started early, so that torch is imported while Jupyter connects.
"""

import os
import shutil
import socket
import tempfile
from typing import Any

import msgspec
import psutil
import zmq
import zmq.asyncio

from ddpkernel import __version__
from ddpkernel.cluster.child import Child
from ddpkernel.compat import curve
from ddpkernel.compat.features import ENCRYPTION
from ddpkernel.protocol import hosts
from ddpkernel.protocol.environment import carried_over, host_environment
from ddpkernel.protocol.errors import UsageError
from ddpkernel.protocol.launches import Target
from ddpkernel.protocol.network import EVERYWHERE, LOOPBACK
from ddpkernel.workdir import WorkingDirectory

_BUFFER_BYTES = 1 << 17


class Workspace:
    """A directory that only this user can enter, and that goes when the kernel does."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="ddpkernel-")
        self._working_directory = WorkingDirectory()
        # A rank may write a last file as it goes.
        script = 'read _; rm -rf -- "$0" || { sleep 2; rm -rf -- "$0"; }'
        self._janitor = Child(["/bin/sh", "-c", script, self.path], {"PATH": os.defpath})

    def restore(self) -> None:
        """Before new processes or files. A cleaner of old files may have been at work."""
        self._working_directory.restore()
        os.makedirs(self.path, 0o700, exist_ok=True)
        if (found := os.lstat(self.path)).st_uid != os.getuid() or found.st_mode & 0o077:
            raise UsageError(
                f"The kernel's directory {self.path} was removed, and the one now there is not "
                "private to you. Remove it, or restart the kernel."
            )

    def close(self) -> None:
        self._janitor.release()
        self._janitor.wait()


class Services:
    def __init__(self, workspace: Workspace, target: Target) -> None:
        self.workspace, self.target = workspace, target
        if not (target.local or ENCRYPTION.available()):
            raise UsageError(ENCRYPTION.sentence)
        self._addresses, self.ip = _where_to_listen(target)
        workspace.restore()
        environment = host_environment(os.environ)
        # The agent itself, or the process that launches agents elsewhere.
        module = "ddpkernel.host.agent" if target.local else "ddpkernel.launch.main"
        self.starter = Child(hosts.python_command(module), environment if target.local else None)
        self.directory = tempfile.mkdtemp(prefix="run-", dir=workspace.path)
        controller = hosts.python_command("ddpkernel.cluster.controller")
        self.controller = Child([*controller, self.directory, self.ip], environment)
        self.key, self._secret_key = curve.keypair()
        self._sockets: list[zmq.asyncio.Socket] = []
        self.link, self._link_port = self.listen(rcvhwm=2, rcvbuf=_BUFFER_BYTES)
        if target.local:
            self.starter.send_line(msgspec.json.encode(self.bootstrap()))

    def listen(self, **options: Any) -> tuple[zmq.asyncio.Socket, int]:
        server = zmq.asyncio.Context.instance().socket(zmq.ROUTER)
        curve.serve(server, self._secret_key)
        for name, value in {"linger": 0, "sndhwm": 0, **options}.items():
            setattr(server, name, value)
        server.bind(f"tcp://{self.ip}:*")
        self._sockets.append(server)
        return server, int(server.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def bootstrap(self, pulse_port: int = 0) -> hosts.Bootstrap:
        common = (__version__, self.key, self._addresses, self._link_port)
        if self.target.local:
            return hosts.Bootstrap(*common)
        return hosts.Bootstrap(
            *common,
            pulse_port=pulse_port,
            timeout=self.target.timeout,
            directory=os.getcwd(),
            environment=carried_over(os.environ, self.target.variables),
        )

    def release(self) -> None:
        """Tells every process to end. Remote agents take the closing of the sockets for that."""
        self.starter.release()
        for server in self._sockets:
            server.close()
        self.controller.release()

    def wait(self) -> None:
        self.starter.wait()
        self.controller.wait()
        shutil.rmtree(self.directory, ignore_errors=True)


def _where_to_listen(target: Target) -> tuple[tuple[str, ...], str]:
    """The addresses that hosts should try, and the one to bind."""
    if target.local:
        return (LOOPBACK,), LOOPBACK
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    own = [
        entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and name in up
    ]
    if not target.address:
        return tuple(sorted(own, key=lambda address: address.startswith("127."))), EVERYWHERE
    try:
        address = socket.gethostbyname(target.address)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"--address {target.address!r} has no IPv4 address: {error}.") from None
    if address.startswith("127.") and target.address not in (address, "localhost"):
        others = ", ".join(one for one in own if not one.startswith("127."))
        raise UsageError(
            f"--address {target.address} is {address} here, which no other host can reach. "
            f"This machine's addresses are {others or 'all on loopback'}."
        )
    return (address,), address if address in own else EVERYWHERE
