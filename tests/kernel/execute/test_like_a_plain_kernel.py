import re
import sys

import pytest
from harness import OLD_IPYTHON, Kernel

BROKEN_IN_IPYTHON_7 = pytest.mark.skipif(
    OLD_IPYTHON and sys.version_info >= (3, 12), reason="IPython 7 can't do this on Python 3.12"
)
CELLS = [
    "x = 6 * 7\nx",
    "_ + 1, Out[1], In[1]",
    "print('a', end=''); display({'k': [1, 2]}); print('b')",
    "import sys; print('out', flush=True); print('err', file=sys.stderr)",
    "x;",
    "",
    "import asyncio\nawait asyncio.sleep(0, 'woke')",
    "!echo {x}\nprint(_exit_code)",
    "def f(word):\n    !echo {word}\nlines = !echo a; echo b\nlines",
    "%%writefile helper.py\nprint('loaded', __name__)\nvalue = 1",
    "%run helper.py\nvalue",
    "%%bash\ncat helper.py | wc -l",
    "%%capture kept\nprint(1); display(2)",
    "kept.stdout, len(kept.outputs)",
    "%env SOME=thing",
    "import warnings; warnings.filterwarnings('ignore', '.*pickleshare')",  # IPython 8's, on %cd
    "import os; os.makedirs('sub', exist_ok=True)\n%cd -q sub\nos.path.basename(os.getcwd())",
    "%matplotlib inline\nimport matplotlib.pyplot as plt\nplt.plot([1, 2])\n!true\nplt.title('one figure');",
    "from IPython.display import Markdown\nMarkdown('*a*')",
    "print('never')\n!true\n1 +",
    "{}['k']",
    "%reset -f\n'x' in dir()",
]


def comparable(cell):
    outputs = []
    for output in cell.outputs:
        kept = {
            key: output.get(key)
            for key in ("output_type", "name", "text", "data", "ename", "execution_count")
        }
        if kept["name"] and outputs and outputs[-1]["name"] == kept["name"]:
            kept["text"] = outputs.pop()["text"] + kept["text"]
        outputs.append(kept)
    return cell.reply["status"], cell.reply["execution_count"], outputs


def test_a_plain_notebook_gives_the_same_outputs(tmp_path):
    runs = []
    for name in ("python3", "ddpkernel"):
        (tmp_path / name).mkdir()
        with Kernel(name=name, cwd=tmp_path / name) as kernel:
            runs.append([comparable(kernel.attempt(code)) for code in CELLS])
    for code, plain, ours in zip(CELLS, *runs, strict=True):
        assert ours == plain, code


def shell_reply(kernel, message_id):
    while (reply := kernel.client.get_shell_msg(timeout=60))["parent_header"][
        "msg_id"
    ] != message_id:
        pass
    return reply["content"]


@pytest.mark.parametrize(
    ("code", "matches"),
    [
        ("only_", ["only_on_0"]),
        ("%%rank 1\nonly_", ["only_on_1"]),
        ("%rank -1 y = only_", ["only_on_1"]),
        ("%ddp re", ["restart", "resume", "require"]),
        ("%ddp start --backend g", ["gloo"]),
        ("%ddp stacks --n", ["--native"]),
        ("%%rank 0 --k", ["--keep-going"]),
        ("%%ran", ["%%rank"]),
        ("%dd", ["%ddp", "%%ddp"]),
    ],
)
def test_completion(two, code, matches):
    two.run("globals()[f'only_on_{rank}'] = 'text'")
    reply = shell_reply(two, two.client.complete(code))
    assert reply["matches"] == matches or (OLD_IPYTHON and set(matches) <= set(reply["matches"]))
    assert matches[0].startswith(code[reply["cursor_start"] : reply["cursor_end"]])


def test_inspection_asks_a_selected_rank(two):
    two.run("def f():\n    'mine'\nmine = f'value of {rank}'")
    assert (
        "value of 1" in shell_reply(two, two.client.inspect("%%rank 1\nmine"))["data"]["text/plain"]
    )
    assert "'mine'" in two.run("f??").reply["payload"][0]["data"]["text/plain"]


def test_history_has_every_cell(two):
    two.run("%%rank 1\n5")
    two.run("%ddp warnings")
    history = shell_reply(two, two.client.history(hist_access_type="tail", n=2, output=True))[
        "history"
    ]
    assert [entry[2] for entry in history] == [["%%rank 1\n5", "5"], ["%ddp warnings", None]]


def test_silent_execution_and_user_expressions(two):
    count = two.run("1").reply["execution_count"]
    cell = two.run("x = 3; x", silent=True, user_expressions={"double": "2 * x"})
    assert (
        cell.outputs == [] and cell.reply["user_expressions"]["double"]["data"]["text/plain"] == "6"
    )
    assert two.run("x").reply["execution_count"] == count + 1


def test_timeit_keeps_ranks_in_step(two):
    # Alone, the ranks would settle on different loop counts.
    cell = two.run(
        "%timeit -r 2 works = dist.barrier(async_op=True); time.sleep(0.021 if rank else 0.015)"
    )
    assert len(set(re.findall(r"(\d+) loops? each", cell.stdout))) == 1
    assert "Wall time" in two.run("%time dist.barrier()").stdout


@BROKEN_IN_IPYTHON_7
def test_a_file_that_nothing_refers_to_is_closed_at_once(two):
    two.run("open(f'at once {rank}', 'w').write('x'); assert open(f'at once {rank}').read() == 'x'")


