"""Many ranks, many cells and much output."""

import time

import simulated
from contenders import COLLECTIVE, IMPORT, Ours
from faults import footprint
from floods import FLOODS, share_of_rate_limits
from harness import IMPORTS


def _timed(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def _cpu_seconds(kernel):
    return sum(sum(process.cpu_times()[:2]) for process in kernel.processes())


def ranks():
    print("ranks  start  a cell  error  death   PSS  idle CPU")
    for size in (8, 16, 32, 64):
        began = time.perf_counter()
        with Ours(size) as ours:
            start, kernel = time.perf_counter() - began, ours.kernel
            cell = sorted(ours.seconds("x = 1") for _ in range(11))[5]
            memory = footprint(kernel)[2] / 1e6
            error = _timed(kernel.fail, "1 / (rank - 2); dist.barrier()", "ZeroDivisionError")
            death = _timed(kernel.fail, "if rank == 2: os._exit(1)\ndist.barrier()", "RankDied")
            kernel.run(IMPORT + COLLECTIVE)
            kernel.check_group()
            before = _cpu_seconds(kernel)
            time.sleep(10)
            idle = (_cpu_seconds(kernel) - before) / 10
        times = f"{start:5.1f}s {cell:6.3f}s {error:5.2f}s {death:5.2f}s"
        print(f"{size:5} {times} {memory:4.0f}MB {idle:.1%} of a core")


def simulation():
    for scene in simulated.SCENES:
        times = (f"{_timed(scene, size):.2f} s for {size}" for size in (1024, 4096))
        print(f"{scene.__name__}: {', '.join(times)} simulated ranks")


def cells():
    with Ours(2) as ours:
        for count in range(1, 10_001):
            ours.seconds(f"x = {count}; print(x, rank); {COLLECTIVE};")
            if count == 100 or count % 2500 == 0:
                threads, descriptors, memory = footprint(ours.kernel)
                held = f"{threads} threads, {descriptors} descriptors, {memory / 1e6:.0f} MB"
                print(f"{count} cells: {held}")


def floods():
    """Each runs for 3 s on 4 ranks."""
    for name, code in FLOODS.items():
        with Ours(4) as ours:
            kernel = ours.kernel
            kernel.run(IMPORTS)
            cell, end = kernel.submit(code), time.monotonic() + 3
            kernel.until(lambda end=end: time.monotonic() > end)
            memory, asked = kernel.processes()[0].memory_info().rss / 1e6, time.time()
            kernel.interrupt()
            kernel.failed(cell, "KeyboardInterrupt")
            taken = cell.messages[-1]["header"]["date"].timestamp() - asked
            print(
                f"{name}: interrupted in {taken:.2f} s, the front held {memory:.0f} MB, "
                f"{share_of_rate_limits(cell.messages):.0%} of Jupyter's rate limits"
            )


BENCHMARKS = (ranks, simulation, cells, floods)
