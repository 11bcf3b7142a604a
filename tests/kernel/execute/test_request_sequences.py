"""Seeded sequences of requests get the same answers from a plain ipykernel and from ours."""

import random

import IPython
import pytest
from harness import Kernel, until_exists

pytestmark = pytest.mark.core

WAITS = "print('waiting', flush=True)\nwhile True: time.sleep(0.01)"
CODE = [
    "n += 1",
    "n += 1; n",
    "n += 1; print('n is', n)",
    "n += 1; display(n); n;",
    "print('before'); n += 10; 1 / 0",
    "raise ValueError(n)",
    "n +",
    "%no_such_magic",
    "",
    "  \n",
    "# only a comment",
    "await asyncio.sleep(0); n += 1; n",
    "len(In), max(Out, default=None)",
    "sys.exit(3)",
    WAITS,
]
EXPRESSIONS = [{}, {}, {"n": "n"}, {"twice": "2 * n", "broken": "missing"}]


@pytest.fixture(scope="module")
def kernels():
    with Kernel(name="python3") as plain, Kernel(2) as ours:
        for kernel in (plain, ours):
            kernel.run(
                "import asyncio, os, sys, time, warnings; n = 0\n"
                "warnings.filterwarnings('ignore', 'To exit')"
            )
        yield plain, ours


def random_request(chance):
    if chance.random() < 0.1:
        return None, {}  # not a cell, so it is never dropped
    return chance.choice(CODE), {
        "silent": chance.random() < 0.2,
        "store_history": chance.random() < 0.8,
        "stop_on_error": chance.random() < 0.4,
        "user_expressions": chance.choice(EXPRESSIONS),
    }


def answers(kernel, requests, gate):
    """Queues all the requests behind one cell, then lets them go."""
    first = kernel.submit(f"print('held', flush=True)\n{until_exists(gate)}")
    kernel.until(lambda: "held" in first.text)
    cells = [
        kernel.follow(kernel.client.is_complete("n"))
        if code is None
        else kernel.submit(code, **options)
        for code, options in requests
    ]
    for _ in cells:
        kernel.control("kernel_info_request", {})  # there and back, behind the queue
    gate.touch()
    for (code, _), cell in zip(requests, cells, strict=True):
        if code == WAITS:
            kernel.until(lambda cell=cell: cell.idle or "waiting" in cell.text)
            if not cell.idle:
                kernel.interrupt()
        kernel.finish(cell)
    return [comparable(cell) for cell in cells]


def comparable(cell):
    reply = cell.reply
    expressions = reply.get("user_expressions", {})
    outputs = [o for o in cell.outputs if o["output_type"] != "stream"]
    return {
        **{key: reply.get(key) for key in ("status", "execution_count", "ename", "evalue")},
        "expressions": {
            k: (v["status"], v.get("data"), v.get("ename")) for k, v in expressions.items()
        },
        "inputs": [m["content"] for m in cell.messages if m["msg_type"] == "execute_input"],
        "stdout": cell.stdout,
        # A plain kernel prints a magic's error on stderr, and we show it as any other.
        "outputs": [
            [o.get(key) for key in ("output_type", "data", "ename", "execution_count")]
            for o in outputs
            if o.get("ename") != "UsageError"
        ],
    }


@pytest.mark.parametrize("seed", range(30))
def test_replies_and_outputs_match(kernels, tmp_path, seed):
    chance = random.Random(seed)
    requests = [random_request(chance) for _ in range(chance.randint(3, 10))]
    runs = []
    for kernel in kernels:
        runs.append(answers(kernel, requests, tmp_path / "gate"))
        (tmp_path / "gate").unlink()
    for request, plain, ours in zip(requests, *runs, strict=True):
        if IPython.version_info < (9,) and not request[1].get("store_history"):
            for output in plain["outputs"] + ours["outputs"]:
                del output[-1]  # there, such a result bears the next cell's number
        assert ours == plain, request