def test_autoreload(two, tmp_path):
    module = tmp_path / "changing.py"
    module.write_text("def f(): return 1")
    two.run(
        f"%load_ext autoreload\n%autoreload 2\nsys.path.append({str(tmp_path)!r})\nfrom changing import f"
    )
    two.run(
        f"%%rank 0\nopen({str(module)!r}, 'w').write('def f(): return 22'); os.utime({str(module)!r}, (2e9, 2e9))"
    )
    assert two.run("print(f())\n%autoreload 0").stdout == "22\n"


@pytest.mark.parametrize(
    ("code", "times"),
    [
        ("!echo x >> {log}", 1),
        ("%%bash -s {log}\necho x >> $1", 1),
        ("%%writefile -a {log}\nx\n", 1),
        (
            "for i in range(2):\n    !sleep 0.2; echo x >> {log}\n    assert len(open(log).readlines()) > i",
            2,
        ),
        ("if rank == 3:\n    !echo x >> {log}\nelse:\n    pass\nassert os.path.exists(log)", 1),
        ("%%time\n%%writefile -a {log}\nx\n", 1),
        ("%%capture\n%%bash -s {log}\necho x >> $1", 1),
        ("for shard in [rank % 2]:\n    !echo x >> {log}; : {shard}", 2),
        ("def add():\n    !echo x >> {log}\n%rank 1,2 add()  # twice:", 2),
        pytest.param("out = !echo x >> {log}", 4, marks=BROKEN_IN_IPYTHON_7),
        ("%%rank all\n!echo x >> {log}", 4),
        ("%rank 1,2 !echo x >> {log}", 2),
        (
            "time.sleep(rank / 10); assert not os.path.exists(log)\n!sleep 0.2; echo x >> {log}\nopen(log);",
            1,
        ),
    ],
)
def test_what_changes_the_machine_runs_once(four, tmp_path, code, times):
    four.run(f"log = {str(tmp_path / 'log')!r}")
    four.run(code)
    assert (tmp_path / "log").read_text() == "x\n" * times


def test_pip_runs_once(two):
    assert re.fullmatch(r"pip \S+ from .*\r\nNote: .*\n", two.run("%pip --version").stdout)


DEFINED = """
class Squares(torch.utils.data.Dataset):
    def __len__(self): return 3
    def __getitem__(self, i): return Box(square(i))
class Box:
    def __init__(self, value): self.value = value
class Empty: pass
def square(i): return i * i + torch.zeros(()).item()
def first(batch): return batch[0]
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_definitions_reach_workers(two, method):
    two.run(DEFINED)
    cell = two.run(
        f"%%rank 1\nloader = torch.utils.data.DataLoader(Squares(), num_workers=1, collate_fn=first, multiprocessing_context={method!r})\n"
        f"with torch.multiprocessing.get_context({method!r}).Pool(1) as pool: print(pool.map(square, [3]))\n"
        "[(type(box) is Box, box.value) for box in loader]"
    )
    assert cell.text == "[9.0]\n[(True, 0.0), (True, 1.0), (True, 4.0)]\n"


def test_definitions_can_be_gathered_saved_and_read(two):
    two.run(DEFINED)
    two.run(
        "import inspect, io\nboxes = [None] * 2; dist.all_gather_object(boxes, Box(rank))\n"
        "assert [box.value for box in boxes] == [0, 1]\n"
        "file = io.BytesIO(); torch.save(Box(5), file); file.seek(0)\n"
        "assert torch.load(file, weights_only=False).value == 5\n"
        "assert inspect.getsource(Box).startswith('class Box:\\n    def') and inspect.getsource(Empty) == 'class Empty: pass\\n'\n"
        "assert inspect.getsource(first).startswith('def first')"
    )


@pytest.mark.parametrize(
    "change",
    [
        "import io; sys.stdout = io.StringIO()",
        "sys.stdout = sys.stderr = None",
        "sys.stdout.close()",
        "sys.stdout = open(os.devnull, 'w'); sys.stdout.close()",
        "signal.signal(signal.SIGINT, signal.SIG_IGN)",
    ],
)
def test_one_cell_does_not_break_the_next(two, change):
    two.run(change)
    cell = two.submit("print('still here'); time.sleep(600)")
    two.until(lambda: "still here" in cell.stdout)
    two.interrupt()
    two.failed(cell, "KeyboardInterrupt")


def test_text_progress_bars_update_in_place_and_end_as_one(four):
    cell = four.submit(
        "from tqdm import tqdm\nfor i in tqdm(range(8)): time.sleep(0.1 + rank / 50)"
    )
    four.until(lambda: "%|" in cell.text)
    while not cell.idle:
        assert cell.text.count("%|") <= 8
        seen = len(cell.messages)
        four.until(lambda seen=seen: len(cell.messages) > seen)
    assert re.fullmatch(r"100%\|.{10}\| 8/8 \[.*\] *\n", four.finish(cell).text)


def test_reset_after_torch_compile(two):
    two.run("""import gc
for i in range(20):
    exec(f'def f{i}(x): return x + {i}'); torch.compile(globals()[f'f{i}'], backend='eager')(torch.ones(1))
torch.compiler.reset()""")
    cell = two.run("%reset -f\nimport gc; gc.collect(); assert 'f0' not in globals()")
    assert cell.stderr == ""
