"""The probes that an agent has running. Each is a process, so that none can stall the agent."""

import os
import select
import subprocess

import msgspec

from ddpkernel.protocol.hosts import Probed, python_command
from ddpkernel.protocol.stacks import Probe


class Probes:
    def __init__(self) -> None:
        self.outputs = select.epoll()
        self._running: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}

    def start(self, name: str, pid: int, probe: Probe) -> None:
        arguments = [str(pid), msgspec.json.encode(probe).decode()]
        process = subprocess.Popen(
            [*python_command("ddpkernel.host.probe"), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        process.returncode = 0  # the agent reaps every child itself
        assert process.stdout is not None
        self._running[process.stdout.fileno()] = (name, process)
        self.outputs.register(process.stdout, select.EPOLLIN)

    def stop(self, name: str) -> None:
        for its_name, process in self._running.values():
            if its_name == name and process.stdin:
                process.stdin.close()

    def read(self) -> list[Probed]:
        reports = []
        for descriptor, _ in self.outputs.poll(0):
            name, process = self._running[descriptor]
            reports.append(Probed(name, os.read(descriptor, 1 << 16)))
            if not reports[-1].data:
                self.stop(name)
                self.outputs.unregister(descriptor)
                del self._running[descriptor]
                assert process.stdout is not None
                process.stdout.close()
        return reports
