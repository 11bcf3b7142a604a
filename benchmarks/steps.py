"""What the kernel adds to a healthy DDP step."""

from contenders import torchrun
from figures import in_turn, show
from harness import Kernel

STEPS = """
import statistics, time, torch
def mean_step(width, depth, steps):
    net = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(depth)))
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-6), torch.randn(32, width)
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad(); model(batch).sum().backward(); optimizer.step()
        times.append(time.perf_counter() - start)
    return statistics.mean(times[steps // 10:])
results = [mean_step(64, 3, 1500), mean_step(1024, 8, 40)]
if torch.distributed.get_rank() == 0: print(*results)
"""
OVERHEAD = """
import statistics, time, torch
intercept = get_ipython().kernel._recovery.intercept
for name, width, depth, steps, rounds in (("small", 64, 3, 20, 400), ("large", 1024, 8, 2, 100)):
    net = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(depth)))
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-6), torch.randn(32, width)
    def seconds(on):
        if not on: intercept.library._destroy()
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad(); model(batch).sum().backward(); optimizer.step()
        taken = time.perf_counter() - start
        if not on: intercept.library = intercept.register_kernels()
        return taken
    pairs = [{on: seconds(on) for on in (i % 2, 1 - i % 2)} for i in range(rounds)]
    added = [100 * (pair[1] / pair[0] - 1) for pair in pairs]
    error = 1.25 * statistics.stdev(added) / rounds ** 0.5
    if rank == 0: print(f"intercept, {name} model: {statistics.median(added):+.1f}% +- {error:.1f}")
"""


def step():
    def ours():
        with Kernel(2) as kernel:
            return kernel.run(STEPS).stdout.split()[-2:]

    results = in_turn(5, ddpkernel=ours, torchrun=lambda: torchrun(2, STEPS)[0].split())
    for at, size in enumerate(("small", "large")):
        column = {name: [float(row[at]) for row in rows] for name, rows in results.items()}
        show(f"A DDP step, {size} model, 2 ranks", column, "ms", 1e3)


def overhead():
    """Runs vary by more than the intercept costs, so this switches it on and off in one kernel."""
    with Kernel(2) as kernel:
        print(kernel.finish(kernel.submit(OVERHEAD), 600).stdout.replace("[rank 0] ", ""), end="")


BENCHMARKS = (step, overhead)
