import json
import re
from pathlib import Path

import pytest
from floods import FLOODS, share_of_rate_limits
from harness import Kernel

pytestmark = pytest.mark.core

UNUSED = """
model = DDP(nn.Linear(2, 2), find_unused_parameters=True)
def step():
    model(torch.ones(2)).sum().backward()
"""
CPP_WARNING = 'os.write(2, b"[W1225 01:02:03.4 ops.cpp:7] Warning: careful (function f)\\n");'


def test_labels(four):
    assert four.run("print('hi')").outputs == [
        {"output_type": "stream", "name": "stdout", "text": "hi\n"}
    ]
    assert four.run("print(rank < 3)").stdout == "[ranks 0-2] True\n[rank 3] False\n"
    assert four.run("if rank == 0: print(0.25)").stdout == "[rank 0] 0.25\n"
    assert four.run("%%rank 2\nprint(rank, end='')").stdout == "2"
    assert four.run("%rank -1 print(rank)").stdout == "[rank 3] 3\n"


def test_a_tensor_stays_whole(two):
    assert two.run("print(torch.tensor([[0], [rank]]))").stdout == (
        "[rank 0] tensor([[0],\n[rank 0]         [0]])\n[rank 1] tensor([[0],\n[rank 1]         [1]])\n"
    )


def test_results(four):
    same = four.run("6 * 7")
    assert [(o["output_type"], o["data"]) for o in same.outputs] == [
        ("execute_result", {"text/plain": "42"})
    ]
    assert same.outputs[0]["execution_count"] == same.reply["execution_count"]
    assert four.run("rank // 2").text == "[ranks 0-1] 0\n[ranks 2-3] 1\n"


def test_timing_does_not_change_what_is_left(two):
    code = "time.sleep(0.4 * (rank == {})); print('same'); print(rank)"
    assert two.run(code.format(0)).outputs == two.run(code.format(1)).outputs


def test_output_is_live_while_the_rank_holds_the_gil(two):
    cell = two.submit("import re\nif rank: print('early'); re.match('(a*)*b', 'a' * 99)")
    two.until(lambda: "[rank 1] early" in cell.text)
    two.interrupt()
    assert two.failed(cell, "KeyboardInterrupt").stdout == "[rank 1] early\n"


def test_plots_and_tables(two):
    two.run("import matplotlib.pyplot as plt, pandas as pd")
    same = two.run("plt.plot([0, 1])")
    assert [sorted(data) for data in same.data] == [["text/plain"], ["image/png", "text/plain"]]
    apart = two.run("plt.plot([0, rank]);")
    assert [o.get("text") or "image/png" in o["data"] for o in apart.outputs] == [
        "[rank 0]\n",
        True,
        "[rank 1]\n",
        True,
    ]
    assert ["<table" in data["text/html"] for data in two.run("pd.DataFrame([rank])").data] == [
        True
    ] * 2


def test_display_updates(two):
    cell = two.run("handle = display('a', display_id=True); time.sleep(0.3); handle.update('b')")
    assert cell.text == "'b'\n"
    two.run("handle.update(rank)")
    assert cell.text == "[rank 0] 0\n[rank 1] 1\n"


def test_clear_output(two):
    code = "from IPython.display import clear_output\nfor i in range(4):\n    clear_output(wait=True); print(i); time.sleep(0.15)"
    assert two.run(code).text == "3\n"


def test_descriptor_output_lands_once_in_order_and_before_the_error(two):
    for _ in range(20):
        cell = two.fail(
            "import ctypes, logging\nprint('a'); os.system('echo b'); print('c')\n"
            "os.write(1, b'\\xc3'); os.write(1, b'\\xa9\\n'); os.system('echo d > /dev/stderr')\n"
            "logging.getLogger('x').error('e'); ctypes.CDLL(None).printf(b'f'); 1 / 0",
            "ZeroDivisionError",
        )
        assert cell.text == "a\nb\nc\n\u00e9\nd\ne\nf"


def test_much_output_under_the_gil_does_not_deadlock(two):
    cell = two.run("import ctypes; ctypes.PyDLL(None).write(1, b'x' * 399_999 + b'\\n', 400_000);")
    assert cell.stdout == "x" * 399_999 + "\n"


def test_bytes_and_surrogates(two):
    cell = two.run("print('\\udc80'); sys.stdout.buffer.write(b'\\xff\\n');")
    assert cell.stdout == "\\udc80\n\ufffd\n"


def test_a_forked_worker_prints(two):
    code = "%%rank 0\nlist(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=lambda b: print('in', b)));"
    assert two.run(code).stdout == "in [1]\n"


def test_a_thread_prints_after_its_cell(two):
    cell = two.run("go = threading.Event()\nthreading.Timer(0.5, print, ['late']).start()")
    two.until(lambda: cell.stdout.count("late"))


