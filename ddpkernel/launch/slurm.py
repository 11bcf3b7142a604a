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
from ddpkernel.launch.slurm_steps import gpus_by_node, sized, step_options
from ddpkernel.protocol.hosts import python_command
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
{cpus_directive}
#SBATCH --no-kill
#SBATCH --no-requeue
# The agents outlast SIGTERM, to save.
trap : TERM
# srun would take these for the step's own request.
unset SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_CPUS_PER_GPU
steps=$({list_steps} 2>/dev/null)
echo "$steps" | (
  while read -r options; do {srun} $options {program_and_args} </dev/null & done
  wait
)
while squeue -h -s -j "$SLURM_JOB_ID" -o %i | grep -q '[.][0-9]'; do sleep 2; done
"""
# They describe the job that Jupyter runs in, or would hide ours from squeue and scancel.
_NOT_OURS = re.compile("SLURM_(?!CONF|CLUSTERS|JWT)|SLURMD_|SQUEUE_|SCANCEL_|SRUN_CPUS_PER_TASK")
_OF_THE_OUTER_JOB = re.compile(r"\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK")
_QUEUED = ("PENDING", "CONFIGURING", "REQUEUED", "SUSPENDED")
_TASK_ENDED = re.compile(r"srun: error: (\S+): tasks? ([0-9]+)")
_OF_ANOTHER_TASK = r"\s*(?!{}:)[0-9]+: "


class _Sbatch(SlurmEngineSetLauncher):  # type: ignore[misc]
    """ipyparallel takes the first number that is printed, and a site may print a banner."""

    job_id_regexp = CRegExp(r"(?m)^(?:Submitted batch job )?([0-9]+)(?:;\S+| on cluster \S+)?$")
    job_id_regexp_group = Integer(1)

    def parse_job_id(self, output: str) -> Any:
        """With --clusters, later commands must go to the one that took the job."""
        if cluster := re.search(r"(?m)^(?:[0-9]+;|Submitted .* on cluster )(\S+)$", output):
            os.environ["SLURM_CLUSTERS"] = cluster[1]
        return super().parse_job_id(output)


class _State(NamedTuple):
    name: str
    reason: str = ""
    nodes: int = 1
    partition: str = ""
    time_left: str = ""  # [[days-]hours:]minutes:seconds

    @property
    def seconds_left(self) -> float:
        if not re.fullmatch("[-:0-9]+", self.time_left):
            return 1e9  # it has no limit
        parts = reversed(re.split("[-:]", self.time_left))
        return sum(int(n) * unit for n, unit in zip(parts, (1, 60, 3600, 86400), strict=False))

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
        self._first: list[Any] = []  # whatever started all agents
        self._steps: dict[str, Any] = {}  # of single nodes, started again
        self._nodes, self._notice = self._target.nodes or 1, ""
        for name in list(os.environ):
            if _NOT_OURS.match(name) or (self._job and _OF_THE_OUTER_JOB.fullmatch(name)):
                del os.environ[name]

    def start(self) -> None:
        state = self._state() if self._job else None
        gpus = gpus_by_node(self._job) if state else {}
        if state and state.name == "RUNNING" and self._fits(state, gpus):
            self._nodes = self._target.nodes or state.nodes
            chosen = dict(sorted(gpus.items(), key=lambda node: -node[1])[: self._nodes])
            self._first = [*map(self._step, step_options(chosen) or [sized(self._nodes)])]
            if unused := " ".join(self._target.job_options):
                self._notice = f"Using the allocation that the kernel is in, so not {unused}."
        else:
            self._submit()

    def _fits(self, state: _State, gpus: dict[str, int]) -> bool:
        """Whether the allocation that the kernel is in has what was asked for."""
        options = dict(option.split("=", 1) for option in self._target.job_options)
        partitions = options.get("--partition", state.partition).split(",")
        nodes, each = self._target.nodes or state.nodes, self._gpus_per_node()
        enough = not each or sum(count >= each for count in gpus.values()) >= nodes
        return enough and nodes <= state.nodes and state.partition in partitions

    def _gpus_per_node(self) -> int:
        gpus = re.search(r"--gpus-per-node=(?:\S*:)?([0-9]+)", " ".join(self._target.job_options))
        return int(gpus[1]) if gpus else 0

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
        list_steps = python_command("ddpkernel.launch.slurm_steps", context.python)
        has_cpus_per_gpu = "SBATCH_CPUS_PER_GPU" in os.environ or any(
            "--cpus-per-gpu" in word for word in batch.submit_command
        )
        ours = {
            "cpus": self._cpus(),
            # Slurm refuses the two together.
            "cpus_directive": f"#SBATCH --cpus-per-task={self._cpus()}" * (not has_cpus_per_gpu),
            "srun": shlex.join(_SRUN),
            "list_steps": shlex.join(list_steps),
        }
        batch.namespace = {**ours, **batch.namespace}
        with refusals():
            self._job = batch.start(self._nodes)
        self._batch, self._first = batch, [batch]

    def _cpus(self) -> int:
        """One for each rank. Slurm's default would be one for all of a node's ranks."""
        if ranks := self._context.order.ranks:
            return -(-ranks // self._nodes)
        return self._gpus_per_node() or CPU_RANKS

    def _step(self, options: list[str]) -> Any:
        context = self._context
        command = [*_SRUN, f"--jobid={self._job}", *options]
        command += context.agent_command(context.bootstrap_file())
        step = LocalProcessLauncher(cmd_and_args=command, **context.traits())
        with refusals():
            step.start()
        return step

    def start_again(self, hosts: list[str]) -> None:
        common.stop_processes([self._steps.pop(host) for host in hosts if host in self._steps], 0)
        gpus = gpus_by_node(self._job)
        for host in hosts:
            self._steps[host] = self._step(*step_options({host: gpus.get(host, 0)}))

    def _state(self) -> _State | None:
        """None while Slurm's controller gives no answer."""
        command = ["squeue", "--noheader", "--states=all", "-j", self._job, "-o", "%T|%r|%D|%P|%L"]
        with refusals(), contextlib.suppress(subprocess.TimeoutExpired):
            found = subprocess.run(command, capture_output=True, text=True, timeout=20)
            if match := re.search(r"(\w+)\|(.*)\|([0-9]+)\|(.*)\|(.*)", found.stdout):
                return _State(match[1], match[2], int(match[3]), match[4], match[5].strip())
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
        lines, finished = [line for one in self._first for line in _log(one)], ""
        if state.name != "RUNNING":
            finished = f"{state.text(self._job)}\n{last_words(lines)}".strip()
        elif any("Unable to create step" in line for line in lines):
            finished = last_words(lines)
        elif not (self._batch or self._steps) and all(map(has_ended, self._first)):
            finished = last_words(lines) or "srun ended."
        ended, left = self._ended(lines), state.seconds_left
        return Progress(self._nodes, "", ended, finished, self._notice, seconds_left=left)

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
        steps = [*self._steps.values(), *([] if self._batch else self._first)]
        common.stop_processes(steps)
        if self._batch:
            deadline = time.monotonic() + common.FAREWELL_SECONDS
            while time.monotonic() < deadline and (s := self._state()) and s.name == "RUNNING":
                time.sleep(0.25)
            with contextlib.suppress(subprocess.CalledProcessError):  # it has ended already
                self._batch.stop()
