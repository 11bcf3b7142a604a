"""Verdicts and blame rest on what the kernel saw and did, never on a guess."""

import pytest
from harness import NCCL, until_exists


@pytest.mark.parametrize(
    "words",
    ["Connection reset by peer", "gloo/transport/tcp/pair.cc", "NCCL communicator was aborted"],
)
def test_a_users_error_keeps_its_traceback_whatever_it_says(two, words):
    two.run(f"def fetch(): raise RuntimeError({words!r})")
    cell = two.fail("rank and fetch()\ndist.barrier()", "RuntimeError")
    assert cell.traceback.startswith(f"[rank 1] RuntimeError: {words}")
    assert "def fetch()" in cell.traceback and "[rank 0] was waiting for rank 1" in cell.traceback


def test_so_does_one_beside_a_death_and_a_collective_that_the_death_broke_does_not(four):
    cell = four.fail(
        "model = DDP(nn.Linear(1, 1)); dist.barrier()\n"
        "if rank == 0: os._exit(1)\n"
        "if rank == 1: raise RuntimeError('Connection closed by peer')\n"
        "model(torch.ones(1)).backward()",
        "RankDied",
    )
    assert "[rank 1] RuntimeError: Connection closed by peer" in cell.traceback
    assert cell.traceback.count("Traceback (most recent") == 1


def test_an_operation_that_fails_by_itself_is_the_users_error(two):
    cell = two.fail(
        "dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND)",
        "ValueError" if NCCL else "RuntimeError",
    )
    assert "Traceback (most recent" in cell.traceback


def test_a_wait_on_an_unrelated_future_earns_a_note_and_no_verdict(two, tmp_path):
    two.run(
        f"side, timer = dist.new_group(), torch.futures.Future()\ndef ring():\n    {until_exists(tmp_path / 'go')}\n    timer.set_result(0)"
    )
    cell = two.submit(
        "t = torch.ones(1)\n"
        "if rank: dist.barrier(side); dist.all_reduce(t)\n"
        "else:\n"
        "    work = dist.all_reduce(t, async_op=True); threading.Thread(target=ring).start()\n"
        "    timer.wait(); dist.barrier(side); work.wait()\n"
        "t.item()"
    )
    two.until(lambda: cell.idle or "[rank 0] may have waited" in cell.text)
    (tmp_path / "go").touch()
    assert two.finish(cell).text == "2.0\n", cell.traceback


EXCHANGE = """
def exchange(tags):
    for tag in tags: dist.recv(torch.ones(1), 0, tag=tag) if rank else dist.send(torch.ones(1), 1, tag=tag)
records = get_ipython().kernel._parts.op_log.channel_logs
"""


def test_tags_are_forgotten_while_the_cell_runs_and_can_be_used_again(two):
    two.run(
        EXCHANGE + "exchange(range(2000)); few = False\n"
        "while not few:\n"
        "    exchange([0, 1, 2]); few = torch.tensor(int(len(records) <= 300)); dist.all_reduce(few, dist.ReduceOp.MIN)"
    )
    two.run("exchange(range(0, 2000, 7))")
    two.fail(
        "dist.recv(torch.ones(1).int(), 0, tag=7) if rank else exchange([7])", "CollectiveMismatch"
    )


def test_tags_are_forgotten_across_short_cells(two):
    two.run(EXCHANGE)
    for start in range(0, 2000, 100):
        two.run(f"exchange(range({start}, {start} + 100))")
    two.run("assert len(records) < 600")
    two.fail("%rank 0 exchange([5])", "CollectiveDeadlock")
