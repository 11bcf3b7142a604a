"""Asks for all the GPUs that a Slurm job holds on each node. A job's own script runs this too.

A step otherwise inherits --gpus-per-task, gets none with --exclusive, and too few with --gpus.
"""

import contextlib
import os
import re
import subprocess


def _output(*command: str) -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=20).stdout
    return ""


def count_gpus(gres: str) -> int:
    """Reads `gpu:4(IDX:0-3)`, `gpu:a100:1(IDX:0),gpu:v100:2(IDX:2,3)` or `gpu(IDX:0-3)`."""
    lists = re.findall(r"(?:^|,)gpu[^(,]*\(IDX:([0-9,-]+)\)", gres)
    runs = (run.partition("-") for indices in lists for run in indices.split(","))
    return sum(int(last or first) - int(first) + 1 for first, _, last in runs)


def gpus_by_node(job: str) -> dict[str, int]:
    """Empty if Slurm won't say."""
    details = _output("scontrol", "--details", "show", "job", job)
    return {
        node: count_gpus(gres)
        for nodes, gres in re.findall(r"(?m)^ +Nodes=(\S+) .*GRES(?:_IDX)?=(\S*)", details)
        for node in _output("scontrol", "show", "hostnames", nodes).split()
    }


def step_options(gpus: dict[str, int]) -> list[list[str]]:
    # For srun. Slurm refuses --gres above a job's average, so unequal nodes get a step each.
    counts = set(gpus.values())
    if len(gpus) > 1 and len(counts) == 1:
        gres = [f"--gres=gpu:{count}" for count in counts if count]
        return [[*sized(len(gpus)), f"--nodelist={','.join(gpus)}", *gres]]
    return [
        [*sized(1), f"--nodelist={node}", *[f"--gpus={count}"] * bool(count)]
        for node, count in gpus.items()
    ]


def sized(nodes: int) -> list[str]:
    return [f"--nodes={nodes}", f"--ntasks={nodes}"]


def main() -> None:
    for options in step_options(gpus_by_node(os.environ["SLURM_JOB_ID"])):
        print(*options)
