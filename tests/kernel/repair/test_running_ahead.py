"""On NCCL a rank runs ahead of its GPU. These test that logic on the CPU."""

import re
from pathlib import Path

import deferred_stream
import pytest
from harness import IMPORTS, Kernel

pytestmark = pytest.mark.gloo_only


@pytest.fixture(scope="module")
def shared():
    with Kernel(2, PYTHONPATH=str(Path(deferred_stream.__file__).parent)) as running:
        yield running


@pytest.fixture
def kernel(shared):
    shared.run(
        f"%ddp restart\n{IMPORTS}\nimport deferred_stream; deferred_stream.install()\n"
        "run = deferred_stream.Run()\n"
        "def undisturbed(steps): return [-float(sum(2 * step + 100 for step in range(steps)))] * 4"
    )
    return shared


FAILS = "run.train(9, lambda: rank and 1 / (5 - run.step))"


def test_no_queued_step_applies_an_unreduced_gradient(kernel):
    assert "All ranks stopped after step 5" in kernel.fail(FAILS, "ZeroDivisionError").traceback
    kernel.run(
        "assert run.weights() == undisturbed(5); run.train(9); assert run.weights() == undisturbed(9)"
    )


def test_without_the_gate_one_would(kernel):
    kernel.run("get_ipython().kernel._recovery.steps._await_collectives = lambda: None")
    kernel.fail(FAILS, "ZeroDivisionError")
    kernel.run("%rank 0 assert run.weights() not in map(undisturbed, range(10))")


def test_a_survivor_applies_none_after_a_death(kernel):
    kernel.fail(
        "run.train(9, lambda: rank and run.step == 5 and run.weights() and os._exit(1))", "RankDied"
    )
    kernel.run("%rank 0 assert run.weights() == undisturbed(5)")


def test_a_stop_ends_at_a_whole_step(kernel):
    for _ in range(5):
        cell = kernel.submit(
            "run = deferred_stream.Run(); run.train(1e9, lambda: run.step == 3 and print('now'))"
        )
        kernel.until(lambda cell=cell: "now" in cell.text)
        kernel.interrupt()
        kernel.failed(cell, "KeyboardInterrupt")
        [step] = re.findall(r"All ranks stopped after step (\d+)", cell.traceback)
        kernel.run(f"assert run.weights() == undisturbed({step})")
