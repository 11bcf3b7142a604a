"""The launching process. It outlives a killed kernel just long enough to release the job.

It answers each line of input with a Progress, and stops everything when its input closes.
"""

import os
import shutil
import signal
import sys
from collections.abc import Callable
from typing import Protocol

import msgspec
from traitlets.config import Config

from ddpkernel.config import config_files
from ddpkernel.launch.common import LaunchContext, Refused
from ddpkernel.launch.others import Other
from ddpkernel.launch.slurm import Slurm
from ddpkernel.launch.ssh import Ssh
from ddpkernel.protocol.launches import Order, Progress


class Launcher(Protocol):
    def start(self) -> None: ...
    def start_again(self, hosts: list[str]) -> None: ...
    def poll(self) -> Progress: ...
    def stop(self) -> None: ...


_OWN: dict[str, Callable[[LaunchContext], Launcher]] = {"ssh": Ssh, "slurm": Slurm}


def _serve(launch: Launcher, answers: int) -> None:
    again: list[str] | None = None
    while True:
        try:
            if again is None:
                launch.start()
            elif again:
                launch.start_again(again)
            progress = launch.poll()
        except (Refused, OSError) as error:
            progress = Progress(1, finished=str(error))
        os.write(answers, msgspec.json.encode(progress) + b"\n")
        if not (line := sys.stdin.buffer.readline()):
            return
        again = msgspec.json.decode(line, type=list[str])


def main() -> None:
    answers = os.dup(1)
    os.dup2(2, 1)  # a config file or a launcher may print
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    order, config = msgspec.json.decode(sys.stdin.buffer.readline(), type=Order), Config()
    for _, part in config_files():
        config.merge(part)
    context = LaunchContext(order, config)
    launch = _OWN.get(order.target.launcher, Other)(context)
    try:
        _serve(launch, answers)
    finally:
        try:
            launch.stop()
        finally:
            shutil.rmtree(context.directory, ignore_errors=True)
