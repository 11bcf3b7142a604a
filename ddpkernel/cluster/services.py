"""The processes that ranks need, started early so that torch is imported while Jupyter connects."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable

import msgspec
import zmq
import zmq.asyncio

from ddpkernel.model import hosts
from ddpkernel.model.environment import host_environment

_BUFFER_BYTES = 1 << 17


class Child:
    """A process that ends when its input closes, as it does however the kernel ends."""

    def __init__(self, module: str, *arguments: str, environment: dict[str, str]) -> None:
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        lifeline, self._lifeline = os.pipe()
        self._stdout, far_end = os.pipe()
        # Its own session, or Jupyter's SIGKILL would take it before it could clean up.
        self._process = subprocess.Popen(
            [*hosts.python_command(module), *arguments],
            stdin=lifeline,
            stdout=far_end,
            stderr=self._stderr,
            env=environment,
            start_new_session=True,
        )
        os.close(lifeline)
        os.close(far_end)

    def send_line(self, line: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):  # watch will report it
            os.write(self._lifeline, line + b"\n")

    async def watch(self, on_line: Callable[[bytes], None]) -> str:
        """Returns its stderr once it has ended."""
        reader = asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        with open(self._stdout, "rb", buffering=0) as pipe:
            transport, _ = await asyncio.get_running_loop().connect_read_pipe(
                lambda: protocol, pipe
            )
            with contextlib.closing(transport):
                async for line in reader:
                    on_line(line)
        self._stderr.seek(0)
        return self._stderr.read()[-4000:].decode(errors="replace").strip()

    def release(self) -> None:
        os.close(self._lifeline)

    def wait(self) -> None:
        try:
            self._process.wait(2)
        except subprocess.TimeoutExpired:
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)  # what it left, if it was killed


class Services:
    def __init__(self) -> None:
        environment = host_environment(os.environ)
        self.agent = Child("ddpkernel.host.agent", environment=environment)
        self.directory = tempfile.mkdtemp(prefix="ddpkernel-")  # only this user can enter it
        self.controller = Child(
            "ddpkernel.cluster.controller", self.directory, environment=environment
        )
        self.link = zmq.asyncio.Context.instance().socket(zmq.ROUTER)
        # A CurveZMQ client has to know the server's public key, so that is the secret.
        public_key, self.link.curve_secretkey = zmq.curve_keypair()
        self.link.curve_server = True
        self.link.rcvhwm, self.link.rcvbuf, self.link.sndhwm = 2, _BUFFER_BYTES, 0
        self.link.linger = 0
        self.link.bind("tcp://127.0.0.1:*")
        address = self.link.getsockopt_string(zmq.LAST_ENDPOINT)
        self.agent.send_line(msgspec.json.encode(hosts.Bootstrap(address, public_key.decode())))
        self._closed = False

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.agent.release()
            self.agent.wait()
            self.controller.release()
            self.controller.wait()
            shutil.rmtree(self.directory, ignore_errors=True)
