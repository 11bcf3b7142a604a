"""What the kernel adds to a collective and to a healthy training step."""

import json
import os
import statistics
import tempfile
from pathlib import Path

from contenders import ENVIRONMENT, torchrun
from figures import in_turn, show
from harness import Kernel

ISSUING = """
import json, statistics, time, torch, torch.distributed as dist
one, many = torch.ones(8), torch.ones(16)
calls = {
    "all_reduce": lambda: dist.all_reduce(one, async_op=True),
    "broadcast": lambda: dist.broadcast(one, 0, async_op=True),
    "all_gather_into_tensor": lambda: dist.all_gather_into_tensor(many, one, async_op=True),
    "barrier": lambda: dist.barrier(async_op=True),
}
def issuing(call):
    start = time.thread_time(); works = [call() for _ in range(100)]
    taken = time.thread_time() - start
    for work in works: work.wait()
    return taken / 100
times = {name: statistics.median(issuing(call) for _ in range(15)) for name, call in calls.items()}
if dist.get_rank() == 0: print(json.dumps(times))
"""
# Or glibc gives memory back after each step in some launches, which moves a large step by 15%.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(1 << 32), "MALLOC_MMAP_MAX_": "0"}
# Whole runs vary by more than the kernel adds. So ours and torchrun's ranks all stay alive, and take
# turns of a few steps, which rank 0 of each passes on through a FIFO.
STEPS = """
import json, time, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
def fsdp2(net):
    for layer in net: fully_shard(layer)
    return fully_shard(net)
DDP, leads, times = torch.nn.parallel.DistributedDataParallel, dist.get_rank() == 0, {}
mine, theirs = (open(f"{DIRECTORY}/{side}", "r+b", buffering=0) for side in (SIDE, 1 - SIDE))
if leads and SIDE == 0: mine.write(b"x")
for name, wrap, width, depth, steps, turns in (
    ("DDP, small", DDP, 64, 3, 50, 25), ("DDP, large", DDP, 1024, 8, 4, 9), ("FSDP2, large", fsdp2, 1024, 4, 4, 9)
):
    model = wrap(torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(depth))))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    batch, times[name] = torch.randn(32, width), []
    for _ in range(turns):
        if leads: mine.read(1)
        for step in range(steps + 2):
            if step == 1: start, used = time.perf_counter(), time.thread_time()  # the first has woken the other rank
            if step > steps:  # in the loop, whose end costs what an epoch's does
                times[name].append([(time.perf_counter() - start) / steps, (time.thread_time() - used) / steps]); break
            optimizer.zero_grad(); model(batch).sum().backward(); optimizer.step()
        if leads: theirs.write(b"x")
if leads: print(json.dumps(times))
"""

COUNTED = """
import collections, json, os, sys, torch, ddpkernel
calls, root = collections.Counter(), os.path.dirname(ddpkernel.__file__) + "/"
def count(frame, event, _):
    if event == "call" and (file := frame.f_code.co_filename).startswith(root):
        calls[os.path.dirname(file.removeprefix(root)) or "."] += 1 / 1000
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3))))
optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-6), torch.randn(32, 64) + rank
def train(steps):
    for _ in range(steps): optimizer.zero_grad(); model(batch).sum().backward(); optimizer.step()
train(1000); sys.setprofile(count); train(1000); sys.setprofile(None)
if rank == 0: print(json.dumps(calls))
"""


def issuing():
    def ours():
        with Kernel(2, **ENVIRONMENT) as kernel:
            return json.loads(kernel.run(ISSUING).stdout.removeprefix("[rank 0] "))

    results = in_turn(5, ddpkernel=ours, torchrun=lambda: json.loads(torchrun(2, ISSUING)[0]))
    for call in results["torchrun"][0]:
        column = {name: [row[call] for row in rows] for name, rows in results.items()}
        show(f"The calling thread's time to issue {call}, 2 ranks", column, "us", 1e6)


def _steps_in_turn():
    with (
        tempfile.TemporaryDirectory() as directory,
        Kernel(2, **ENVIRONMENT, **KEEP_MEMORY) as kernel,
    ):
        code = [f"DIRECTORY, SIDE = {directory!r}, {side}{STEPS}" for side in (0, 1)]
        for side in "01":
            os.mkfifo(Path(directory, side))
        cell = kernel.submit(code[0])
        theirs = json.loads(torchrun(2, code[1], **KEEP_MEMORY)[0])
        return json.loads(kernel.finish(cell).stdout.removeprefix("[rank 0] ")), theirs


def _added(ours, theirs, clock):
    return statistics.median(a[clock] - b[clock] for a, b in zip(ours, theirs, strict=True))


def _spread(values, scale, unit):
    low, middle, high = (f(values) * scale for f in (min, statistics.median, max))
    return f"{middle:+.2f}{unit} ({low:+.2f} to {high:+.2f})"


def step():
    # A launch keeps its luck with the scheduler for all its turns.
    launches = [_steps_in_turn() for _ in range(5)]
    for name in launches[0][0]:
        seconds = statistics.median(time for _, theirs in launches for time, _ in theirs[name])
        wall, cpu = ([_added(a[name], b[name], clock) for a, b in launches] for clock in (0, 1))
        print(
            f"{name}: torchrun {seconds * 1e3:.1f} ms a step, ours {_spread(wall, 100 / seconds, '%')}, "
            f"and {_spread(cpu, 1e3, ' ms')} of the main thread's CPU time"
        )


def step_calls():
    """A count, which no load on the machine moves, but for the waits for the other rank."""
    with Kernel(2, **ENVIRONMENT) as kernel:
        calls = json.loads(kernel.run(COUNTED).stdout.removeprefix("[rank 0] "))
    print(f"{sum(calls.values()):.0f} calls into the kernel for each small DDP step")
    for package, count in sorted(calls.items(), key=lambda item: -item[1]):
        print(f"  {package:20}{count:6.1f}")


BENCHMARKS = (issuing, step, step_calls)
