"""The repair itself meets trouble. Survivors can always run code, and the rest still works."""

import resource
import shutil

import psutil
import pytest
from harness import IMPORTS, PRELOADED, Kernel
from training import SETUP

FAILURE = "1 / rank; dist.barrier()"
RENDEZVOUS = "%%rank 1\nmeeting = get_ipython().kernel._parts.rendezvous\n"


@pytest.fixture(scope="module")
def shared():
    with Kernel(2, PYTHONPATH=PRELOADED) as kernel:
        yield kernel


@pytest.fixture
def kernel(shared):
    shared.run(f"%ddp restart\n{IMPORTS}\nkept = rank")
    return shared


@pytest.fixture
def in_own_directories(tmp_path):
    for name in ("work", "tmp"):
        (tmp_path / name).mkdir()
    with Kernel(2, cwd=tmp_path / "work", TMPDIR=str(tmp_path / "tmp")) as kernel:
        kernel.run(IMPORTS + "\nkept = rank")
        yield kernel


@pytest.mark.parametrize(
    ("breakage", "said"),
    [
        ("del other.reducer", "AttributeError"),
        (
            "other._remove_autograd_hooks = lambda: 1 / 0; lost = loss_of(other) if rank else 0",
            "ZeroDivisionError",
        ),
        ("other.will_sync_module_buffers = lambda: {}['check']", "KeyError: 'check'"),
        (
            "import ddpkernel.rank.training.models as models; models.MODEL_SECONDS = 2; never = threading.Event()\n"
            "other.will_sync_module_buffers = never.wait",
            "TimeoutError: it did not finish",
        ),
    ],
)
def test_a_broken_model_costs_only_itself_and_is_named(kernel, breakage, said):
    kernel.run(SETUP + breakage)
    cell = kernel.fail(
        "loss = loss_of(model); 1 / rank; loss.backward()", "ZeroDivisionError", repaired=False
    )
    assert f"`other` could not be checked or reset on ranks 0-1 ({said}" in cell.traceback
    assert "Any step under way in `model` was" in cell.traceback and "ready again" in cell.traceback
    kernel.run(
        "train(model, sgd(model)); train(twin, sgd(twin)); assert_alike(model, twin); other = None"
    )
    kernel.fail(FAILURE, "ZeroDivisionError")


def test_a_broken_sharded_model_costs_only_itself(kernel):
    kernel.run(SETUP + "from torch.distributed.fsdp import fully_shard; other = fully_shard(mlp())")
    kernel.run("train(other, sgd(other)); del other._get_fsdp_state()._state_ctx")
    cell = kernel.fail(
        "loss = loss_of(model); 1 / rank; loss.backward()", "ZeroDivisionError", repaired=False
    )
    assert "`other` could not be checked" in cell.traceback
    kernel.run("train(model, sgd(model)); train(twin, sgd(twin)); assert_alike(model, twin)")


def test_a_repair_that_failed_is_finished_by_the_first_cell_that_can(kernel):
    kernel.run(SETUP + "for one in (model, twin): train(one, sgd(one))")
    kernel.run(RENDEZVOUS + "meeting.meet = lambda *_: {}['poisoned']")
    cell = kernel.fail(
        "loss = loss_of(model); 1 / rank; loss.backward()", "ZeroDivisionError", repaired=False
    )
    assert "could not be repaired: on rank 1, KeyError: 'poisoned'" in cell.traceback
    assert kernel.run("kept == rank").text == "True\n"
    assert (
        "can't be used"
        in kernel.fail("dist.barrier()", "CollectiveDeadlock", repaired=False).traceback
    )
    kernel.run("%%rank 1\ndel meeting.meet")
    cell = kernel.run("train(model, sgd(model)); train(twin, sgd(twin)); assert_alike(model, twin)")
    assert "Any step under way in `model` was discarded" in cell.stderr


def test_a_low_descriptor_limit_costs_only_the_cell_that_met_it(kernel):
    process = psutil.Process(int(kernel.run("%%rank 1\nos.getpid()").text))
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    cell = kernel.fail(
        f"import resource; rank and resource.setrlimit(resource.RLIMIT_NOFILE, (8, {limits[1]}))\n1 / rank; dist.all_reduce(torch.ones(1), async_op=True)",
        "ZeroDivisionError",
        repaired=False,
    )
    assert "Too many open files" in cell.traceback
    process.rlimit(resource.RLIMIT_NOFILE, limits)
    kernel.check_group()


def test_an_interrupt_ends_a_repair_that_hangs_and_costs_no_variable(kernel):
    kernel.run(RENDEZVOUS + "meeting.meet = lambda *_: meeting.wait_until(lambda: False)")
    cell = kernel.submit(FAILURE)
    kernel.until(lambda: "Repairing the process group" in cell.text)
    kernel.interrupt()
    assert (
        "it was interrupted" in kernel.failed(cell, "ZeroDivisionError", repaired=False).traceback
    )
    kernel.run("%%rank 1\nassert kept == rank; del meeting.meet")
    kernel.check_group()


def test_nothing_needs_the_temporary_directory(in_own_directories, tmp_path):
    kernel = in_own_directories
    shutil.rmtree(tmp_path / "tmp")
    kernel.run("dist.barrier(dist.new_group())")
    kernel.fail(FAILURE, "ZeroDivisionError")
    kernel.fail("rank and os._exit(1)", "RankDied")
    kernel.run("%rank 0 assert kept == 0\n" + IMPORTS)
    kernel.check_group()
    request = {"seq": 1, "type": "request", "command": "dumpCell", "arguments": {"code": "1"}}
    assert kernel.control("debug_request", request)["success"]
    kernel.run("%ddp restart -n 3\n" + IMPORTS)
    kernel.check_group()


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.extended)])
def test_ranks_start_although_the_working_directory_is_gone(in_own_directories, tmp_path, method):
    kernel = in_own_directories
    kernel.run(f"%ddp restart --start-method {method}\n{IMPORTS}")
    (tmp_path / "work").rmdir()
    kernel.fail(FAILURE, "ZeroDivisionError")
    kernel.fail("rank and os._exit(1)", "RankDied")
    assert (
        f"[rank 1] UserWarning: The directory {tmp_path / 'work'} is gone"
        in kernel.run(IMPORTS).stderr
    )
    kernel.check_group()
    assert kernel.run("%ddp restart\nimport os; print(os.getcwd())").stdout == f"{tmp_path}\n"
    (tmp_path / "work").mkdir()
    assert (
        kernel.run("%ddp restart\nimport os; print(os.getcwd())").text == f"{tmp_path / 'work'}\n"
    )


def test_survivors_run_code_while_no_replacement_will_start(tmp_path):
    startup = tmp_path / "profile_default/startup"
    startup.mkdir(parents=True)
    with Kernel(2, IPYTHONDIR=str(tmp_path)) as kernel:
        kernel.run(IMPORTS + "\nkept = rank")
        (startup / "fatal.py").write_text("import os; os.write(2, b'no licence\\n'); os._exit(3)")
        cell = kernel.fail("rank and os._exit(1)", "RankDied")
        assert "take the place of rank 1: it exited with code 3: no licence" in cell.traceback
        assert kernel.run("%%rank 0\nkept").text == "0\n"
        assert "This cell was not run" in kernel.fail("kept", "RankDied").traceback
        (startup / "fatal.py").unlink()
        kernel.run(IMPORTS)
        kernel.check_group()
