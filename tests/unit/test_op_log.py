import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from ddpkernel.protocol.snapshots import LAST_OP_BYTES, Call, Channel, chain
from ddpkernel.rank.collectives import op_log

CHANNEL = Channel("g", (0, 1))


@pytest.fixture
def log():
    with tempfile.TemporaryFile() as file:
        os.ftruncate(file.fileno(), LAST_OP_BYTES)
        yield op_log.OpLog(file.fileno())


def issue(log, code=7):
    channel = log.channel_log(CHANNEL, on_nccl=False)
    return log.begin(channel, channel.origin(Call("all_reduce", "", code), None), background=True)


def test_threads_number_their_operations_without_a_race(log):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(3) as pool:
            runs = list(pool.map(lambda _: [issue(log).seq for _ in range(10_000)], range(3)))
    finally:
        sys.setswitchinterval(interval)
    assert sorted(seq for run in runs for seq in run) == list(range(1, 30_001))


def test_a_withdrawn_operation_leaves_no_trace_in_later_ones(log):
    _, refused, last = (issue(log, code) for code in (1, 2, 3))
    log.withdraw(refused)
    assert (last.seq, last.digest) == (2, chain(chain(0, 1), 3))
