"""Seeded accidents in training loops, each followed by `%ddp continue`, against an undisturbed run.

The tests run a few of each kind, and the benchmark a thousand.
"""

import random
import shutil
from pathlib import Path
from typing import NamedTuple

from harness import wait_for
from loops import LOOPS, MODELS

FAULTS = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import faults"
LIVE = ("stop", "error", "errors")  # the last is on all ranks
FATAL = ("rank", "kernel")
_FRESH = "%reset -f\nimport sys; sys.modules.pop('training', None); __import__('gc').freeze()"


class Outcome(NamedTuple):
    verdict: str  # equal, said, silent, refused, or missed if no training was under way
    story: str


class Trials:
    def __init__(self, kernel, folder, name, model="DDP", size=2):
        self.kernel, self.loop, self.model, self.size = kernel, LOOPS[name], model, size
        self.name, self.folder = name, folder
        for file, text in self.loop.files:
            build = MODELS[model].strip()
            (folder / file).write_text(text.replace("{model}", build.replace("\n", "; ")))
        self.set_up("off")
        kernel.run(f"{FAULTS}; faults.arm()")
        kernel.run(self.loop.train)
        self.lines = int(kernel.run("%%rank 0\nfaults.disarm()").text)
        self.expected = self.state()

    def set_up(self, every):
        self.kernel.run(f"%ddp save --every off\n{_FRESH}")
        for cell in self.loop.cells(self.model):
            self.kernel.run(cell)
        self.kernel.run(f"%ddp save --every {every}")

    def state(self):
        values = (
            f"{self.loop.state}, torch.rand(1, device=device), random.random(), np.random.rand()"
        )
        return self.kernel.run(f"{FAULTS}; faults.disarm(); print(rank, digest({values}))").stdout

    def seeded(self, kinds, count, seed=0):
        chance = random.Random(f"{self.name} {self.model} {seed}")
        for at in range(count):
            yield self.one(
                kinds[at % len(kinds)],
                chance.randrange(self.lines) + 1,
                chance.randrange(self.size),
            )

    def one(self, kind, line, victim):
        kernel = self.kernel
        if kind in FATAL:
            kernel.run("%ddp restart")
            for save in (self.folder / "ddp-saves").glob("*/*/save.json"):
                shutil.rmtree(save.parent)
        self.set_up(3 if kind in FATAL else "off")
        chosen = "True" if kind == "errors" else f"rank == {victim}"
        pid = kernel.manager.provisioner.pid
        kernel.run(f"{FAULTS}\nif {chosen}: faults.arm({line}, {kind.rstrip('s')!r}, {pid})")
        cell, story = (
            kernel.submit(self.loop.train),
            f"{self.name}, {self.model}: {kind} at {line} on {victim}\n",
        )
        if kind == "kernel":
            wait_for(lambda: not kernel.manager.is_alive(), 60)
            kernel.manager.restart_kernel(now=True)
            kernel.client.wait_for_ready(60)
            kernel.cells.clear()
            is_offered = any((self.folder / "ddp-saves").glob("*/*/save.json"))
        else:
            story += kernel.finish(cell).traceback
            is_offered = "`%ddp continue`" in cell.traceback.split("\n")[-1]
            if not is_offered and not any(
                word in cell.traceback for word in ("stopped after", "evenly", "loses")
            ):
                kernel.attempt(f"{FAULTS}; faults.disarm()")
                return Outcome("missed", story)
            if kind in LIVE:  # looking must cost nothing
                kernel.run("faults.disarm(); torch.rand(3, device=device); random.random();")
        going_on = kernel.attempt("%ddp continue")
        story += f"\n--\n{going_on.stdout[:2000]}{going_on.traceback}"
        if going_on.ename:
            if "nothing to continue" in going_on.traceback and not is_offered:
                return Outcome("missed", story)
            return Outcome("refused" if going_on.ename == "UsageError" else "broken", story)
        if (state := self.state()) == self.expected:
            return Outcome("equal", story)
        return Outcome(
            "said" if "may differ" in going_on.stdout else "silent",
            f"{story}\n{state}{self.expected}",
        )
