"""Seeded accidents in training loops, each followed by `%ddp continue`, against an undisturbed run.

The tests run a few of each kind, and the benchmark a thousand.
"""

import itertools
import random
import re
import shutil
from ast import literal_eval
from pathlib import Path
from typing import NamedTuple

from loops import LOOPS, MODELS
from notebook_runs import write

STRIKES = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import strikes"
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
        write(folder / "nb.ipynb", *self.loop.cells(model), self.loop.train)
        self.set_up("off")
        kernel.run(f"{STRIKES}; strikes.arm()")
        kernel.run(self.loop.train)
        self.lines = int(kernel.run("%%rank 0\nstrikes.disarm()").text)
        self.training = literal_eval(
            kernel.run("%%rank 0\nstrikes.steps[0], strikes.steps[-1]").text
        )
        self.expected = self.state()

    def set_up(self, every):
        self.kernel.run("%ddp save --every off")
        self.kernel.run(_FRESH if every == "off" else "%ddp restart")
        for cell in self.loop.cells(self.model):
            self.kernel.run(cell)
        self.kernel.run(f"%ddp save --every {every}")

    def state(self):
        values = (
            f"{self.loop.state}, torch.rand(1, device=device), random.random(), np.random.rand()"
        )
        return self.kernel.run(f"{STRIKES}; strikes.disarm(); print(rank, digest({values}))").stdout

    def seeded(self, kinds, count, seed=0):
        chance = random.Random(f"{self.name} {self.model} {seed}")
        for at in range(count):
            yield self.one(
                kinds[at % len(kinds)],
                chance.randrange(self.lines) + 1,
                chance.randrange(self.size),
            )

    def _strike(self, kind, line, victim):
        """Returns the cell, which has ended unless its kernel has."""
        kernel = self.kernel
        shutil.rmtree(self.folder / "ddp-saves", ignore_errors=True)
        self.set_up(3 if kind in FATAL else "off")
        chosen = "True" if kind == "errors" else f"rank == {victim}"
        arm = f"arm({line}, {kind.rstrip('s')!r}, {kernel.manager.provisioner.pid})"
        kernel.run(f"{STRIKES}\nif {chosen}: strikes.{arm}", silent=True)  # so no resume repeats it
        cell = kernel.submit(self.loop.train)
        kernel.until(lambda: cell.idle or not kernel.manager.is_alive())
        if cell.idle and kind != "kernel":
            return kernel.finish(cell)
        kernel.manager.restart_kernel(now=True)
        kernel.client.wait_for_ready(60)
        kernel.cells.clear()
        return None

    def one(self, kind, line, victim):
        kernel, cell = self.kernel, self._strike(kind, line, victim)
        story = f"{self.name}, {self.model}: {kind} at {line} on {victim}\n"
        if cell is None:
            is_offered = False
            if not any((self.folder / "ddp-saves").glob("*/[!.]*/save.json")):
                return Outcome("missed", story)
        else:
            story += cell.traceback
            is_offered = "`%ddp continue`" in cell.traceback.split("\n")[-1]
            if kind in LIVE and cell.ename == "RankDied":
                return Outcome("broken", story)
            if kind in LIVE:  # looking must cost nothing
                kernel.run("strikes.disarm(); torch.rand(3, device=device); random.random();")
            if not (is_offered or re.search("stopped after|evenly|loses", cell.traceback)):
                return Outcome("missed", story)
        going_on = kernel.attempt("%ddp continue")
        story += f"\n--\n{going_on.stdout[:2000]}{going_on.traceback}"
        if going_on.ename:
            if (
                re.search("nothing to continue|No training was", going_on.traceback)
                and not is_offered
            ):
                return Outcome("missed", story)
            return Outcome("refused" if going_on.ename == "UsageError" else "broken", story)
        if (state := self.state()) == self.expected:
            return Outcome("equal", story)
        return Outcome(
            "said" if "may differ" in going_on.stdout else "silent",
            f"{story}\n{state}{self.expected}",
        )


def check(trials, kinds, count):
    """So many accidents, each of which meets the training and is survived."""
    met = []
    for attempt in itertools.count():
        assert attempt < count + 8, "the accidents keep missing the training"
        kind = kinds[len(met) % len(kinds)]
        chance = random.Random(f"{trials.name} {trials.model} {attempt}")
        outcome = trials.one(kind, chance.randint(*trials.training), chance.randrange(trials.size))
        if outcome.verdict != "missed":
            allowed = ("equal",) if trials.loop.is_exact else ("equal", "said")
            assert outcome.verdict in allowed, outcome.story
            met.append(kind)
        if len(met) == count:
            return
