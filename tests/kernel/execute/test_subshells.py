import contextlib
import os
import re

import pytest
from harness import until_exists

pytestmark = pytest.mark.core

BUILD = """
torch.manual_seed(0); model = DDP(nn.Linear(4, 4)); losses, rates, done = [], [], False
opt = torch.optim.SGD(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9999)
def step():
    opt.zero_grad(); loss = model(torch.full((4,), rank + 1.0)).sin().mean(); loss.backward()
    time.sleep(0.004 * rank)
    opt.step(); rates.append(opt.param_groups[0]["lr"]); scheduler.step(); losses.append(loss.item())
"""


class Subshell:
    def __init__(self, kernel):
        self.kernel = kernel
        self.id = kernel.control("create_subshell_request", {})["subshell_id"]

    def submit(self, code, **more):
        return self.kernel.send("execute_request", {"code": code, "silent": False, **more}, self.id)

    def run(self, code, ename=None):
        cell = self.kernel.finish(self.submit(code))
        assert cell.ename == ename, cell.text + cell.traceback
        return cell


@pytest.fixture
def subshell(two):
    made = Subshell(two)
    yield made
    two.control("delete_subshell_request", {"subshell_id": made.id})


@contextlib.contextmanager
def training(kernel, subshell):
    kernel.run(BUILD)
    cell = kernel.submit("step(); step(); print('training')\nwhile not done: step()")
    kernel.until(lambda: "training" in cell.text)
    yield cell
    subshell.run("done = True")
    assert kernel.finish(cell).reply["status"] == "ok", cell.traceback
    assert cell.text == "training\n"


@pytest.fixture
def blocked(two, tmp_path):
    """Rank 0 waits in a barrier for rank 1."""
    cell = two.submit(
        f"x = 1; print('go')\nif rank:\n    {until_exists(tmp_path / 'on')}\ndist.barrier()"
    )
    two.until(lambda: "go" in cell.text)
    yield cell
    (tmp_path / "on").touch()
    assert two.finish(cell).text == "go\n"
    assert cell.reply["status"] == "ok"


def test_subshells_are_created_listed_and_deleted(two):
    assert (
        "kernel subshells"
        in two.finish(two.follow(two.client.kernel_info())).reply["supported_features"]
    )
    made = Subshell(two)
    assert made.id in two.control("list_subshell_request", {})["subshell_id"]
    assert [made.run("1").reply["execution_count"] for _ in range(2)] == [1, 2]
    for status in ("ok", "error"):
        assert two.control("delete_subshell_request", {"subshell_id": made.id})["status"] == status
    assert "no subshell" in made.run("1", "UsageError").traceback


def test_a_look_at_training_stays_out_of_the_cell(two, subshell):
    with training(two, subshell):
        assert re.fullmatch(r"\[rank 0] \S+\n\[rank 1] \S+\n", subshell.run("losses[-1]").text)
        assert subshell.run("%rank 1 print('one')").text == "[rank 1] one\n"
        plot = subshell.run("%%rank 0\nimport matplotlib.pyplot as plt\nplt.plot(losses[:9]);")
        assert ["image/png" in data for data in plot.data] == [True]
        status = subshell.run("%ddp status").text
        assert len(re.findall(r"busy +[1-9]\d* +[\d.]+ ", status)) == 2, status


def test_a_new_learning_rate_comes_at_one_step_and_the_run_is_as_if_planned(two, subshell):
    with training(two, subshell):
        for turn in range(1, 16):
            assert subshell.run(f"opt.param_groups[0]['lr'] = {turn / 100}").text == ""
    two.run("%ddp compare (model, rates) --assert")
    two.run("planned, weights = rates, model.module.weight.clone()" + BUILD)
    two.run(
        "for rate in planned: opt.param_groups[0]['lr'] = rate; step()\n"
        "assert {turn / 100 for turn in range(1, 16)} & set(planned)\n"
        "assert torch.equal(model.module.weight, weights)"
    )


