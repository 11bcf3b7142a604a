"""The loops that libraries own."""

import re

import pytest
from accidents import LIVE, Trials, check
from loops import SETUP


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


GAN = """
import lightning
class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__(); self.automatic_optimization = False
        self.parts = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 1)])
    def training_step(self, x, at):
        for number, opt in enumerate(self.optimizers()):
            self.toggle_optimizer(opt)
            assert (at, number, rank) != fault
            self.manual_backward(self.parts[1](self.parts[0](x)).square().mean())
            opt.step(); opt.zero_grad(); self.untoggle_optimizer(opt)
    def configure_optimizers(self): return [torch.optim.Adam(p.parameters()) for p in self.parts]
gan, batches = Gan(), DataLoader(torch.randn(32, 4), 2)
trainer = lightning.Trainer(accelerator=device.type, strategy='ddp_find_unused_parameters_true', devices=world_size, max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
"""


def test_lightnings_manual_optimization_goes_on_from_before_a_batchs_first_step(kernel):
    def fit(fault):
        kernel.run(f"%reset -f\n%ddp save --every off\n{SETUP}{GAN}fault = {fault}")
        return kernel.attempt("trainer.fit(gan, batches)")

    assert not fit(None).ename
    expected = kernel.run(show := "print(digest(gan))").stdout
    assert fit((3, 0, 1)).ename == "AssertionError"
    assert "may differ" not in kernel.run("fault = None\n%ddp continue").stdout
    assert kernel.run(show).stdout == expected


def test_an_error_while_a_save_waits_for_the_next_forward_leaves_the_rank_whole(kernel):
    """Python 3.11.2 could crash in a collection then, so this has it collect all the time."""
    kernel.run(f"%reset -f\n{SETUP}{GAN}fault = 1, 1, 1\n%ddp save --every 1")
    kernel.run("import gc; thresholds = gc.get_threshold(); gc.set_threshold(50)")
    kernel.fail("trainer.fit(gan, batches)", "AssertionError")
    kernel.run("%ddp save --every off\ngc.set_threshold(*thresholds); assert gc.isenabled()")
