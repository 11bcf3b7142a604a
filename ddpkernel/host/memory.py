"""How much memory ranks have, and how much more they could take."""

import contextlib
from pathlib import Path

import psutil

from ddpkernel.protocol.insights import Memory

_CGROUPS = Path("/sys/fs/cgroup")


def free_bytes() -> int:
    """The machine's available memory, or less where a container or Slurm job has a limit."""
    free = [int(psutil.virtual_memory().available)]
    with contextlib.suppress(OSError):
        own = Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip().lstrip("/")
        for group in (_CGROUPS / own, *(_CGROUPS / own).parents):
            with contextlib.suppress(OSError, ValueError, KeyError):  # no limit reads as "max"
                stat = dict(row.split() for row in (group / "memory.stat").read_text().splitlines())
                free.append(int((group / "memory.max").read_text()) - int(stat["anon"]))
    return max(min(free), 0)


def resident(pid: int) -> Memory:
    with contextlib.suppress(OSError, KeyError):
        rows = dict(
            row.split(":", 1) for row in Path(f"/proc/{pid}/status").read_text().splitlines()
        )
        return Memory(*(int(rows[name].split()[0]) * 1024 for name in ("VmRSS", "VmHWM")))
    return Memory(0, 0)
