"""What all launchers share: a private directory, the agent's command, and reading their words."""

import contextlib
import logging
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import psutil
from ipyparallel.cluster.launcher import LauncherError
from traitlets.config import Config

from ddpkernel.protocol.hosts import python_command
from ddpkernel.protocol.launches import Order

# For agents to notice that the kernel has gone, and ranks to flush their files.
FAREWELL_SECONDS = 1.5
_LAST_LINES = 12


class Refused(Exception):
    """Its message is the launcher's own."""


class LaunchContext:
    def __init__(self, order: Order, config: Config) -> None:
        self.order, self.target, self.config = order, order.target, config
        # A scheduler's nodes share the home directory, and rarely the temporary one.
        parent = Path(order.directory) if self.target.hosts else Path.home() / ".cache/ddpkernel"
        parent.mkdir(parents=True, exist_ok=True)
        self.directory = tempfile.mkdtemp(prefix="launch-", dir=parent)

    def new_file(self, suffix: str) -> str:
        descriptor, path = tempfile.mkstemp(suffix, dir=self.directory)
        os.close(descriptor)
        return path

    def bootstrap_file(self, name: str = "") -> str:
        bootstrap = msgspec.structs.replace(self.order.bootstrap, name=name)
        Path(path := self.new_file(".json")).write_bytes(msgspec.json.encode(bootstrap))
        return path

    @property
    def python(self) -> str:
        return self.target.python if self.target.hosts else os.path.expanduser(self.target.python)

    def agent_command(self, bootstrap_file: str) -> list[str]:
        return [*python_command("ddpkernel.host.remote", self.python), bootstrap_file]

    def traits(self) -> dict[str, Any]:
        # For any of ipyparallel's launchers.
        quiet = logging.Logger("launcher", logging.CRITICAL)
        common = {"work_dir": self.directory, "profile_dir": self.directory, "log": quiet}
        return {**common, "config": self.config, "output_file": self.new_file(".log")}


def log_lines(launcher: Any) -> list[str]:
    """Read afresh, since ipyparallel keeps its first reading."""
    with contextlib.suppress(OSError), open(launcher.output_file, "rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - (1 << 16), 0))
        return list(filter(str.strip, file.read().decode(errors="replace").splitlines()))
    return []


def last_words(lines: Iterable[str]) -> str:
    words = "\n".join(line[:300] for line in list(lines)[-_LAST_LINES:])
    if "No module named" in words or "No such file or directory" in words or "not found" in words:
        words += (
            "\nEach host needs ddpkernel and torch in a Python at the kernel's own path, "
            "or at the one that --python gives."
        )
    return words


def has_ended(launcher: Any) -> bool:
    return not launcher.process.is_running()


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """ipyparallel lets a command's complaint go to our stderr, and raises only its status."""
    with tempfile.TemporaryFile() as complaint:
        stderr = os.dup(2)
        os.dup2(complaint.fileno(), 2)
        try:
            yield
        except FileNotFoundError as error:
            raise Refused(f"{error.filename} was not found on this machine.") from None
        except (subprocess.CalledProcessError, LauncherError) as error:
            complaint.seek(0)
            raise Refused(complaint.read().decode(errors="replace").strip() or str(error)) from None
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def stop_processes(launchers: Iterable[Any], patience: float = FAREWELL_SECONDS) -> None:
    running = [launcher for launcher in launchers if launcher.process]
    for number in (signal.SIGTERM, signal.SIGKILL):
        deadline = time.monotonic() + patience
        while (running := [r for r in running if not has_ended(r)]) and time.monotonic() < deadline:
            time.sleep(0.02)
        for launcher in running:
            with contextlib.suppress(psutil.Error):
                launcher.signal(number)
        patience = FAREWELL_SECONDS
