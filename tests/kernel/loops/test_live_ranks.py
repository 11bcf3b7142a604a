"""Stop and errors at seeded lines of each kind of loop, against an undisturbed run."""

import pytest
from accidents import LIVE, Trials, check
from harness import PRELOADED, Kernel
from loops import LOOPS

LIBRARIES = ("accelerate", "Trainer", "Lightning")
CORE = ("epochs", "accumulation", "main", "while")


def marked(name):
    return pytest.param(name, marks=[pytest.mark.core, pytest.mark.nccl_core] * (name in CORE))


@pytest.mark.parametrize("name", [marked(name) for name in LOOPS if name not in LIBRARIES])
def test_a_loop_goes_on_as_if_nothing_had_happened(kernel, folder, name):
    check(Trials(kernel, folder, name), LIVE, 3)


@pytest.mark.parametrize(
    "model", [pytest.param("FSDP2", marks=pytest.mark.nccl_core), "ZeRO", "compiled"]
)
def test_so_it_does_with_each_kind_of_model(kernel, folder, model):
    check(Trials(kernel, folder, "epochs", model), LIVE, 3)


def test_three_ranks_sum_their_gradients_in_the_same_order_after_a_repair(tmp_path):
    with Kernel(3, cwd=tmp_path, PYTHONPATH=PRELOADED) as kernel:
        check(Trials(kernel, tmp_path, "accumulation", size=3), ["error"], 4)


@pytest.mark.parametrize("kind", ["error", "errors"])
def test_a_comprehension_goes_on_between_two_trials(kernel, folder, kind):
    trials = Trials(kernel, folder, "comprehension")
    for line in (
        trials.lines // 2 - 5,
        trials.lines // 2 + 3,
    ):  # in one's end, and the next's start
        outcome = trials.one(kind, line, 1)
        assert outcome.verdict == "equal", outcome.story
