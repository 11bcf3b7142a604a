"""The loops that libraries own."""

import re

import pytest
from accidents import LIVE, Trials, check


@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", ["accelerate", "Trainer", "Lightning"])
def test_it_goes_on_as_if_nothing_had_happened(kernel, folder, name):
    check(Trials(kernel, folder, name), LIVE, 3)


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    "name",
    [
        "accelerate",
        *(pytest.param(n, marks=pytest.mark.extended) for n in ("Trainer", "Lightning")),
    ],
)
def test_it_goes_on_from_its_save(kernel, folder, name):
    check(Trials(kernel, folder, name), ["rank"], 1)


def test_messages_count_steps_as_the_trainer_does(kernel, folder):
    trials = Trials(kernel, folder, "Trainer")
    kernel.run("""
class Fail(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 5: raise ValueError
trainer.add_callback(Fail)""")
    said = kernel.fail(trials.loop.train, "ValueError").traceback  # on an optimizer that has 12
    assert re.findall(r"step (\d+)", said.rpartition("ValueError")[2]) == ["5", "5"], said


def test_accumulate_does_not_count_twice_when_its_block_is_entered_again(kernel, folder):
    trials = Trials(kernel, folder, "accelerate")
    for at in range(82, 150):
        outcome = trials.one("errors", at, 0)
        assert outcome.verdict == "equal" or "planted" not in outcome.story, outcome.story
        if "line 16 in main()" in outcome.story:
            return
    pytest.fail("no error came between the step and the end of its block")
