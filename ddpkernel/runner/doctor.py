"""`ddpkernel doctor`: checks the machine, then proves it with two ranks and a deadlock."""

import ast
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import nbformat
from jupyter_client.kernelspec import KernelSpecManager, NoSuchKernel
from nbclient.exceptions import CellExecutionError
from packaging.requirements import Requirement

from ddpkernel import __version__, config
from ddpkernel.host.memory import free_bytes
from ddpkernel.protocol.environment import SURVIVAL
from ddpkernel.protocol.errors import UsageError
from ddpkernel.render.tables import size_text
from ddpkernel.runner.client import Client

_SUM = "t = torch.ones(1, device=device); dist.all_reduce(t); assert t.item() == 2"
_FACTS = """%%rank 0
from ddpkernel.protocol.placement import count_gpus
from ddpkernel.rank.gpus import take_inventory
found = take_inventory()
print((found.cuda, found.nccl, count_gpus(found), dist.get_backend()))"""
_PATCHES = """%%rank 0
import debugpy.server.api
from ddpkernel.rank import patches
print((len(patches.PATCHES), [patches.describe(patch) for patch in patches.missing()]))"""


class Check(NamedTuple):
    level: str  # ok, warning or failed
    name: str
    finding: str
    remedy: str = ""


def _check(name: str, good: object, finding: str, remedy: str, level: str = "failed") -> Check:
    return Check("ok", name, finding) if good else Check(level, name, finding, remedy)


def _kernelspec() -> Iterator[Check]:
    remedy = f"Run `{sys.executable} -m ddpkernel install`."
    try:
        spec = KernelSpecManager().get_kernel_spec("ddpkernel")
    except (NoSuchKernel, ValueError):
        yield Check(
            "failed", "kernelspec", "Jupyter finds no readable kernel named ddpkernel", remedy
        )
        return
    yield Check("ok", "kernelspec", spec.resource_dir)
    python = sys.executable if spec.argv[0] in ("python", "python3") else spec.argv[0]
    try:
        done = subprocess.run(
            [python, "-m", "ddpkernel", "--version"], capture_output=True, text=True, timeout=60
        )
        version = done.stdout.strip() or "none"
    except (OSError, subprocess.SubprocessError) as error:
        version = f"none ({error})"
    yield _check("interpreter", version == __version__, f"{python} has ddpkernel {version}", remedy)


def _libraries() -> Iterator[Check]:
    found, wrong = [], []
    for requirement in map(Requirement, metadata.requires("ddpkernel") or ()):
        if requirement.marker is None:
            try:
                version = metadata.version(requirement.name)
            except metadata.PackageNotFoundError:
                version = ""
            found.append(f"{requirement.name} {version or 'missing'}")
            if not (version and requirement.specifier.contains(version, prereleases=True)):
                wrong.append(f"'{requirement}'")
    yield _check("libraries", not wrong, ", ".join(found), f"Run `pip install {' '.join(wrong)}`.")


def _settings() -> Iterator[Check]:
    try:
        config.resolve(*config.ambient_layers(()))
        yield Check("ok", "settings", "valid")
    except UsageError as error:
        yield Check("failed", "settings", str(error), "Correct or remove it.")
    harmful = [f"{k}={v}" for k, v in os.environ.items() if SURVIVAL.get(k, v) != v]
    harmful += ["TORCH_DISTRIBUTED_DEBUG=DETAIL"] * (
        os.environ.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL"
    )
    finding = f"{', '.join(harmful)} would defeat recovery" if harmful else "none defeats recovery"
    remedy = "The kernel overrides them for its ranks. Unset them, and don't set them in a cell."
    yield _check("variables", not harmful, finding, remedy, "warning")


