"""Seeded random faults in one kernel. The tests run a few, and the benchmark a thousand."""

import random
import re
from pathlib import Path

import psutil
from harness import IMPORTS

SETUP = """
def refill():
    global pair, model, optimizer
    pair = dist.new_group([0, 1])
    torch.manual_seed(0)
    model = DDP(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
def total(group=None):
    size = dist.get_world_size(group)
    t = torch.full((8,), rank + 1.0); dist.all_reduce(t, group=group)
    return t[0] == size * (size + 1) / 2
def step():
    optimizer.zero_grad(); model(torch.ones(4) * rank).square().sum().backward()
refill(); dist.destroy_process_group()
born = globals().get('born', os.getpid())
"""
CHECK = """
assert total() and (rank > 1 or total(pair)) and born == os.getpid()
step()
grads = [torch.empty(4, 4) for _ in range(world_size)]
dist.all_gather(grads, model.module.weight.grad)
assert all(torch.equal(grad, grads[0]) for grad in grads)
"""
WORK = ["dist.barrier()", "total()", "step()"]
# What the victim does at its moment, the errors that may follow, and how often.
FAULTS = [
    ("1 / 0", {"ZeroDivisionError"}, 30),
    ("break", {"CollectiveDeadlock"}, 15),
    ("dist.recv(torch.ones(1), (rank + 1) % world_size)", {"CollectiveDeadlock"}, 8),
    ("dist.new_group()", {"CollectiveDeadlock"}, 4),
    ("dist.all_reduce(torch.ones(8).int()); break", {"CollectiveMismatch"}, 12),
    ("print('waiting'); time.sleep(600)", {"KeyboardInterrupt"}, 12),
    ("os._exit(1)", {"RankDied"}, 1),
    ("os.kill(os.getpid(), signal.SIGSEGV)", {"RankDied"}, 1),
]


def own_memory(process):
    """PSS without files, whose share changes as other processes map the same libraries."""
    rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    return 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup)))


def footprint(kernel, memory=lambda process: process.memory_full_info().pss):
    """Threads, descriptors and bytes, over all the kernel's processes."""
    totals = [0, 0, 0]
    for process in kernel.processes():
        try:
            counts = process.num_threads(), process.num_fds(), memory(process)
        except (psutil.NoSuchProcess, OSError):
            continue
        totals = [total + count for total, count in zip(totals, counts, strict=True)]
    return totals


def inject(kernel, size, count, seed=0, deaths=True):
    """Yields after each fault, once it has checked the sums, the gradients and the variables."""
    chance = random.Random(seed)
    faults = [fault for fault in FAULTS if deaths or "RankDied" not in fault[1]]
    kernel.run(IMPORTS + SETUP)
    for index in range(count):
        [(fault, errors, _)] = chance.choices(faults, [weight for *_, weight in faults])
        victim, moment = chance.randrange(size), chance.randrange(3)
        # A mismatch of equal sizes, so that gloo returns garbage and kills nobody.
        work = "total()" if "CollectiveMismatch" in errors else chance.choice(WORK)
        kernel.run(f"mark = {index}")
        cell = kernel.submit(
            f"for i in range(3):\n    if (rank, i) == ({victim}, {moment}): {fault}\n    {work}"
        )
        if "KeyboardInterrupt" in errors:
            kernel.until(lambda cell=cell: "waiting" in cell.text)
            kernel.interrupt()
        kernel.finish(cell, 60)
        assert cell.ename in errors, f"fault {index}, {fault} in {work}: {cell.traceback}"
        died = "RankDied" in errors
        kernel.run(f"assert rank == {victim if died else None} or mark == {index}")
        if died:
            kernel.run(IMPORTS + SETUP)
        kernel.run(CHECK)
        yield index
