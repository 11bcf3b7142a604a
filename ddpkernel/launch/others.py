"""Any other of ipyparallel's launchers, set up by its own settings in the config file."""

import contextlib
import subprocess
from typing import Any

from ipyparallel.cluster.launcher import BatchSystemLauncher, find_launcher_class

from ddpkernel.launch.batch import CORRECTED
from ddpkernel.launch.common import (
    LaunchContext,
    has_ended,
    last_words,
    log_lines,
    refusals,
    stop_processes,
)
from ddpkernel.protocol.launches import Progress


class Other:
    def __init__(self, context: LaunchContext) -> None:
        self._context, self._nodes = context, context.target.nodes or 1
        self._launcher: Any = None
        self._beyond_reach: list[str] = []

    def start(self) -> None:
        context = self._context
        name, traits = context.target.launcher, context.traits()
        kind: Any = CORRECTED.get(name) or find_launcher_class(name, "engine")
        launcher = kind(engine_cmd=context.agent_command(context.bootstrap_file()), **traits)
        with refusals():
            launcher.start(self._nodes)
        self._launcher = launcher

    def start_again(self, hosts: list[str]) -> None:
        self._beyond_reach = hosts

    def poll(self) -> Progress:
        name, words = self._context.target.launcher, last_words(log_lines(self._launcher))
        refusal = f"The {name} launcher can't start one host again."
        ended = dict.fromkeys(self._beyond_reach, refusal)
        if isinstance(self._launcher, BatchSystemLauncher):  # ipyparallel can't poll these
            waiting = f"Submitted {name} job {self._launcher.job_id}. An interrupt cancels it."
            return Progress(self._nodes, f"{waiting}\n{words}".strip(), ended, blocked=True)
        finished = (words or f"The {name} launcher ended.") if has_ended(self._launcher) else ""
        return Progress(self._nodes, ended=ended, finished=finished)

    def stop(self) -> None:
        if isinstance(self._launcher, BatchSystemLauncher):
            with contextlib.suppress(subprocess.CalledProcessError):  # it has ended already
                self._launcher.stop()
        elif self._launcher:
            stop_processes([self._launcher])
