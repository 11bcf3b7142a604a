"""Going on after a rank or the kernel was killed."""

import shutil
import textwrap

import pytest
from accidents import Trials, check
from harness import until_exists
from loops import EPOCHS, LOOPS
from notebook_runs import attempt, write

DIES = """
import os
def die_at(*steps):
    mark = f'died {len(history)}'
    if rank == 1 and len(history) in steps and not os.path.exists(mark):
        open(mark, 'w').close(); os.kill(os.getpid(), 9)
"""
STEPS = """
for step in range(12):
    die_at({})
    opt.zero_grad(); loss = model(torch.randn(4, 4).to(device)).square().mean(); loss.backward()
    opt.step(); sched.step(); history.append(loss.item())
print(digest(model.module[0], opt, history))
"""


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("name", "model", "kind"),
    [
        pytest.param("epochs", "DDP", "kernel", marks=pytest.mark.nccl_core),
        ("accumulation", "DDP", "rank"),
        ("functions", "DDP", "rank"),
        ("generator", "DDP", "rank"),
        ("log file", "DDP", "rank"),
        pytest.param("functions", "DDP", "kernel", marks=pytest.mark.extended),
        pytest.param("generator", "DDP", "kernel", marks=pytest.mark.extended),
        ("script", "DDP", "kernel"),
        ("main", "FSDP2", "rank"),
    ],
)
def test_a_loop_goes_on_from_its_save(kernel, folder, name, model, kind):
    check(Trials(kernel, folder, name, model), [kind], 1)


def fresh(kernel, folder, options=""):
    shutil.rmtree(folder / "ddp-saves", ignore_errors=True)
    for mark in folder.glob("died *"):
        mark.unlink()
    kernel.run(f"%ddp restart -n 2 --retries 0 --save-every 1 {options}")
    kernel.run(LOOPS["epochs"].cells()[0] + DIES)


@pytest.mark.timeout(300)
def test_retries_go_on_within_the_cell_and_give_up_on_a_step_that_fails_twice(kernel, folder):
    fresh(kernel, folder)
    expected = kernel.run(STEPS.format("")).stdout
    fresh(kernel, folder, "--retries 3")
    said = kernel.finish(kernel.submit(STEPS.format("4, 9")), 200).stdout
    assert said.endswith(expected), said
    assert "SIGKILL (often a sign that memory ran out). Trying again (2 of 3)." in said
    assert said.count("Going on from step") == 2
    assert len([*folder.glob("ddp-saves/*/auto-*")]) == 3  # as of one run

    fresh(kernel, folder, "--retries 3")
    cell = kernel.submit(STEPS.replace("die_at({})", "if rank == 1 and step == 4: os.abort()"))
    kernel.finish(cell, 200)
    assert cell.ename == "RankDied" and cell.stdout.count("Trying again") == 1
    assert "It has failed twice at step 4, so it is not tried again." in cell.traceback


def test_stop_while_a_death_is_being_handled_ends_the_retries(kernel, folder, tmp_path):
    fresh(kernel, folder, "--retries 3")
    loop, held = textwrap.indent(STEPS.format("4"), "    "), until_exists(tmp_path / "go")
    cell = kernel.submit(f"import time\ntry:{loop}finally:\n    print('leaving')\n    {held}")
    kernel.until(lambda: "leaving" in cell.text)
    kernel.interrupt()
    (tmp_path / "go").touch()
    kernel.finish(cell, 200)
    assert cell.ename == "RankDied" and "Trying again" not in cell.stdout, cell.stdout


def test_a_run_goes_on_after_its_dead_rank_was_refilled_by_a_copy(kernel, folder):
    fresh(kernel, folder, "--save-every off")
    kernel.fail(STEPS.format("4"), "RankDied")
    kernel.run("%ddp copy model opt --from 0 --to 1")
    said = kernel.run("%ddp continue\nassert len(history) == 12\n%ddp compare opt --assert").stdout
    assert "Rank 1 gets rank 0's variables" in said and "Going on from step 4" in said


def test_on_more_ranks_a_function_gets_its_own_rank(kernel, folder):
    fresh(kernel, folder)
    kernel.run("""
broken = True
def main():
    me = dist.get_rank()
    is_last = me == dist.get_world_size() - 1
    for i, x in enumerate(loader):
        if broken and i == 2: raise ValueError
        opt.zero_grad(); model(x.to(device)).sum().backward(); opt.step()
        history.append((me, is_last))""")
    kernel.fail("main()", "ValueError")
    said = kernel.run("broken = False\n%ddp continue -n 4").stdout
    assert "It may differ from an undisturbed run: it ran on 2 rank(s)." in said
    kernel.run("assert history[2:] == [(rank, rank == 3)] * 2, history")


@pytest.mark.timeout(300)
def test_the_runner_takes_up_a_notebook_whose_job_was_killed(tmp_path):
    kill = "if len(history) == 7 and os.path.exists('kill'): 1 / 0\n"
    train = EPOCHS.replace("        opt.zero_grad()", f"        {kill}        opt.zero_grad()")
    write(
        tmp_path / "n.ipynb",
        "%ddp start -n 2 --save-every 2",
        LOOPS["epochs"].cells()[0] + "import os; print('set up', file=open('log', 'a'))",
        train,
        "print(digest(model, opt, history), file=open(f'result {rank}', 'w'))",
    )
    command = "ddpkernel", "run", "n.ipynb", "--continue"
    assert attempt(*command, cwd=tmp_path)[0] == 0  # with no save, from the top
    expected = [(tmp_path / f"result {rank}").read_text() for rank in (0, 1)]
    shutil.rmtree(tmp_path / "ddp-saves")
    for name in ("log", "result 0", "result 1"):
        (tmp_path / name).unlink()
    (tmp_path / "kill").touch()
    assert attempt(*command, cwd=tmp_path)[0] == 1
    (tmp_path / "kill").unlink()
    status, said = attempt(*command, cwd=tmp_path)
    assert status == 0 and "went on from cell 3" in said, said
    assert [(tmp_path / f"result {rank}").read_text() for rank in (0, 1)] == expected
    assert (tmp_path / "log").read_text() == "set up\n" * 2
