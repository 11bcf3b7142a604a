"""One agent on each node of a Slurm job: a new one, or the allocation that the kernel is in."""

import contextlib
import os
import re
import shlex
import subprocess
import time
from typing import Any, NamedTuple

from ipyparallel.cluster.launcher import LocalProcessLauncher, SlurmEngineSetLauncher
from traitlets import CRegExp, Integer

from ddpkernel.launch import common
from ddpkernel.launch.common import LaunchContext, has_ended, last_words, log_lines, refusals
from ddpkernel.protocol.launches import Progress
from ddpkernel.protocol.placement import CPU_RANKS

# An agent gets its node's whole share, and the end of one must not end the others.
_SRUN = (
    "srun", "--ntasks-per-node=1", "--whole", "--overlap", "--cpu-bind=none", "--mpi=none",
    "--export=ALL", "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--label",
)  # fmt: skip
# The loop keeps the job for agents that were started again, in steps of their own.
_SCRIPT = """#!/bin/sh
#SBATCH --job-name=ddpkernel
#SBATCH --nodes={n}
#SBATCH --cpus-per-task={cpus}
#SBATCH --no-kill
#SBATCH --no-requeue
{srun} {program_and_args}
while squeue -h -s -j "$SLURM_JOB_ID" -o %i | grep -q '[.][0-9]'; do sleep 2; done
"""
_QUEUED = ("PENDING", "CONFIGURING", "REQUEUED", "SUSPENDED")
_TASK_ENDED = re.compile(r"srun: error: (\S+): tasks? ([0-9]+)")
_OF_ANOTHER_TASK = r"\s*(?!{}:)[0-9]+: "


class _Sbatch(SlurmEngineSetLauncher):  # type: ignore[misc]
    """ipyparallel takes the first number that is printed, and a site may print a banner."""

    job_id_regexp = CRegExp(r"(?m)^(?:Submitted batch job )?([0-9]+)(?:;\S+| on cluster \S+)?$")
    job_id_regexp_group = Integer(1)


class _State(NamedTuple):
    name: str
    reason: str = ""
    nodes: int = 1

    def text(self, job: str) -> str:
        reason = "" if self.reason in ("", "None") else f" ({self.reason})"
        return f"Slurm job {job} is {self.name}{reason}."


def _log(launcher: Any) -> list[str]:
    return [line for line in log_lines(launcher) if "support for cpu binding" not in line]


class Slurm:
    def __init__(self, context: LaunchContext) -> None:
        self._context, self._target = context, context.target
        self._job = os.environ.get("SLURM_JOB_ID", "")
        self._batch: Any = None  # if the job is ours
        self._first: Any = None  # whatever started all agents
        self._steps: dict[str, Any] = {}  # of single nodes, started again
        self._nodes, self._notice = self._target.nodes or 1, ""
        # They describe the step that started Jupyter, and srun would take them for options.
        for name in [n for n in os.environ if re.match("SLURM_(?!CONF|CLUSTERS|JWT)", n)]:
            del os.environ[name]

    def start(self) -> None:
        state = self._state() if self._job else None
        if state and state.name == "RUNNING":
            self._nodes = self._target.nodes or state.nodes
            self._first = self._step(self._nodes)
            if unused := " ".join(self._target.job_options):
                self._notice = f"Using the allocation that the kernel is in, so not {unused}."
        else:
            self._submit()

    def _submit(self) -> None:
        context, self._job = self._context, ""
        batch = _Sbatch(
            engine_cmd=context.agent_command(context.bootstrap_file()),
            default_template=_SCRIPT,
            output_template="",
            **context.traits(),
        )
        # The user's words go as arguments, never into the script.
        output = "--output=" + batch.output_file.replace("%", "%%")
        batch.submit_command = [*batch.submit_command, *self._target.job_options, output]
        batch.namespace = {"cpus": self._cpus(), "srun": shlex.join(_SRUN), **batch.namespace}
        with refusals():
            self._job = batch.start(self._nodes)
        self._batch = self._first = batch

    def _cpus(self) -> int:
        """One for each rank. Slurm's default would be one for all of a node's ranks."""
        if ranks := self._context.order.ranks:
            return -(-ranks // self._nodes)
        gpus = re.search(r"--gpus-per-node=(?:\S*:)?([0-9]+)", " ".join(self._target.job_options))
        return int(gpus[1]) if gpus and int(gpus[1]) else CPU_RANKS

    def _step(self, nodes: int, *options: str) -> Any:
        context = self._context
        command = [
            *_SRUN,
            f"--jobid={self._job}",
            f"--nodes={nodes}",
            f"--ntasks={nodes}",
            *options,
        ]
        command += context.agent_command(context.bootstrap_file())
        step = LocalProcessLauncher(cmd_and_args=command, **context.traits())
        with refusals():
            step.start()
        return step

    def start_again(self, hosts: list[str]) -> None:
        common.stop_processes([self._steps.pop(host) for host in hosts if host in self._steps], 0)
        self._steps.update({host: self._step(1, f"--nodelist={host}") for host in hosts})

    def _state(self) -> _State | None:
        """None while Slurm's controller gives no answer."""
        command = ["squeue", "--noheader", "--states=all", "-j", self._job, "-o", "%T|%r|%D"]
        with refusals(), contextlib.suppress(subprocess.TimeoutExpired):
            found = subprocess.run(command, capture_output=True, text=True, timeout=20)
            if match := re.search(r"(\w+)\|(.*)\|([0-9]+)", found.stdout):
                return _State(match[1], match[2], int(match[3]))
            if not found.returncode or "Invalid job id" in found.stderr:
                return _State("gone from the queue")
        return None

    def poll(self) -> Progress:
        state, deadline = self._state(), time.monotonic() + 1
        while state and state.name == "COMPLETING" and time.monotonic() < deadline:
            time.sleep(0.2)  # how it ended is known only afterwards
            state = self._state()
        if state is None:
            return Progress(self._nodes, waiting="Slurm's controller is not answering.")
        if state.name in _QUEUED or state.reason == "Prolog":
            hint = " An interrupt cancels it." if self._batch else ""
            blocked = state.name == "PENDING" and state.reason != "None"
            return Progress(self._nodes, state.text(self._job) + hint, blocked=blocked)
        lines, finished = _log(self._first), ""
        if state.name != "RUNNING":
            finished = f"{state.text(self._job)}\n{last_words(lines)}".strip()
        elif not (self._batch or self._steps) and has_ended(self._first):
            finished = last_words(lines) or "srun ended."
        return Progress(self._nodes, "", self._ended(lines), finished, self._notice)

    def _ended(self, lines: list[str]) -> dict[str, str]:
        ended = {}
        for match in filter(None, map(_TASK_ENDED.match, lines)):
            if match[1] not in self._steps:
                others = re.compile(_OF_ANOTHER_TASK.format(match[2]))
                ended[match[1]] = last_words(line for line in lines if not others.match(line))
        for host, step in self._steps.items():
            if has_ended(step):
                ended[host] = last_words(_log(step)) or "srun ended."
        return ended

    def stop(self) -> None:
        steps = [*self._steps.values(), *([self._first] if self._first and not self._batch else [])]
        common.stop_processes(steps)
        if self._batch:
            deadline = time.monotonic() + common.FAREWELL_SECONDS
            while time.monotonic() < deadline and (s := self._state()) and s.name == "RUNNING":
                time.sleep(0.25)
            with contextlib.suppress(subprocess.CalledProcessError):  # it has ended already
                self._batch.stop()
