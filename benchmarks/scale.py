"""Many ranks, many cells and much output."""

import time

import simulated
from contenders import COLLECTIVE, IMPORT, Ours, Plain, torchrun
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


SUBGROUPS = """
import time
began = time.perf_counter()
groups = [dist.new_group([0, 1]) for _ in range(COUNT)]
for group in groups: dist.barrier(group)
if rank == 0: print(time.perf_counter() - began)
"""
OPEN_ON_EACH = (
    "works = [dist.barrier(g, async_op=True) for g in groups if rank]; 1 / rank; works[0].wait()"
)


def subgroups():
    for count in (125, 250, 500):
        code = f"COUNT = {count}{SUBGROUPS}"
        with Ours(2) as ours:
            made = float(ours.kernel.run(code).stdout.removeprefix("[rank 0] "))
            failed = _timed(ours.kernel.fail, OPEN_ON_EACH, "ZeroDivisionError")
            ours.seconds("for group in groups: dist.barrier(group)")
        plain = float(torchrun(2, code)[0])
        print(
            f"{count} subgroups and a barrier on each: {made:.2f} s, torchrun {plain:.2f} s. "
            f"A failure with an operation open on each: {failed:.2f} s"
        )


def simulation():
    for scene in simulated.SCENES:
        times = (f"{_timed(scene, size):.2f} s for {size}" for size in (1024, 4096))
        print(f"{scene.__name__}: {', '.join(times)} simulated ranks")
    for size in (1024, 4096):
        looked, queries = simulated.bytes_of_a_look(size), simulated.queries_of_a_repair(size)
        print(f"{size} simulated ranks: {looked} bytes a look, {queries} queries to make a group")


def cells():
    for kind in (Ours, Plain):
        with kind(2) as notebook:
            notebook.seconds("rank = globals().get('rank', 0)")
            collective, held = COLLECTIVE + ";" if kind is Ours else "", []
            for count in range(1, 10_001):
                notebook.seconds(f"x = {count}; print(x, rank); {collective}")
                if count in (1000, 10_000):
                    processes = notebook.kernel.processes()
                    held.append({p.pid: p.memory_info().rss for p in processes})
                    print(
                        f"{kind.name}, {count} cells:",
                        *footprint(notebook.kernel)[:2],
                        "threads, descriptors",
                    )
            growth = [(held[1][pid] - held[0][pid]) / 9000 for pid in held[0]]
            print("  bytes a cell, for each process:", *(f"{size:.0f}" for size in growth))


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


BENCHMARKS = (ranks, subgroups, simulation, cells, floods)
