"""Finds the machine's GPUs without starting CUDA, which a process that forks must not do."""

import contextlib
import os
import subprocess
import sys

import torch
import torch.distributed as dist

from ddpkernel.protocol.placement import Gpu, Inventory, parse_gpu_listing


def take_inventory() -> Inventory:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if torch.version.cuda is None:
        return Inventory(visible=visible)
    gpus = parse_gpu_listing(_output("nvidia-smi", "-L"))
    if not gpus and any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))):
        # Some containers have the driver and not its tools. This count is already filtered.
        count = _output(
            sys.executable, "-I", "-c", "import torch; print(torch.cuda.device_count())"
        )
        names = (f"GPU-{os.uname().nodename}-{index}" for index in range(int(count or 0)))
        gpus, visible = tuple(map(Gpu, names)), None
    return Inventory(gpus, visible, cuda=True, nccl=dist.is_nccl_available())


def _output(*command: str) -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.strip()
    return ""
