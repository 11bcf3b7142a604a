import os
import random
import re
import signal
import time
import uuid

import psutil
import pytest
from harness import until_exists, wait_for

pytestmark = pytest.mark.core

RUNNING = "dist.barrier(); print('running')"


def running(kernel, code):
    """Returns once both ranks are past RUNNING, which goes first unless the code has it."""
    cell = kernel.submit(code if RUNNING in code else f"{RUNNING}\n{code}")
    kernel.until(
        lambda: re.search("^running", cell.text, re.MULTILINE) or cell.text.count("running") > 1
    )
    return cell


def interrupted(kernel, code):
    cell = running(kernel, code)
    kernel.interrupt()
    return cell


def test_it_shows_where_each_rank_was(four):
    cell = running(four, "if rank == 1: time.sleep(600)\ndist.barrier()")
    in_place = re.compile(r"\[ranks 0,2-3\]\n.*line 3.*\[rank 1\]\n.*line 2", re.DOTALL)
    wait_for(lambda: in_place.search(four.control("ddp_stacks_request", {})["text"]))
    four.manager.interrupt_kernel()  # as a front end does, by the kernelspec's mode
    four.failed(cell, "KeyboardInterrupt")
    assert re.search(
        r"\[ranks 0,2-3\] were waiting for rank 1 in barrier \(cell \d+, line 3", cell.traceback
    )
    assert re.search(r"\[rank 1\] was interrupted at cell \d+, line 2", cell.traceback)
    four.check_group()


@pytest.mark.parametrize(
    "code",
    [
        "while True: dist.barrier()",
        "os.system('sleep 600'); time.sleep(600)",
        "import subprocess; subprocess.run(['sleep', '600'])",
        "import asyncio; await asyncio.sleep(600)",
        "if rank: dist.new_group()\nelse: time.sleep(600)",
    ],
)
def test_it_reaches(two, code):
    two.failed(interrupted(two, code), "KeyboardInterrupt")
    two.check_group()


@pytest.mark.parametrize(
    "transfer",
    [
        "dist.recv(t, 0) if rank else dist.send(t, 1)",
        "dist.recv(t) if rank else dist.send(t, 1)",
        "dist.broadcast(t, 0)",
        "dist.all_reduce(t, async_op=True).get_future().wait()",
    ],
)
@pytest.mark.gloo_only
def test_it_reaches_the_middle_of_a_large_message(two, transfer):
    """Gloo forgets such an operation when its connection closes."""
    two.run("t = torch.zeros(20_000_000)")
    for _ in range(5):
        two.failed(interrupted(two, f"while True: {transfer}"), "KeyboardInterrupt")
        two.check_group()
    left_behind = "assert not {'ddpkernel-abandonable', 'ddpkernel-free'} & {t.name for t in threading.enumerate()}"
    wait_for(lambda: not two.attempt(left_behind).ename)
    spin = "used = time.process_time(); time.sleep(0.2); assert time.process_time() - used < 0.05"
    two.run(spin)


@pytest.mark.gloo_only  # all groups on NCCL are aborted together
def test_a_thread_that_waits_on_another_group_is_left_alone(two):
    two.run(
        "side, got = dist.new_group(), torch.zeros(1)\n"
        "def exchange():\n"
        "    if not rank: go.wait(); got.fill_(7)\n"
        "    dist.recv(got, 0, side) if rank else dist.send(got, 1, side)\n"
        "go, thread = threading.Event(), threading.Thread(target=exchange); thread.start()"
    )
    two.failed(interrupted(two, "dist.barrier() if rank else time.sleep(600)"), "KeyboardInterrupt")
    assert two.run("go.set(); thread.join(); print(got.item())").stdout == "7.0\n"


def test_a_signal_to_the_kernel_is_an_interrupt_too(two):
    cell = two.submit("print('running'); time.sleep(600)")
    two.until(lambda: "running" in cell.text)
    os.kill(two.processes()[0].pid, signal.SIGINT)
    two.failed(cell, "KeyboardInterrupt")


def test_ranks_may_catch_it_and_clean_up_in_peace(two):
    code = f"try: {RUNNING}; time.sleep(600)\nexcept KeyboardInterrupt: time.sleep(1.2); print('saved')"
    cell = two.finish(interrupted(two, code))
    assert (cell.reply["status"], cell.text) == ("ok", "running\nsaved\n")


