"""Whether stops and failures leave whole steps, how long a stop takes, and what a step pays."""

import os
import statistics

import stops
from harness import Kernel

STEP_COST = """
import statistics, time, torch
class Empty(torch.optim.Optimizer):
    def step(self): pass
optimizer = Empty([torch.zeros(1, requires_grad=True)], {})
counted = Empty.step.__wrapped__
def microseconds(step):
    start = time.perf_counter()
    for _ in range(1000): step(optimizer)
    return (time.perf_counter() - start) * 1e3
print(f"{statistics.median(microseconds(counted) - microseconds(counted.__wrapped__) for _ in range(50)):.1f}")
"""


def whole_steps():
    """Any torn step or untrue message ends it with an AssertionError."""
    each = -(-int(os.environ.get("FAULTS", 1000)) // len(stops.KINDS))
    with Kernel(2) as kernel:
        for kind in stops.KINDS:
            kernel.run("%ddp restart")
            seconds = stops.disturb(kernel, kind, 2, each, seed=1)
            print(
                f"{kind}: {each} stops and failures, all as an undisturbed run. A stop took "
                f"{statistics.median(seconds):.2f} s, and at most {max(seconds):.2f} s"
            )


def step_cost():
    with Kernel(1) as kernel:
        print(f"Counting adds {kernel.run(STEP_COST).stdout.strip()} µs to an optimizer step")


BENCHMARKS = (whole_steps, step_cost)
