"""Seeded stops and failures in training, judged against an undisturbed run, bit for bit.

The tests run a few of each kind, and the benchmark a thousand.
"""

import random
import re
import time
from importlib import metadata
from pathlib import Path
from textwrap import dedent

import pytest
from harness import IMPORTS, NCCL

PIPELINES = ["GPipe", "OneForwardOneBackward", "Interleaved"]
SCHEDULED = [*PIPELINES, "InterleavedFsdp2"]
KINDS = [
    "Run",
    "Fsdp2",
    "Fsdp1",
    "Fsdp1OriginalParameters",
    "HandWritten",
    "Zero",
    "TwoOptimizers",
    "Accumulating",
    "Scaled",
    "Lbfgs",
    "Compiled",
    *PIPELINES,
]
SETUP = f"""
{IMPORTS}
sys.path.append({str(Path(__file__).parent)!r}); import training_runs
warnings.simplefilter('ignore')
def once_at(place, step, action):
    def at(here):
        if here == place and run.step >= step: run.at = lambda _: None; action()
    run.at = at
def interrupt_in(seconds, kernel): threading.Timer(seconds, os.kill, (kernel, signal.SIGINT)).start()
def fail(): raise ValueError('planted')
"""
BUILD = """
run = training_runs.{}(device); model, optimizers, schedulers = run.model, run.optimizers, run.schedulers
scheduler, scaler = schedulers[-1], getattr(run, 'scaler', None)
"""
PLACES = ["start", "forward", "backward", "before step", "after step"]


def advice(cell):
    """The commands that the error says will make the ranks equal."""
    return dedent("".join(re.findall(r"To make them equal, run:\n((?:  .*\n)+)", cell.traceback)))


def claims(cell, size):
    """The step of the first optimizer that the error gives for each rank. None if it is torn."""
    match = re.search(r"All ranks stopped after step (\d+)", cell.traceback)
    if match and "did not end evenly" not in cell.traceback:
        return dict.fromkeys(range(size), int(match[1]))
    found = {}
    line = "".join(re.findall(r"did not end evenly: (.*)", cell.traceback)[:1])
    for spec, how, step in re.findall(
        r"ranks? ([-,\d]+) (stopped after|\w+ torn, inside) step (\d+)", line
    ):
        for first, last in re.findall(r"(\d+)-?(\d*)", spec):
            for rank in range(int(first), int(last or first) + 1):
                found[rank] = int(step) if how == "stopped after" else None
    return found


class Trial:
    """One run, which goes on through all its stops and failures for as long as it can."""

    def __init__(self, kernel, kind, size):
        if kind in SCHEDULED and metadata.version("torch").startswith("2.9.") and not NCCL:
            pytest.skip("torch 2.9's pipelines crash on gloo, also under torchrun")
        self.kernel, self.kind, self.size = kernel, kind, size
        kernel.run(SETUP + f"twin = training_runs.Twin(training_runs.{kind}, device)")
        self.rebuild()

    def rebuild(self):
        self.kernel.run(BUILD.format(self.kind))

    def stop(self, chance):
        """Returns the seconds from the interrupt to the end of the cell."""
        place, delay = chance.choice(["start", "after step"]), chance.random() * 0.02
        pid = self.kernel.manager.provisioner.pid
        cell = self.kernel.submit(
            f"def go(): global sent; sent = time.time() + {delay}; interrupt_in({delay}, {pid})\n"
            f"%rank 0 once_at({place!r}, run.step + 2, go)\nrun.train()"
        )
        self.kernel.failed(cell, "KeyboardInterrupt")
        ended, steps = time.time(), set(claims(cell, self.size).values())
        assert "All ranks stopped after" in cell.traceback and len(steps) == 1, cell.traceback
        assert "Equal before" not in cell.traceback and not advice(cell), cell.traceback
        self.check_and_go_on(steps.pop(), cell)
        return ended - float(self.kernel.run("%%rank 0\nsent").text)

    def failure(self, chance):
        # LBFGS moves the weights between its closures, so an error in one tears the step.
        # Nothing can undo that, and test_stops.py checks that the error says so.
        places = PLACES if self.kind != "Lbfgs" else ["start", "after step"]
        place, victim = chance.choice(places), chance.randrange(self.size)
        if self.kind in PIPELINES:
            victim = (
                self.size - 1 if place == "backward" else victim
            )  # the first's input has no gradient
        before = int(self.kernel.run("run.step").text)
        step = before + chance.randrange(3)
        arm = f"%rank {victim} once_at({place!r}, {step}, fail)"
        cell = self.kernel.attempt(f"{arm}\nrun.train({step + 2})")
        assert "ValueError" in cell.traceback, cell.traceback
        assert "could not be" not in cell.traceback and "was not reset" not in cell.traceback, (
            cell.traceback
        )
        said = claims(cell, self.size) or dict.fromkeys(range(self.size), before)
        # The kernel can't know that a model with a hand-written all_reduce is shared.
        copied = (self.kind, place) == ("HandWritten", "before step")
        if not copied:
            taken = step + (place == "after step")
            assert said == dict.fromkeys(range(self.size), taken), (place, step, cell.traceback)
        assert None not in said.values() and (copied or not advice(cell)), cell.traceback
        self.check(
            f"twin.after({max(said.values())}); assert run.weights() == twin.after({said}[rank])[0]",
            cell,
        )
        if len(set(said.values())) > 1:
            self.check(advice(cell), cell)
            return self.check_and_go_on(max(said.values()), cell)
        assert cell.traceback.endswith(
            f"step {max(said.values())}" + ")" * ("(step" in cell.traceback) + "."
        ), cell.traceback
        self.check("run.at = lambda _: None\n%ddp continue", cell)
        return self.check_and_go_on(step + 2, cell)

    def check_and_go_on(self, step, cell):
        self.check(
            f"assert run.step == {step} and run.state() == twin.after({step})[1]\n"
            f"run.train({step} + 2); assert run.state() == twin.after({step} + 2)[1]",
            cell,
        )

    def check(self, code, cell):
        checked = self.kernel.attempt(code)
        assert not checked.ename, f"{checked.traceback}\n\nafter:\n{cell.traceback}"


def disturb(kernel, kind, size, count, seed=0):
    """Alternates stops and failures, and returns each stop's seconds."""
    chance, trial, seconds = random.Random(f"{kind} {seed}"), Trial(kernel, kind, size), []
    for index in range(count):
        if index % 2:
            seconds.append(trial.stop(chance))
        else:
            trial.failure(chance)
    return seconds