@pytest.mark.parametrize("live", ["--no-live", "--live"])
def test_no_line_of_a_thread_is_lost_across_cells(two, live):
    cells = [
        two.run(
            f"%ddp start {live}\ndef talk():\n    for i in range(200): print(f'<{{i}}>'); time.sleep(0.003)\nthread = threading.Thread(target=talk)\n%rank 1 thread.start()"
        )
    ]
    cells += [two.run("time.sleep(0.005)") for _ in range(20)]
    cells.append(two.run("%rank 1 thread.join()"))
    two.until(lambda: len(re.findall(r"<\d+>", "".join(cell.text for cell in cells))) == 200, 20)


def test_past_the_limit_the_rest_is_in_files(two):
    cell = two.run("for i in range(60_000): print(rank, i)")
    assert 990_000 < len(json.dumps(cell.stdout)) - 2 <= 1_000_000
    assert cell.stdout.startswith("[rank 0] 0 0\n[rank 1] 1 0\n")
    assert cell.stdout.endswith("[rank 0] 0 59999\n[rank 1] 1 59999\n")
    directory = Path(re.search(r"(/\S+)/rank-\*\.txt", cell.stderr)[1])
    assert (directory / "rank-1.txt").read_text() == "".join(f"1 {i}\n" for i in range(60_000))


def test_a_flood_can_be_interrupted(two):
    cell = two.submit("while True: print('x' * 1000)")
    two.until(lambda: "latest output" in cell.text)
    two.interrupt()
    assert len(two.failed(cell, "KeyboardInterrupt").stdout) <= 1_000_000


@pytest.mark.parametrize(
    "flood", ["control characters", "both streams", "displays", "display updates", "clearing"]
)
def test_a_flood_stays_under_the_servers_rate_limits(two, flood):
    cell = two.submit(FLOODS[flood])
    two.until(
        lambda: share_of_rate_limits(cell.messages[-1500:]) > 0.1 or "latest output" in cell.text
    )
    two.interrupt()
    assert share_of_rate_limits(two.failed(cell, "KeyboardInterrupt").messages) < 1


def test_a_huge_line_and_a_huge_display(two):
    cell = two.run(
        "print('x' * 100_000_000)\n%rank 1 display({'text/html': 'y' * 30_000_000}, raw=True)"
    )
    assert cell.stdout.startswith("xxx") and share_of_rate_limits(cell.messages) < 1
    assert [len(data["text/html"]) for data in cell.data] == [30_000_000]


def test_without_live_output_nothing_is_replaced():
    with Kernel(DDPKERNEL_LIVE="0") as kernel:
        cell = kernel.run("import time; print(rank); time.sleep(rank / 2); print('end')")
    kinds = [message["msg_type"] for message in cell.messages]
    assert kinds == ["status", "execute_input", "stream", "status"]
    assert cell.stdout == "[rank 0] 0\n[rank 1] 1\nend\n"


def test_a_python_warning_shows_once_with_its_ranks(four):
    cell = four.run("\nif rank: warnings.warn('a <b> c', FutureWarning)")
    count = cell.reply["execution_count"]
    assert cell.stderr.startswith("[ranks 1-3] FutureWarning: a <b> c\n[ranks 1-3]   at line 2: if")
    [listing] = four.run("%ddp warnings").data
    assert re.search(rf"\n{count} +1-3 +3 +FutureWarning: a <b> c", listing["text/plain"])
    assert "a &lt;b&gt; c" in listing["text/html"]


def test_ddps_cpp_warning_looks_like_any_other(two):
    two.run("%ddp restart")  # torch gives it once in a process
    two.run(
        "import torch; from torch import nn; DDP = nn.parallel.DistributedDataParallel" + UNUSED
    )
    first, location = two.run("step()").stderr.splitlines()
    assert first.startswith("[ranks 0-1] UserWarning: find_unused_parameters=True was specified")
    assert re.fullmatch(r"\[ranks 0-1\]   at reducer.cpp:\d+", location)
    assert "find_unused_parameters=True" in two.run("%ddp warnings").text


@pytest.mark.parametrize("action", ["ignore", "error", "always"])
def test_filters_govern_cpp_warnings(two, action):
    for _ in range(10):
        cell = two.attempt(
            f"with warnings.catch_warnings():\n    warnings.simplefilter({action!r})\n    {CPP_WARNING}\nprint('on')"
        )
        assert cell.ename == ("UserWarning" if action == "error" else None)
        assert cell.stdout == ("" if action == "error" else "on\n")
        assert cell.stderr.count("careful") == (action == "always")


def test_a_standing_error_filter_fails_the_cell(two):
    two.run("warnings.filterwarnings('error', 'careful')")
    assert two.fail(CPP_WARNING, "UserWarning").reply["evalue"] == "careful"
    two.run("del warnings.filters[0]")


def test_a_cell_can_record_cpp_warnings(two):
    code = f"with warnings.catch_warnings(record=True) as caught:\n    {CPP_WARNING}\n[str(w.message) for w in caught]"
    assert two.run(code).text == "['careful']\n"