def test_a_signal_that_overtakes_the_halt_is_not_taken_for_the_ranks_own_error(two):
    cell = running(two, f"try: {RUNNING}; time.sleep(600)\nfinally: print('stopped')")
    controller = next(p for p in two.processes() if "cluster.controller" in " ".join(p.cmdline()))
    controller.suspend()  # the halt goes through it, and the signal through the agent
    try:
        two.interrupt()
        two.until(lambda: "stopped" in cell.text)
    finally:
        controller.resume()
    assert "[ranks 0-1] were interrupted at cell" in two.failed(cell, "KeyboardInterrupt").traceback


def test_an_idle_kernel_ignores_it(two):
    two.interrupt()
    assert two.run("time.sleep(0.3); 1").text == "1\n"


@pytest.mark.parametrize(
    "unresponsive",
    [
        f"if rank: signal.signal(signal.SIGINT, signal.SIG_IGN)\n{RUNNING}; time.sleep(600 * rank)",
        "if rank: os.kill(os.getpid(), signal.SIGSTOP)",
    ],
)
def test_a_rank_that_will_not_stop_is_named_and_replaced_only_on_request(two, unresponsive):
    two.run("kept = 1")
    second = psutil.Process(int(two.run("%rank 1 print(os.getpid())").stdout.split()[-1]))
    cell = running(two, f"{unresponsive}\ndist.barrier()")
    wait_for(lambda: "SIGSTOP" not in unresponsive or second.status() == psutil.STATUS_STOPPED)
    two.interrupt()
    two.until(lambda: "Rank 1 has not stopped" in cell.text)
    assert not cell.idle
    two.interrupt()
    two.failed(cell, "KeyboardInterrupt")
    assert "rank 1 would not stop, and was killed" in cell.traceback
    assert two.run("'kept' in dir()").text == "[rank 0] True\n[rank 1] False\n"
    two.run("import torch, torch.distributed as dist")
    two.check_group()


def test_a_storm_of_interrupts_through_failures_and_repairs(two):
    chance = random.Random(0)
    for _ in range(15):
        cell = two.submit("for i in range(20): dist.barrier()\n1 / rank; dist.barrier()")
        for _ in range(3):
            time.sleep(chance.random() * 0.04)  # to land anywhere
            two.interrupt()
        assert two.finish(cell).ename in ("KeyboardInterrupt", "ZeroDivisionError")
        assert (
            cell.traceback.endswith("Variables are kept.") or cell.traceback == "KeyboardInterrupt"
        )
        two.check_group()


def test_a_loader_starts_where_one_was_interrupted_as_it_ended(two):
    two.run("""
it = torch.utils.data.DataLoader([1], num_workers=1, collate_fn=list).__iter__()
it._worker_pids_set = False; it._shutdown_workers()  # so it stays listed
it.__init__(torch.utils.data.DataLoader([2], num_workers=1, collate_fn=list))
assert list(it) == [[2]]""")


def test_a_loaders_workers_outlast_the_signal_that_a_slow_rank_gets(two):
    two.run("""
it = iter(torch.utils.data.DataLoader(range(9), num_workers=1, collate_fn=list)); next(it)
os.kill(it._workers[0].pid, signal.SIGINT)
assert len(list(it)) == 8""")


def slow_library(kernel, tmp_path):
    """Its import waits for a file. Returns that, and its name."""
    (packages := tmp_path / "site-packages").mkdir()
    name, go = f"slow_{uuid.uuid4().hex}", tmp_path / "go"
    text = f"import os, time\nprint('importing')\n{until_exists(go)}\nis_whole = True"
    (packages / f"{name}.py").write_text(text)
    kernel.run(f"sys.path.append({str(packages)!r})")
    return go, name


def test_another_ranks_error_cuts_no_import_short(two, tmp_path):
    go, name = slow_library(two, tmp_path)
    cell = two.submit(f"1 / (1 - rank)\nimport {name}\ntime.sleep(600)")
    two.until(lambda: "Waiting for rank 0 to finish an import" in cell.text)
    go.touch()
    two.failed(cell, "ZeroDivisionError")
    two.run(f"%rank 0 assert sys.modules[{name!r}].is_whole")


def test_a_second_stop_ends_an_import(two, tmp_path):
    cell = two.submit(f"import {slow_library(two, tmp_path)[1]}")
    two.until(lambda: "importing" in cell.text)
    two.interrupt()
    two.until(lambda: "to finish an import. Another interrupt stops at once" in cell.text)
    two.interrupt()
    two.failed(cell, "KeyboardInterrupt")
