"""Finds the machine's accelerators without starting one, which a process that forks must not do."""

import contextlib
import multiprocessing
import os
import subprocess
import warnings
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from ddpkernel.protocol.placement import Gpu, Inventory, parse_gpu_listing

_PROBE_SECONDS = 60


def take_inventory() -> Inventory:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if (kind := _built_for()) is None:
        return Inventory(visible=visible)
    backend = dist.Backend.default_device_backend_map.get(kind, "gloo")
    has_backend = backend != "gloo" and dist.is_backend_available(backend)
    # Only NVIDIA's tool tells MIG slices from GPUs, and which hosts share one.
    gpus = parse_gpu_listing(_output("nvidia-smi", "-L")) if torch.version.cuda else ()
    count, problem = _probe(kind)
    if count and not gpus:  # this count is already filtered
        gpus, visible = tuple(Gpu(f"GPU-{os.uname().nodename}-{at}") for at in range(count)), None
    unusable = "" if count else problem or "it finds none"
    return Inventory(gpus, visible, kind, backend if has_backend else "", unusable)


def _built_for() -> str | None:
    """The type of accelerator that this torch was built for. ROCm's is "cuda" too."""
    accelerator = torch.accelerator.current_accelerator()
    return None if accelerator is None else accelerator.type


def _probe(kind: str) -> tuple[int, str]:
    """How many devices torch can really use, and its words if none."""
    context = multiprocessing.get_context("fork")
    answer, far_end = context.Pipe(duplex=False)
    child = context.Process(target=_count_devices, args=(kind, far_end))
    with answer, far_end:
        child.start()
        far_end.close()
        try:
            found = answer.recv() if answer.poll(_PROBE_SECONDS) else (0, "the driver hangs")
        except EOFError:
            found = 0, "starting one crashes"
    child.kill()
    child.join(1)
    return int(found[0]), str(found[1])


def _count_devices(kind: str, answer: Connection) -> None:
    module = torch.get_device_module(kind)
    warnings.simplefilter("error", UserWarning)  # how torch says that the driver is too old
    try:
        available = module.is_available()
        warnings.simplefilter("ignore")
        if available:
            module.init()
        answer.send((module.device_count() if available else 0, ""))
    except Exception as error:
        answer.send((0, str(error).strip().partition("\n")[0][:300]))


def _output(*command: str) -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.strip()
    return ""
