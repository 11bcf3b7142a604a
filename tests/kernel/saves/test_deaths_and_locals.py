"""Whose values a rank gets after a death, and what becomes of a function's locals."""

import pytest
from resumes import BUILD, WRAPS, resumed_at

DDP = BUILD.format(WRAPS["DDP"]).replace("losses.append(loss.item())", "losses.append(0)")
LOOP = """
for step in range(step, 9):
    if rank == 0 and step == 7:
        while WAITS and not os.path.exists('saves/nb/auto-5'): time.sleep(0.01)
        os._exit(1)
    x = torch.full((5,), rank + step * 1.0); opt.zero_grad(); loss = model(x).sum(); loss.backward(); opt.step()
    {}
"""
MAIN = """
def main(fault=lambda i: None):
    import torch
    torch.manual_seed(0); model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to(device))
    opt, history = torch.optim.Adam(model.parameters()), []
    for i in range(7):
        fault(i); opt.zero_grad(); model(torch.ones(2, device=device)).sum().backward(); opt.step()
        history.append(model.module.bias.item())
    print(history[4])
"""


@pytest.mark.parametrize("flag", ["", "--live"])
def test_a_rank_that_had_values_of_its_own_goes_back_to_them(kernel, flag):
    kernel.run(DDP + "best, WAITS = 99, True\n%ddp save --every 5")
    said = kernel.fail(
        LOOP.format("if rank == 0: best = min(best, 50 - step)"), "RankDied"
    ).traceback
    assert "from the save `auto-5`, and loses 2 steps" in said and "its own `best`." in said
    cell = kernel.run(f"%ddp resume {flag}\n%rank 0 print(best)")
    assert (resumed_at(cell), cell.stdout.split()[-1]) == ((7, "99") if flag else (5, "46"))
    assert ("Its own may have differed, above all in `best`" in cell.stdout) == bool(flag)


def test_a_batch_and_a_loss_are_not_worth_going_back_for(kernel):
    kernel.run(DDP + "WAITS = True\n%ddp save --every 5")
    said = kernel.fail(LOOP.format("pass"), "RankDied").traceback
    assert "from the live state, and loses no step. Rank 0 gets rank 1's variables." in said


def test_the_gradients_of_a_step_that_a_death_cut_short_are_not_added_to_the_next(kernel):
    loop = "for step in range(step, 4): {}; model(torch.ones(5) * rank).sum().backward(); opt.step(); opt.zero_grad()\n"
    undisturbed = kernel.run(f"{DDP}{loop.format('pass')}print(state())").stdout
    kernel.fail(DDP + loop.format("rank and step == 2 and os._exit(1)"), "RankDied")
    assert "opt: the gradients of the step that was cut short" in kernel.run("%ddp resume").stdout
    assert kernel.run(f"{loop.format('pass')}print(state())").stdout == undisturbed


def test_a_death_never_goes_back_to_a_branch_that_was_left(kernel):
    kernel.run(DDP + "%rank 1 best = [1]\ntrain(3)\n%ddp save good\ntrain(10)\n%ddp save ruined")
    kernel.run("%ddp resume good")
    said = kernel.fail("train(9, lambda: rank and step == 5 and os._exit(1))", "RankDied").traceback
    assert "from the save `good`, and loses 2 steps" in said
    assert resumed_at(kernel.run("%ddp resume")) == 3


def test_with_no_save_what_is_borrowed_or_lost_is_named(kernel):
    kernel.run(
        DDP
        + "best, WAITS = 99, False\n%rank 0 notes = ['kept']\n%rank 1 extra = 1\nids = []; ids.append(rank)"
    )
    kernel.fail(LOOP.format("if rank == 0: best = step; latest = step"), "RankDied")
    said = kernel.run("%ddp resume").stdout
    assert (
        "Rank 0 gets rank 1's variables. Its own may have differed, above all in `best`, `ids`"
        in said
    )
    assert "latest (on rank 0): only the rank that died had it." in said
    kernel.run(
        "%%rank 0\nassert notes == ['kept'] and 'extra' not in dir() and mine == slice(0, 6)"
    )


@pytest.mark.parametrize(
    "call",
    [
        "main()",
        "import accelerate; accelerate.notebook_launcher(lambda: accelerate.Accelerator() and main(), num_processes=2)",
        "%run -i script.py",
    ],
)
def test_a_functions_locals_are_saved(kernel, tmp_path, call):
    (tmp_path / "script.py").write_text(MAIN + "main()")
    after_five = kernel.run(f"{MAIN}%ddp save --every 5\n{call}").stdout.split()[-1]
    assert "is back as `_kept.model`, `_kept.opt`." in kernel.run("%ddp resume auto-5").stdout
    kernel.run(f"assert _kept.model.module.bias.item() == _kept.history[-1] == {after_five}")
    said = kernel.run("%ddp resume auto-7").stdout
    assert "the optimizer: no variable holds it.\nThe save `auto-5` has that" in said


def test_a_scripts_variables_are_saved_while_it_runs(kernel, tmp_path):
    body = "\n".join(line[4:] for line in MAIN.split("\n")[2:]).replace("fault(i); ", "")
    (tmp_path / "script.py").write_text(
        "from builtins import device\ndef count(): return len(history)\n" + body
    )
    kernel.run("import builtins; builtins.device = device\n%ddp save --every 5\n%run script.py")
    kernel.run(
        "%ddp resume auto-5\nassert count() == 5 and history[-1] == model.module.bias.item()"
    )


@pytest.mark.parametrize(
    ("fault", "ename"), [("1 / 0", "ZeroDivisionError"), ("os._exit(1)", "RankDied")]
)
def test_a_function_that_ends_early_leaves_its_model(kernel, fault, ename):
    after_five = kernel.run(f"{MAIN}main()").stdout.strip()
    said = kernel.fail(f"main(lambda i: rank and i == 5 and {fault})", ename).traceback
    assert "as `_kept.model`, `_kept.opt`" in said
    assert resumed_at(kernel.run("%ddp resume")) == 5
    kernel.run(f"assert _kept.model.module.bias.item() == _kept.history[-1] == {after_five}")


@pytest.mark.parametrize("death", ["os._exit(1)", "rank and os._exit(1)"])
def test_a_death_never_offers_an_earlier_runs_save(kernel, death):
    kernel.run("earlier = 1\n%ddp save")
    kernel.run("%ddp restart\nimport os; later = 2")
    assert "earlier run" not in kernel.fail(death, "RankDied").traceback
    kernel.run("%ddp resume\nassert later == 2 and 'earlier' not in dir()")
