import re

import psutil
import pytest
from harness import IMPORTS, Kernel, alive, wait_for

pytestmark = pytest.mark.core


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


@pytest.mark.gloo_only  # of its sockets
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


@pytest.mark.parametrize(
    "call",
    [
        "dist.all_reduce(t)",
        "dist.broadcast(t, 1)",
        "rank < 2 and (dist.send(t, 0) if rank else dist.recv(t, 1))",
    ],
)
def test_unequal_sizes_kill_no_rank(kernel, call):
    for _ in range(5):
        cell = kernel.fail(f"t = torch.ones(5000 if rank else 6); {call}", "CollectiveMismatch")
        assert "float32[6]" in cell.traceback and cell.traceback.endswith("Variables are kept.")
    kernel.check_group()


@pytest.mark.gloo_only
def test_where_ranks_cannot_compare_first_gloo_kills_one_over_sizes(kernel):
    """As between hosts."""
    kernel.run("get_ipython().kernel._parts.intercept._claims.agrees = lambda *_: True")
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
        f"%%rank 1\nget_ipython().kernel._parts.rendezvous.{moment} = lambda *_: os._exit(9)"
    )
    cell = kernel.fail("1 / (rank - 2); dist.barrier()", "RankDied")
    assert (
        "ZeroDivisionError" in cell.traceback
        and "Variables on ranks 0,2 are kept" in cell.traceback
    )
    kernel.run(IMPORTS)
    kernel.check_group()
