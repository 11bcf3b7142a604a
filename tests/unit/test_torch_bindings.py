"""What the kernel assumes of torch. With a CUDA build, which needs no GPU, that includes NCCL."""

import inspect
import mmap
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import create_autospec

import pytest
import torch
import torch.distributed as dist

from ddpkernel.protocol.environment import SURVIVAL
from ddpkernel.protocol.insights import Memory
from ddpkernel.rank.collectives.signatures import OPERATORS
from ddpkernel.rank.compat import c10d, cuda

needs_nccl = pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a CUDA build of torch")
TORCH = Path(torch.__file__).parent


def test_every_operator_that_takes_a_group_is_recorded():
    names = [n[6:] for n in torch._C._dispatch_get_all_op_names() if n.startswith("c10d::")]
    taking = {name for name in names if "process_group" in c10d.operator(name)[0]}
    assert len(taking) >= 20 and taking <= OPERATORS.keys()


def test_groups_are_made_with_the_arguments_that_we_change():
    used = {"backend", "backend_options", "device_id", "global_ranks_in_group", "group_name"}
    used |= {"group_rank", "group_size", "store", "timeout"}
    assert used <= inspect.signature(c10d.create_group).parameters.keys()
    assert {n for n in c10d.BACKEND_METHODS if not hasattr(dist.ProcessGroup, n)} <= {"set_timeout"}


def test_a_bound_device_is_hidden_and_can_still_be_set():
    code = """
import torch, torch.distributed as dist
from ddpkernel.rank.compat.c10d import hide_bound_devices
real, group = dist.ProcessGroup.bound_device_id, dist.ProcessGroup(dist.HashStore(), 0, 1)
hide_bound_devices(); group.bound_device_id = torch.device('cuda:1')
print(group.bound_device_id, real.fget(group))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "None cuda:1\n"


@needs_nccl
def test_the_backend_takes_our_calls():
    backend = dist.ProcessGroupNCCL
    assert re.search(r"tensors: \S*(Sequence|list)\[torch.Tensor\].* = ", backend.allreduce.__doc__)
    assert re.match(r"abort\(self: [\w.]+\) -> None", backend.abort.__doc__)
    assert re.match(r"name\(self: [\w.]+\) -> str", backend.name.__doc__)
    for method in (dist.ProcessGroup._get_backend, dist.ProcessGroup._end_coalescing):
        assert re.match(r"\w+\(self: [\w.]+, device\w*: torch.device\)", method.__doc__)


@needs_nccl
def test_every_nccl_backend_is_known_by_its_name():
    headers = (TORCH / "include/torch/csrc/distributed/c10d").rglob("*NCCL*.hpp")
    pattern = r'(?:NCCL_BACKEND_NAME|kBackendName) = "([\w-]+)"'
    names = {name for header in headers for name in re.findall(pattern, header.read_text())}
    assert names and all(map(c10d.is_nccl, names))


@needs_nccl
def test_torch_reads_the_variables_that_keep_ranks_alive():
    wanted = {name for name in SURVIVAL if name.startswith("TORCH_NCCL_")}
    for library in ("libtorch_cpu.so", "libtorch_cuda.so"):
        with open(TORCH / "lib" / library, "rb") as file:
            data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
            wanted = {name for name in wanted if data.find(name.encode()) < 0}
    assert not wanted


def test_torch_has_the_quick_calls_for_streams_and_events():
    stubs = (TORCH / "_C/__init__.pyi").read_text()
    for name in ("_cuda_getCurrentRawStream", "_cuda_getDevice"):
        assert hasattr(torch._C, name) if torch.version.cuda else f"def {name}(" in stubs
    # With no stream given, the call gets as far as the device, and the CPU has no events.
    with pytest.raises(RuntimeError, match="support events"):
        torch.Event(torch.device("cpu")).record()


def test_cuda_takes_our_calls(monkeypatch):
    """Each of torch's functions is a mock with its real signature, which a wrong call breaks."""
    returns = {
        "set_device": None,
        "is_initialized": True,
        "is_current_stream_capturing": True,
        "memory_allocated": 1,
        "max_memory_allocated": 2,
    }
    for name, value in returns.items():
        monkeypatch.setattr(
            torch.cuda, name, create_autospec(getattr(torch.cuda, name), return_value=value)
        )
    device = torch.device("cuda:1")

    assert cuda.capturing()
    assert cuda.memory(device) == Memory(1, 2)
    backend = create_autospec(dist.ProcessGroup, instance=True)
    assert cuda.abort_together([backend], device, 30)
    backend.abort.assert_called_once_with()
    torch.cuda.set_device.assert_called_once_with(device)