def _machine() -> Iterator[Check]:
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    level = int(scope.read_text()) if scope.exists() else 0
    remedy = "For C++ frames, run `sudo sysctl kernel.yama.ptrace_scope=1`."
    yield _check(
        "ptrace",
        level <= 1 or (level == 2 and not os.geteuid()),
        f"ptrace_scope is {level}",
        remedy,
        "warning",
    )
    gdb = shutil.which("gdb")
    yield _check(
        "gdb", gdb, gdb or "not on PATH", "For --gdb, run `apt-get install gdb`.", "warning"
    )
    shared = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    remedy = "DataLoader workers and NCCL need more. In Docker, add --shm-size=8g."
    yield _check(
        "shared memory", shared >= 1e9, f"{size_text(shared)} free in /dev/shm", remedy, "warning"
    )
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    remedy = "Many ranks or workers need more. Run `ulimit -n 4096` before Jupyter."
    yield _check("descriptors", soft >= 4096, f"the limit is {soft}", remedy, "warning")
    yield Check("ok", "memory", f"{size_text(free_bytes())} free")


def _trial() -> Iterator[Check]:
    steps = {
        "two ranks": "import torch, torch.distributed as dist",
        "facts": _FACTS,
        "patches": _PATCHES,
        "a collective": _SUM,
        "a deadlock": "if rank: dist.barrier()",
        "its repair": _SUM,
        "probing": "%ddp stacks --native",
    }
    cells = {name: nbformat.v4.new_code_cell(code) for name, code in steps.items()}
    cells["a deadlock"].metadata.tags = ["raises-exception"]
    client = Client(
        nbformat.v4.new_notebook(cells=list(cells.values())), ["--ranks=2"], 120, lambda _: None
    )
    try:
        with tempfile.TemporaryDirectory() as directory:
            client.execute(Path(directory))
    except Exception as error:
        cause = (
            f"{error.ename}: {error.evalue}"
            if isinstance(error, CellExecutionError)
            else client.stacks or error
        )
        remedy = "Fix what is named here and above. To rule out NCCL, set DDPKERNEL_BACKEND=gloo."
        yield Check("failed", list(steps)[client.index], str(cause), remedy)
        return
    printed = {
        name: "".join(o.text for o in cell.outputs if o.get("name") == "stdout")
        for name, cell in cells.items()
    }
    cuda, nccl, gpus, backend = ast.literal_eval(printed["facts"].strip())
    build = f"torch has {'' if cuda else 'no '}CUDA and {'' if nccl else 'no '}NCCL"
    usable = not os.path.exists("/dev/nvidiactl") or (gpus and nccl)
    remedy = (
        "There is an NVIDIA driver. Install a CUDA build of torch, and check CUDA_VISIBLE_DEVICES."
    )
    yield _check("GPUs", usable, f"{gpus} usable; {build}", remedy, "warning")
    yield Check("ok", "two ranks", f"started on {backend}, and summed correctly")
    count, missing = ast.literal_eval(printed["patches"].strip())
    for sentence in missing:
        yield Check("warning", "patches", sentence, "Everything else works.")
    if not missing:
        yield Check("ok", "patches", f"none of the {count} to torch, IPython and Python is missing")
    found = [output.get("ename") for output in cells["a deadlock"].outputs] == [
        "CollectiveDeadlock"
    ]
    finding = (
        "a planted deadlock was diagnosed and repaired"
        if found
        else "a planted deadlock was missed"
    )
    yield _check("recovery", found, finding, "Install a version of torch that ddpkernel supports.")
    problem = printed["probing"].partition("could not be read from outside: ")[2].strip()
    yield _check(
        "C++ frames", not problem, "can't be read" if problem else "can be read", problem, "warning"
    )


def doctor() -> int:
    levels = []
    for checks in (_kernelspec, _libraries, _settings, _machine, _trial):
        for check in checks():
            levels.append(check.level)
            print(f"{check.level:8}{check.name:15}{check.finding}", flush=True)
            if check.remedy:
                print(f"{'':23}{check.remedy}")
    return int("failed" in levels)