def test_a_change_waits_for_a_rank_that_is_slow_between_two_steps(two, subshell):
    two.run(BUILD)
    cell = two.submit("while not done:\n    step(); print('go')\n    if rank == 0: time.sleep(0.5)")
    two.until(lambda: "go" in cell.text)
    assert subshell.run("done = True").text == ""
    assert two.finish(cell).reply["status"] == "ok", cell.traceback
    assert "out" in str(subshell.run("print?").reply["payload"])


@pytest.mark.parametrize(
    "code", ["dist.barrier()", "model(torch.ones(4))", "dist.new_group([0, 1])"]
)
def test_a_collective_is_refused_with_the_reason(two, subshell, code):
    with training(two, subshell):
        assert "could pair with a cell's" in subshell.run(code, "UsageError").traceback
    two.run("%ddp compare model --assert")


def test_it_answers_while_a_rank_is_blocked(two, subshell, blocked):
    assert subshell.run("x + 1").text == "2\n"
    two.until(lambda: re.search(r"rank 1, \S+ m?s in barrier", subshell.run("%ddp status").text))
    assert "dist.barrier()" in subshell.run("%ddp stacks").text
    assert "run it in a cell" in subshell.run("%ddp restart", "UsageError").traceback
    failed = subshell.run("\n\n1 / rank", "ZeroDivisionError")
    assert failed.traceback.startswith("[rank 0] ZeroDivisionError")
    assert re.search(r"-> 3 1 ?/ ?rank", failed.traceback)
    assert "ddpkernel" not in failed.traceback
    subshell.run("input()", "EOFError")
    subshell.run("def (", "SyntaxError")


def test_a_rank_that_holds_the_gil_is_named_and_no_change_reaches_only_the_others(
    two, subshell, tmp_path
):
    fifo = str(tmp_path / "fifo")
    os.mkfifo(fifo)
    two.run("import ctypes; x = 1")
    cell = two.submit(f"if rank: ctypes.PyDLL(None).open({fifo.encode()!r}, os.O_RDONLY)")
    two.until(lambda: "not answering" in subshell.run("%ddp status").text)
    assert subshell.run("x").text.startswith("[rank 0] 1\nRank 1 is not answering")
    assert "`%%rank 0`" in subshell.run("x = 2", "UsageError").traceback
    open(fifo, "w").close()
    two.finish(cell)
    assert two.run("x").text == "1\n"


def test_completion_goes_on_during_a_cell(two, blocked):
    assert two.finish(two.follow(two.client.complete("world_si"))).reply["matches"] == [
        "world_size"
    ]
    assert two.finish(two.follow(two.client.inspect("len"))).reply["found"]
    assert not blocked.idle


def test_a_widget_works_during_a_cell_and_may_communicate_between_cells(two, subshell):
    model = two.run(
        "import ipywidgets; slider = ipywidgets.IntSlider(); print(slider.model_id)\n"
        "slider.observe(lambda change: change.new == 2 and print(dist.barrier()), 'value')"
    ).stdout.strip()

    def move(value):
        update = {"comm_id": model, "data": {"method": "update", "state": {"value": value}}}
        moved = two.send("comm_msg", update, subshell.id)
        two.until(lambda: moved.idle)
        return moved

    cell = two.submit("print('go')\nwhile not slider.value: time.sleep(0.01)")
    two.until(lambda: "go" in cell.text)
    assert "echo_update" in str(move(1).messages)
    assert two.finish(cell).reply["status"] == "ok"
    assert move(2).text == "None\n"


def test_stop_is_for_the_cell_and_else_for_the_subshell(two, subshell):
    endless = "print('go')\nwhile True: time.sleep(0.01)"
    cell, aside, queued = two.submit(endless), subshell.submit(endless), subshell.submit("1")
    two.until(lambda: "go" in cell.text and "go" in aside.text)
    two.interrupt()
    two.failed(cell, "KeyboardInterrupt")
    assert not aside.idle
    two.interrupt()
    assert two.finish(aside).ename == "KeyboardInterrupt"
    assert two.finish(queued).reply["status"] == "aborted"
    two.until(lambda: "subshell" not in two.run("threading.enumerate()").text)
