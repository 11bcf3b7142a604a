import re

import psutil
import pytest
from harness import IMPORTS, Kernel, alive, wait_for


@pytest.fixture(scope="module")
def three():
    with Kernel(3) as kernel:
        yield kernel


@pytest.fixture
def kernel(three):
    three.run("%ddp restart\n" + IMPORTS + "\nkept = rank")
    return three


@pytest.mark.parametrize(
    ("victim", "crash", "how"),
    [
        (1, "import ctypes; ctypes.string_at(0)", "was killed by SIGSEGV"),
        (0, "os.abort()", "was killed by SIGABRT"),
        (2, "os._exit(7)", "exited with code 7"),
        (0, "time.sleep(1); os.kill(os.getpid(), 9)", "was killed by SIGKILL"),
    ],
)
def test_a_death_costs_only_that_ranks_variables(kernel, victim, crash, how):
    cell = kernel.fail(
        f"if rank == {victim}:\n    print('last words', end=''); {crash}\ndist.barrier()",
        "RankDied",
    )
    assert cell.reply["evalue"].startswith(f"rank {victim} {how}")
    assert cell.stdout == f"[rank {victim}] last words\n"
    assert re.search(
        r"cell \d+, line 2: print.*Its last output:\n    last words\n", cell.traceback, re.DOTALL
    )
    assert f"were waiting for rank {victim} in barrier" in cell.traceback
    assert f"A fresh, empty rank has taken the place of rank {victim}" in cell.traceback
    kernel.run(f"assert ('kept' in dir()) == (rank != {victim})\n" + IMPORTS)
    kernel.check_group()


def test_a_sender_outlives_a_death_in_the_middle_of_its_message(kernel):
    kernel.run(
        "import psutil; pids = [0] * 3; dist.all_gather_object(pids, os.getpid())\n"
        "big, receiver = torch.ones(20_000_000), psutil.Process(pids[1])"
    )
    kernel.fail(
        "if rank == 1: work = dist.irecv(big, 0); receiver.suspend()\n"
        "if rank == 0:\n"
        "    while receiver.status() != 'stopped': time.sleep(0.01)\n"
        "    work = dist.isend(big, 1); receiver.kill(); work.wait()",
        "RankDied",
    )
    assert kernel.run("%%rank 0\nprint(len(big))").stdout == "20000000\n"


def test_a_death_between_cells_stops_the_next_one(kernel):
    victim = psutil.Process(int(kernel.run("%%rank 1\nos.getpid()").text))
    victim.kill()
    wait_for(lambda: "dead: was killed by SIGKILL" in kernel.run("%ddp status").text)
    cell = kernel.fail("%%rank 0\nkept = 'changed'", "RankDied")
    assert "between cells" in cell.reply["evalue"] and "This cell was not run." in cell.traceback
    assert kernel.run("%%rank 0\nkept").text == "0\n"


def test_all_ranks_die(kernel):
    cell = kernel.fail("os._exit(1)", "RankDied")
    assert cell.traceback.endswith("All variables are lost.")
    kernel.run(IMPORTS)
    kernel.check_group()


def test_a_dead_ranks_workers_go_with_it(kernel):
    worker = psutil.Process(
        int(kernel.run("%%rank 1\nimport subprocess; subprocess.Popen(['sleep', '600']).pid").text)
    )
    kernel.fail("%%rank 1\nos._exit(0)", "RankDied")
    wait_for(lambda: not alive([worker]))


def test_gloo_kills_a_rank_over_sizes(kernel):
    cell = kernel.fail("dist.all_reduce(torch.ones(5000 if rank else 6))", "CollectiveMismatch")
    assert re.search(r"\[rank 0\] +all_reduce\(float32\[6\]", cell.traceback)
    assert re.search("Gloo killed rank.* because the sizes differ.*--check", cell.traceback)
    kernel.run(IMPORTS)
    kernel.check_group()


def test_subgroups_survive_unless_they_held_the_dead_rank(kernel):
    kernel.run("safe, lost = dist.new_group([0, 1]), dist.new_group([1, 2])")
    assert "subgroups are gone" in kernel.fail("%%rank 2\nos._exit(1)", "RankDied").traceback
    kernel.run("%%rank 0,1\ndist.barrier(safe)")
    assert (
        "Make it again"
        in kernel.fail("%%rank 1\ndist.barrier(lost)", "CollectiveDeadlock").traceback
    )
    kernel.run(IMPORTS + "\nlost = dist.new_group([1, 2])\nif rank: dist.barrier(lost)")


@pytest.mark.parametrize("moment", ["meet", "run_abandonable"])
def test_a_second_death_in_the_middle_of_the_repair(kernel, moment):
    kernel.run(
        f"%%rank 1\nget_ipython().kernel._recovery.rendezvous.{moment} = lambda *_: os._exit(9)"
    )
    cell = kernel.fail("1 / (rank - 2); dist.barrier()", "RankDied")
    assert (
        "ZeroDivisionError" in cell.traceback
        and "Variables on ranks 0,2 are intact" in cell.traceback
    )
    kernel.run(IMPORTS)
    kernel.check_group()


