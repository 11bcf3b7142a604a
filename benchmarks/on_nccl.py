"""A training step on simulated GPUs, where the CPU has as much to do as the GPU."""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from harness import Kernel
from notebook_runs import torchrun

SLOW_COLLECTIVES = {"SIM_NCCL_US": "30000"}
# As in steps.py, ours and torchrun's ranks stay alive together, and take turns.
STEPS = """
import json, os, time, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
device = torch.device('cuda', int(os.environ['LOCAL_RANK'])); torch.cuda.set_device(device)
dist.init_process_group('nccl')
store = dist.FileStore(f'{DIRECTORY}/store{SIDE}', -1)
def compute(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end: pass
DDP, leads, times = torch.nn.parallel.DistributedDataParallel, dist.get_rank() == 0, {}
mine, theirs = (open(f"{DIRECTORY}/{side}", "r+b", buffering=0) for side in (SIDE, 1 - SIDE))
if leads and SIDE == 0: mine.write(b"x")
for name, wrap, seconds in (("DDP", DDP, 0.03), ("FSDP2", fully_shard, 0.06)):
    model = wrap(torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3))).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    batch, times[name] = torch.randn(32, 64, device=device), []
    for turn in range(4):
        if leads: mine.read(1)
        store.set(f'{name}{turn}', '') if leads else store.get(f'{name}{turn}')
        start = time.perf_counter()
        for _ in range(30):
            compute(seconds); optimizer.zero_grad(); model(batch).sum().backward(); optimizer.step()
        torch.cuda.synchronize()
        times[name] += [(time.perf_counter() - start) / 30] * bool(turn)  # the first warms up
        if leads: theirs.write(b"x")
if leads: print(json.dumps(times))
"""


def in_turn(prelude):
    with tempfile.TemporaryDirectory() as directory, Kernel(2, **SLOW_COLLECTIVES) as kernel:
        code = [f"DIRECTORY, SIDE = {directory!r}, {side}{STEPS}" for side in (0, 1)]
        for side in "01":
            os.mkfifo(Path(directory, side))
        (script := Path(directory, "steps.py")).write_text(code[1] + "dist.destroy_process_group()")
        kernel.run(prelude)
        cell = kernel.submit(code[0])
        theirs = json.loads(torchrun(2, script, **SLOW_COLLECTIVES))
        return json.loads(kernel.finish(cell).stdout.removeprefix("[rank 0] ")), theirs


def show(title, prelude):
    launches = [in_turn(prelude) for _ in range(3)]
    for name in launches[0][0]:
        pairs = [pair for a, b in launches for pair in zip(a[name], b[name], strict=True)]
        ratios = [ours / theirs for ours, theirs in pairs]
        print(
            f"{name}, {title}: torchrun {statistics.median(b for _, b in pairs) * 1e3:.1f} ms a step, ours "
            f"{statistics.median(ratios):.3f} times that ({min(ratios):.3f} to {max(ratios):.3f})"
        )


if __name__ == "__main__":
    show("on one host", "")
    show("as across hosts", "get_ipython().kernel._parts.gate._board.has_all = lambda _: False")
