"""Drives a real kernel, and keeps each cell's outputs as a front end would."""

import contextlib
import os
import queue
import re
import sys
import time
from dataclasses import dataclass, field
from importlib import metadata

import IPython
import psutil
import pytest
from jupyter_client import KernelManager

from ddpkernel.compat import clients
from ddpkernel.ports import Reservations
from ddpkernel.protocol.events import STANDS_FOR_STREAM

ANSI = re.compile(r"\x1b\[[0-9;]*m")
OLD_IPYTHON = IPython.version_info < (8,)
IMPORTS = (
    "import os, sys, time, signal, threading, warnings, torch, torch.distributed as dist\n"
    "from torch import nn\n"
    "from torch.nn.parallel import DistributedDataParallel as DDP"
)


PRELOADED = os.path.join(os.path.dirname(__file__), "preloaded")
FIRST_GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
ON_ONE_GPU = {
    "CUDA_VISIBLE_DEVICES": FIRST_GPU,
    "PYTHONPATH": os.path.join(os.path.dirname(__file__), "one_gpu"),
    "DDPKERNEL_BACKEND": "nccl",
    "NCCL_SOCKET_IFNAME": "lo",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # so that two runs agree bit for bit
}
NCCL = bool(os.environ.get("TEST_ON_NCCL"))
SIMULATED = "SIM_DIR" in os.environ  # see gpusim/README.md
# The simulator has a GPU for each rank, so there the kernel places them itself.
ON_GPUS = {"DDPKERNEL_RANKS": "2", **({} if SIMULATED else ON_ONE_GPU)}
NEEDS_HSDP = pytest.mark.skipif(
    metadata.version("torch").startswith("2.7.") and not NCCL,
    reason="torch 2.7 asserts in a backward on a 2D mesh of CPUs, also under torchrun",
)
if NCCL:
    IMPORTS += "; torch.set_default_device(device)"


def clean_environment(**extra):
    """PYTHONUNBUFFERED would hide C buffering."""
    dropped = ("DDPKERNEL_", "PYTHONUNBUFFERED", "OMP_NUM_THREADS", "PYTEST_")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(dropped)}
    environment["PATH"] = os.path.dirname(sys.executable) + os.pathsep + environment["PATH"]
    environment.update(ON_GPUS if NCCL else {"CUDA_VISIBLE_DEVICES": ""})
    return {k: v for k, v in {**environment, **extra}.items() if v is not None}


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return found


def until_exists(path):
    """A line for a cell, which holds it until the test makes the file."""
    return f"while not os.path.exists({str(path)!r}): time.sleep(0.01)"


def alive(processes):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if running(process)]


@dataclass
class Cell:
    id: str
    messages: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    reply: dict | None = None
    idle: bool = False
    clear_next: bool = False

    def receive(self, message):
        kind, content = message["msg_type"], message["content"]
        self.messages.append(message)
        if kind == "status":
            self.idle = content["execution_state"] == "idle"
        elif kind == "clear_output":
            self.clear_next = content["wait"]
            if not content["wait"]:
                self.outputs = []
        elif kind in ("stream", "display_data", "execute_result", "error"):
            if self.clear_next:
                self.outputs, self.clear_next = [], False
            self.outputs.append({"output_type": kind, **content})

    def update(self, content):
        for output in self.outputs:
            if output.get("transient") == content["transient"]:
                output.update(content)

    def stream(self, name):
        """With the displays that stand for it on a page."""
        return "".join(
            o.get("text") or o["data"].get("text/plain", "")
            for o in self.outputs
            if name in (o.get("name"), o.get("metadata", {}).get(STANDS_FOR_STREAM))
        )

    @property
    def stdout(self):
        return self.stream("stdout")

    @property
    def stderr(self):
        return self.stream("stderr")

    @property
    def data(self):
        return [output["data"] for output in self.outputs if "data" in output]

    @property
    def text(self):
        """Everything on the page but the error."""
        parts = (
            o["text"] if "text" in o else o["data"].get("text/plain", "").removesuffix("\n") + "\n"
            for o in self.outputs
            if "text" in o or o.get("data")
        )
        return ANSI.sub("", "".join(parts))

    @property
    def ename(self):
        return self.reply.get("ename")

    @property
    def traceback(self):
        return ANSI.sub("", "\n".join(self.reply.get("traceback", [])))


