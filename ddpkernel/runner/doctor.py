"""`ddpkernel doctor`: checks the machine, then proves it with two ranks that fail and recover."""

import os
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from jupyter_client.kernelspec import KernelSpecManager, NoSuchKernel
from packaging.requirements import Requirement

from ddpkernel import __version__, config
from ddpkernel.compat.features import FEATURES
from ddpkernel.host.memory import free_bytes
from ddpkernel.protocol.environment import SURVIVAL
from ddpkernel.protocol.errors import UsageError
from ddpkernel.render.tables import size_text
from ddpkernel.runner.trial import Check, check, trial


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
    yield check("interpreter", version == __version__, f"{python} has ddpkernel {version}", remedy)


def _libraries() -> Iterator[Check]:
    found, wrong = [], []
    for requirement in map(Requirement, metadata.requires("ddpkernel") or ()):
        if requirement.marker is None:  # the others are optional
            try:
                version = metadata.version(requirement.name)
            except metadata.PackageNotFoundError:
                version = ""
            found.append(f"{requirement.name} {version or 'missing'}")
            if not (version and requirement.specifier.contains(version, prereleases=True)):
                wrong.append(f"'{requirement}'")
    yield check("libraries", not wrong, ", ".join(found), f"Run `pip install {' '.join(wrong)}`.")


def _features() -> Iterator[Check]:
    for feature in FEATURES:
        there = feature.available()
        finding = "available" if there else feature.absence
        yield check(feature.name, there, finding, feature.remedy, "warning")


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
    yield check("variables", not harmful, finding, remedy, "warning")


def _machine() -> Iterator[Check]:
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    level = int(scope.read_text()) if scope.exists() else 0
    remedy = "For C++ frames, run `sudo sysctl kernel.yama.ptrace_scope=1`."
    yield check(
        "ptrace",
        level <= 1 or (level == 2 and not os.geteuid()),
        f"ptrace_scope is {level}",
        remedy,
        "warning",
    )
    gdb = shutil.which("gdb")
    yield check(
        "gdb", gdb, gdb or "not on PATH", "For --gdb, run `apt-get install gdb`.", "warning"
    )
    shared = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    remedy = "DataLoader workers and NCCL need more. In Docker, add --shm-size=8g."
    yield check(
        "shared memory", shared >= 1e9, f"{size_text(shared)} free in /dev/shm", remedy, "warning"
    )
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    remedy = "Many ranks or workers need more. Run `ulimit -n 4096` before Jupyter."
    yield check("descriptors", soft >= 4096, f"the limit is {soft}", remedy, "warning")
    yield Check("ok", "memory", f"{size_text(free_bytes())} free")


def doctor() -> int:
    levels = []
    for checks in (_kernelspec, _libraries, _features, _settings, _machine, trial):
        for row in checks():
            levels.append(row.level)
            print(f"{row.level:8}{row.name:15}{row.finding}", flush=True)
            if row.remedy:
                print(f"{'':23}{row.remedy}")
    return int("failed" in levels)