def test_a_group_that_cannot_be_repaired_says_so_and_never_hangs(kernel):
    kernel.run(
        "%%rank 1\nmeeting = get_ipython().kernel._recovery.rendezvous\nmeeting.meet = lambda *_: {}['poisoned']"
    )
    cell = kernel.fail("1 / rank; dist.barrier()", "ZeroDivisionError")
    assert re.search("could not be repaired: on rank 1, KeyError: 'poisoned'", cell.traceback)
    assert kernel.run("kept == rank").text == "True\n"
    kernel.run("%%rank 1\ndel meeting.meet")
    assert "can't be used" in kernel.fail("dist.barrier()", "CollectiveDeadlock").traceback
    kernel.check_group()


def test_copy_refills_a_fresh_rank_and_training_goes_on(kernel):
    kernel.run("""
class Net(nn.Linear):
    def forward(self, x): return super().forward(x) * (rank + 1)
net = Net(4, 1); model = DDP(net)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
def step():
    optimizer.zero_grad(); model(torch.randn(2, 4)).square().mean().backward(); optimizer.step(); schedule.step()
step(); step()
big, state = torch.arange(5_000_000), {'step': 2, 'weights': net.state_dict()}""")
    kernel.fail("if rank == 0: os._exit(1)\nstep()", "RankDied")
    assert (
        "Copy the two together"
        in kernel.fail("%ddp copy optimizer --from 1 --to 0", "UsageError").traceback
    )
    kernel.run("%ddp copy schedule, optimizer model net step big state --from 1 --to 0")
    cell = kernel.run(
        "before = net.weight.clone(); step(); step(); assert not torch.equal(before, net.weight)\n"
        "assert model.module is net and state['step'] == 2 and big.sum() == 4_999_999 * 2_500_000\n"
        "assert torch.equal(net(torch.zeros(4)), net.bias * (rank + 1))\n"
        "print(net.weight, schedule.get_last_lr())"
    )
    assert "[rank" not in cell.stdout


@pytest.mark.parametrize(
    ("wrapped", "inside", "hook"),
    [
        ("{'m': DDP(Net())}", "held['m']", "register_comm_hook(None, fp16_compress_hook)"),
        (
            "nn.Sequential(DDP(Net()))",
            "held",
            "_register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)",
        ),
    ],
)
def test_a_copied_ddp_model_inside_another_value_gets_the_right_gradients(
    kernel, wrapped, inside, hook
):
    """The layers run out of order, so the survivors have reordered their buckets."""
    kernel.run(f"""
class Net(nn.Sequential):
    def __init__(self): super().__init__(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    def forward(self, x): return self[0](self[2](self[1](x)))
def step(): {inside}.zero_grad(); {inside}(torch.ones(2) * rank).sum().backward()
held = {wrapped}
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
next(m for m in {inside}.modules() if isinstance(m, DDP)).{hook}
step(); step()""")
    train = "step()\n%ddp compare held --grads --assert\nstep()\n%ddp compare held --grads --assert"
    kernel.run("%ddp copy held --from 0 --to 2\n" + train)
    kernel.fail("if rank == 1: os._exit(1)", "RankDied")
    kernel.run("%ddp copy held step --from 0 --to 1\n" + train)
    kernel.fail("1 / (rank - 1); step()", "ZeroDivisionError")
    kernel.run(train)


def test_copy_never_leaves_a_model_different_in_silence(three):
    three.run("""
from torch import nn
net = held = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.1 if rank == 2 else 0.5))
net.register_buffer('cache', torch.tensor(rank == 2), persistent=False)
other = nn.Sequential(nn.Linear(2, 2), nn.ReLU() if rank else nn.Tanh())""")
    cell = three.run("%ddp copy net other --from 0 --to all\nprint(other[1], net is held)")
    assert cell.stdout == "Tanh() True\n"
    assert re.fullmatch(
        r"\[rank 2\] UserWarning: .* rank 0's: net.1.p, net.cache\. .*\n", cell.stderr
    )


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("kep --from 0 --to 1", "Did you mean kept"),
        ("rank --from 0 --to 1", "belongs to each rank"),
        ("lock --from 0 --to 1", "`lock` can't be copied"),
        ("kept --from 0,1 --to 2", "one rank"),
        ("kept --form 0 --to 1", "Did you mean --from"),
        ("kept --to 1", "needs variables, a source"),
        ("a.b --from 0 --to 1", "not a variable's name"),
    ],
)
def test_copy_refuses_clearly(three, command, cause):
    three.run("import threading; kept, lock = rank, threading.Lock()")
    assert cause in three.fail(f"%ddp copy {command}", "UsageError").reply["evalue"]
    assert three.run("kept == rank").text == "True\n"
