"""The agent's handle on the process that has imported torch and forks the ranks."""

import os
import socket
import subprocess
import tempfile

import msgspec

from ddpkernel.protocol.environment import ADDED, Changes, changed, host_environment
from ddpkernel.protocol.hosts import RankSpec, python_command
from ddpkernel.protocol.placement import Inventory


class ZygoteGone(Exception):
    """Its message is the zygote's stderr."""


class Zygote:
    """A separate process, because one that forks must have no threads, and ZeroMQ has some."""

    def __init__(self, changes: Changes) -> None:
        self.changes, self.environment = changes, host_environment(changed(os.environ, changes))
        self._inventory: Inventory | None = None
        self.socket, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # As torchrun does for several ranks. Torch reads it on import.
        environment = _with_one_thread(self.environment)
        with far_end:
            self._process = subprocess.Popen(
                python_command("ddpkernel.rank.zygote"),
                stdin=far_end.fileno(),
                stdout=self._log,
                stderr=self._log,
                env=environment,
            )
        self.pid = self._process.pid

    def read_inventory(self) -> Inventory:
        """Waits until torch is imported."""
        self._inventory = self._inventory or msgspec.json.decode(self._receive(), type=Inventory)
        return self._inventory

    def end(self) -> None:
        # Its ranks live on.
        self.socket.close()
        self._log.close()

    def fork_rank(self, spec: RankSpec, descriptors: list[int]) -> int:
        return self._fork(msgspec.json.encode(spec), descriptors)

    def fork_store(self, listener: socket.socket) -> int:
        return self._fork(b"store", [listener.fileno()])

    def _fork(self, request: bytes, descriptors: list[int]) -> int:
        self.read_inventory()
        try:
            socket.send_fds(self.socket, [request], descriptors)
        except OSError:
            raise self._gone() from None
        return int(self._receive())

    def _receive(self) -> bytes:
        try:
            reply = self.socket.recv(1 << 16)
        except OSError:
            reply = b""
        if not reply:
            raise self._gone()
        return reply

    def _gone(self) -> ZygoteGone:
        self._log.seek(0)
        return ZygoteGone(self._log.read()[-4000:].decode(errors="replace"))


def _with_one_thread(environment: dict[str, str]) -> dict[str, str]:
    ours = {"OMP_NUM_THREADS": "1", ADDED: f"{environment[ADDED]} OMP_NUM_THREADS"}
    return environment if "OMP_NUM_THREADS" in environment else environment | ours


def spawn_rank(spec: RankSpec, descriptors: list[int], environment: dict[str, str]) -> int:
    """Starts a rank as a new interpreter. The agent reaps it by pid."""
    environment = environment if spec.alone else _with_one_thread(environment)
    with tempfile.TemporaryFile() as request:
        request.write(msgspec.json.encode([spec, descriptors]))
        request.seek(0)
        process = subprocess.Popen(
            python_command("ddpkernel.rank.main"),
            stdin=request,
            stdout=descriptors[0],
            stderr=descriptors[1],
            pass_fds=descriptors,
            env=environment | spec.environment,
        )
    process.returncode = 0  # or Popen would reap it behind our back
    return process.pid
