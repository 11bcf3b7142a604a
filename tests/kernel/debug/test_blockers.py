"""Waits outside the process group, and torch's own errors, are explained."""

import fcntl
import os

import pytest
from harness import wait_for

STUCK_WORKER = """
class Data(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, i):
        time.sleep(600 * (i == 1))
        return i
list(torch.utils.data.DataLoader(Data(), num_workers=2))"""


def stacks(kernel):
    return kernel.control("ddp_stacks_request", {})["text"]


def test_a_cell_whose_ranks_all_wait_for_a_worker_shows_its_stack(two):
    cell = two.submit(STUCK_WORKER)
    two.until(lambda: "[ranks 0-1] wait for DataLoader worker 1, which is at:" in cell.text)
    for text in (cell.text, stacks(two)):
        assert text.rstrip().endswith("line 5: time.sleep(600 * (i == 1))")
    two.interrupt()
    two.failed(cell, "KeyboardInterrupt")


@pytest.mark.parametrize(
    "take", ["fcntl.flock(open({!r}), fcntl.LOCK_EX)", "filelock.FileLock({!r}).acquire()"]
)
def test_a_lock_is_named_with_its_holder(two, tmp_path, take):
    with open(path := str(tmp_path / "cache.lock"), "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        cell = two.submit(f"import fcntl, filelock\nif rank: {take.format(path)}\ndist.barrier()")
        said = f"[rank 1] waits for the lock on {path}, which process {os.getpid()} holds."
        wait_for(lambda: said in stacks(two))
    assert two.finish(cell).reply["status"] == "ok"


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (
            "model = DDP(Net(1))\nfor _ in range(2): model(torch.ones(1)).backward()",
            "2 is spare.weight, 3 is spare.bias",
        ),
        ("DDP(Net(1 + rank))", "2 is spare.weight"),
    ],
)
def test_parameters_that_torch_gives_by_index_are_named(two, code, said):
    two.run(
        "class Net(nn.Module):\n    def __init__(self, n): super().__init__(); self.used, self.spare = nn.Linear(1, 1), nn.Linear(n, 1)\n"
        "    def forward(self, x): return self.used(x)"
    )
    assert said in two.fail(code, "RuntimeError").traceback


def test_log_records_that_differ_only_in_their_time_merge(two):
    cell = two.run(
        "import logging; log = logging.Logger('mine'); handler = logging.StreamHandler(); log.addHandler(handler)\n"
        "handler.setFormatter(logging.Formatter('%(asctime)s %(message)s')); time.sleep(rank / 50)\n"
        "log.info('same'); log.info(f'rank {rank}'); print(f'12:00:0{rank}')"
    )
    assert [line.split(",")[1][4:] for line in cell.stderr.splitlines()] == [
        "same",
        "rank 0",
        "rank 1",
    ]
    assert cell.stderr[0] != "[" and cell.stdout.count("[rank") == 2
