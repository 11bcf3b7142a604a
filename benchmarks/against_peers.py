"""Start-up, memory, latency and output, beside the other ways to run ranks."""

import contextlib
import time
from functools import partial

from contenders import COLLECTIVE, IMPORT, Ipyparallel, JupyterDistributed, Ours, Plain, torchrun
from faults import footprint
from figures import in_turn, show

NOTEBOOKS = (Ours, Ipyparallel, JupyterDistributed)


def _launch(kind, ranks):
    began = time.perf_counter()
    with kind(ranks):
        return time.perf_counter() - began


def _torchrun_launch(ranks):
    return torchrun(ranks, COLLECTIVE + "; print()")[1]


def _failing(notebook, code, ename):
    """Until the cell has ended, and the next has used the group."""
    began = time.perf_counter()
    notebook.kernel.fail(code, ename)
    notebook.seconds(IMPORT + COLLECTIVE)
    return time.perf_counter() - began


def start():
    for ranks in (2, 8):
        launches = {kind.name: partial(_launch, kind, ranks) for kind in NOTEBOOKS}
        results = in_turn(3, **launches, torchrun=partial(_torchrun_launch, ranks))
        show(f"Launch to first collective, {ranks} ranks", results)


def restart():
    with Ours(8) as ours:
        results = in_turn(
            3,
            restart=lambda: ours.seconds("%ddp restart\n" + IMPORT + COLLECTIVE),
            replace=lambda: _failing(ours, "if rank == 5: os._exit(1)\ndist.barrier()", "RankDied"),
            torchrun=lambda: _torchrun_launch(8),
        )
    for name, title in (("restart", "%ddp restart"), ("replace", "A rank's death")):
        pair = {"ddpkernel": results[name], "torchrun's start": results["torchrun"]}
        show(f"{title} to first collective, 8 ranks", pair)


def memory():
    def idle(kind):
        with kind(8) as notebook:
            return footprint(notebook.kernel)[2]

    results = in_turn(1, **{kind.name: partial(idle, kind) for kind in NOTEBOOKS})
    show("Memory (PSS) of all processes, 8 idle ranks", results, "MB", 1e-6)


def cell():
    def typical(notebook):
        return sorted(notebook.seconds("x = 1") for _ in range(41))[20]

    for ranks in (2, 4):
        with contextlib.ExitStack() as stack:
            running = [stack.enter_context(kind(ranks)) for kind in (*NOTEBOOKS, Plain)]
            results = in_turn(7, **{one.name: partial(typical, one) for one in running})
        show(f"A trivial cell, {ranks} ranks", results, "ms", 1e3)


def error():
    fault = "if rank == 2: print(); 1 / 0\ndist.barrier()"

    def until_exit():
        _, raised, exited = torchrun(4, f"dist.barrier()\n{fault}")
        return exited - raised

    with Ours(4) as ours:
        repaired = partial(_failing, ours, fault, "ZeroDivisionError")
        results = in_turn(5, ddpkernel=repaired, torchrun=until_exit)
    show("One rank's error to a usable group, or to torchrun's exit, 4 ranks", results)


def printing():
    with contextlib.ExitStack() as stack:
        *quick, slow = [stack.enter_context(kind(4)) for kind in NOTEBOOKS]
        for lines, text in (("the same", "f'step {i}'"), ("different", "f'step {i} on {rank}'")):
            code = f"for i in range(100_000): print({text})"
            results = in_turn(3, **{one.name: partial(one.seconds, code) for one in quick})
            results[slow.name] = [slow.seconds(code)]  # it takes a minute
            show(f"100,000 lines a rank, {lines} on each, 4 ranks", results)


BENCHMARKS = (start, restart, memory, cell, error, printing)