class Kernel:
    def __init__(
        self, ranks=None, name="ddpkernel", cwd=None, manager=None, encryption="auto", **environment
    ):
        if ranks:
            environment["DDPKERNEL_RANKS"] = str(ranks)
        self.reservations = Reservations()
        ports = self.reservations.hold_for_a_kernel("127.0.0.1")
        self.manager = manager or KernelManager(
            kernel_name=name, **clients.encryption(encryption), **ports
        )
        self.manager.start_kernel(env=clean_environment(**environment), cwd=cwd and str(cwd))
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)
        self.cells, self.debug_events = {}, []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=not self.manager.is_alive())
        self.reservations.close()

    def processes(self):
        front = psutil.Process(self.manager.provisioner.pid)
        return [front, *front.children(recursive=True)]

    def submit(self, code, **options):
        options.setdefault("stop_on_error", False)
        return self.follow(self.client.execute(code, **options))

    def send(self, kind, content, subshell=None, metadata=None):
        message = self.client.session.msg(kind, content, metadata=metadata)
        if subshell:
            message["header"]["subshell_id"] = subshell
        self.client.shell_channel.send(message)
        return self.follow(message["header"]["msg_id"])

    def follow(self, message_id):
        cell = self.cells[message_id] = Cell(message_id)
        while len(self.cells) > 100:
            del self.cells[next(iter(self.cells))]
        return cell

    def until(self, condition, seconds=60):
        """Reads messages until the condition holds."""
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            shown = [cell.outputs for cell in list(self.cells.values())[-1:]]
            assert time.monotonic() < deadline, f"still waiting; the page has {shown}"
            try:
                message = self.client.get_iopub_msg(timeout=0.05)
            except queue.Empty:
                continue
            if message["msg_type"] == "debug_event":
                self.debug_events.append(message["content"])
            if message["msg_type"] == "update_display_data":
                for cell in self.cells.values():
                    cell.update(message["content"])
            if cell := self.cells.get(message["parent_header"].get("msg_id")):
                cell.receive(message)
        return found

    def finish(self, cell, seconds=60):
        self.until(lambda: cell.idle, seconds)
        while cell.reply is None:
            reply = self.client.get_shell_msg(timeout=seconds)
            if owner := self.cells.get(reply["parent_header"]["msg_id"]):
                owner.reply = reply["content"]
        return cell

    def attempt(self, code, **options):
        return self.finish(self.submit(code, **options))

    def run(self, code, **options):
        cell = self.attempt(code, **options)
        assert cell.reply["status"] == "ok", cell.text + cell.traceback
        return cell

    def fail(self, code, ename, repaired=True, **options):
        return self.failed(self.submit(code, **options), ename, repaired)

    def failed(self, cell, ename, repaired=True):
        self.finish(cell)
        assert cell.ename == ename, cell.text + cell.traceback
        errors = [output for output in cell.outputs if output["output_type"] == "error"]
        assert errors == [cell.outputs[-1]]
        assert errors[0]["traceback"] == cell.reply["traceback"]
        assert not re.search("ddpkernel/(rank|front)/", cell.traceback), cell.traceback
        gave_up = re.search("could not be (repaired|checked)|fault in ddpkernel", cell.traceback)
        assert repaired == (not gave_up), cell.traceback
        return cell

    def prompt(self):
        """Waits for the kernel to ask, and returns its question."""

        def question():
            with contextlib.suppress(queue.Empty):
                return self.client.get_stdin_msg(timeout=0.01)

        while True:
            asked = self.until(question)
            cell = self.cells.get(asked["parent_header"]["msg_id"])
            if cell and not cell.idle:  # or it was left unanswered by a cell that has ended
                return asked["content"]

    def answer(self, text):
        prompt = self.prompt()["prompt"]
        self.client.input(text)
        return prompt

    def interrupt(self):
        """Returns once the kernel has it, so that it can't land in a later cell."""
        self.control("interrupt_request", {})

    def control(self, kind, content):
        message = self.client.session.msg(kind, content)
        self.client.control_channel.send(message)
        while True:
            reply = self.client.get_control_msg(timeout=60)
            if reply["parent_header"]["msg_id"] == message["msg_id"]:
                return reply["content"]

    def check_group(self):
        """The default group gives the right sum."""
        self.run(
            "_t = torch.tensor([rank + 1.0], device=device); dist.all_reduce(_t)\n"
            "assert _t.item() == world_size * (world_size + 1) / 2, _t"
        )
