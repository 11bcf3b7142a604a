"""Measures the kernel, and torchrun where the two can be compared. Usage: run.py [NAME...]"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from faults import footprint, inject
from harness import IMPORTS, Kernel, clean_environment

COLLECTIVE = "import torch, torch.distributed as dist; dist.all_reduce(torch.ones(1))"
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
intercept = get_ipython().kernel._world.intercept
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


def torchrun(ranks, code):
    """What rank 0 printed, and when."""
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        script.write(f"import torch; torch.distributed.init_process_group('gloo')\n{code}\n")
        script.write("torch.distributed.destroy_process_group()")
        script.flush()
        command = ["torchrun", "--nproc-per-node", str(ranks), "--local-addr", "127.0.0.1"]
        command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", script.name]
        start = time.perf_counter()
        with subprocess.Popen(
            command,
            env=clean_environment(PYTHONUNBUFFERED="1", GLOO_SOCKET_IFNAME="lo"),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as process:
            line, seconds = process.stdout.readline(), time.perf_counter() - start
            process.stdout.read()
        return line.decode(), seconds


def compare(name, ours, theirs, unit="s"):
    def summary(values):
        return f"{statistics.median(values):.2f} {unit} ({min(values):.2f} to {max(values):.2f})"

    ratio = statistics.median(ours) / statistics.median(theirs)
    print(f"{name}: {summary(ours)} against torchrun's {summary(theirs)}, {ratio:.2f}x")


def start():
    for ranks in (2, 8):
        ours, theirs = [], []
        for _ in range(3):
            began = time.perf_counter()
            with Kernel(ranks) as kernel:
                kernel.run(COLLECTIVE)
                ours.append(time.perf_counter() - began)
            theirs.append(torchrun(ranks, COLLECTIVE + "; print()")[1])
        compare(f"launch to first collective, {ranks} ranks", ours, theirs)


def step():
    ours, theirs = [], []
    for _ in range(5):
        with Kernel(2) as kernel:
            ours.append(kernel.run(STEPS).stdout.split()[-2:])
        theirs.append(torchrun(2, STEPS)[0].split())
    for index, size in enumerate(("small", "large")):
        columns = ([float(row[index]) * 1000 for row in rows] for rows in (ours, theirs))
        compare(f"DDP step, {size} model, 2 ranks", *columns, unit="ms")


def overhead():
    """Runs vary by more than the intercept costs, so this switches it on and off in one kernel."""
    with Kernel(2) as kernel:
        print(kernel.finish(kernel.submit(OVERHEAD), 600).stdout.replace("[rank 0] ", ""), end="")


def recovery():
    cases = {
        "a trivial cell": "1",
        "raise, others in barrier": "1 / (rank - 2); dist.barrier()",
        "raise, others in DDP backward": "1 / (rank - 2); model(torch.ones(4)).sum().backward()",
        "raise, others computing": "1 / (rank - 2); time.sleep(99)",
        "wait for a rank that left": "if rank: dist.barrier()",
        "cycle": "dist.recv(torch.ones(1), (rank + 1) % 4)",
        "different ops": "dist.barrier() if rank else dist.all_reduce(torch.ones(1))",
        "interrupt": "print('go'); dist.barrier() if rank else time.sleep(99)",
        "death and replacement": "import os, torch\nif rank == 2: os._exit(1)\n"
        "torch.distributed.barrier()",
    }
    with Kernel(4) as kernel:
        kernel.run(IMPORTS + "\nmodel = DDP(nn.Linear(4, 4))")
        for name, code in cases.items():
            times = []
            for _ in range(10):
                began, cell = time.perf_counter(), kernel.submit(code)
                if name == "interrupt":
                    kernel.until(lambda cell=cell: "go" in cell.text)
                    began = time.perf_counter()
                    kernel.interrupt()
                kernel.finish(cell)
                times.append(time.perf_counter() - began)
            print(
                f"{name}, 4 ranks: median {statistics.median(times):.3f} s, most {max(times):.3f}"
            )


def faults():
    count = int(os.environ.get("FAULTS", 1000))
    with Kernel(4) as kernel:
        for index in inject(kernel, 4, count):
            if (index + 1) % (count // 10) == 0:
                threads, descriptors, memory = footprint(kernel)
                print(f"{index + 1} faults: {threads} threads, {descriptors} descriptors, ", end="")
                print(f"{memory / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    benchmarks = {run.__name__: run for run in (start, step, overhead, recovery, faults)}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
