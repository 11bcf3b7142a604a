"""How long each kind of failure takes, and what a thousand of them leave behind."""

import os
import statistics
import time

from faults import footprint, inject
from harness import IMPORTS, Kernel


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


BENCHMARKS = (recovery, faults)
