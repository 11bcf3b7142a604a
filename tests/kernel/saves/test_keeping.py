"""Which saves are made unasked, which are kept, what they cost on disk, and whose they are."""

import json
import re
import shutil

import pytest
from harness import IMPORTS, PRELOADED, Kernel
from resumes import BUILD, WRAPS, resumed_at, state_at

DDP = BUILD.format(WRAPS["DDP"])
# The kernel's ten minutes are a second here, and a file stands for the free disk.
IMPATIENT = """
import os, shutil, sys, types
if sys.orig_argv[1:4] == ['-m', 'ddpkernel', 'kernel']:
    from ddpkernel.front.saves import automatic, retention
    automatic.DEFAULT_SECONDS, automatic._MOST_STALL, retention.MOST_UNASKED_BYTES = 1.0, 1.0, 3e6
    shutil.disk_usage = lambda _: types.SimpleNamespace(free=1e6 if os.path.exists('full') else 1e12)
"""


def names(kernel):
    return re.findall(r"\n(\S+) +\d+ +\d+ s ", kernel.run("%ddp load --list").text)


def on_disk(directory):
    return sum({p.stat().st_ino: p.stat().st_size for p in directory.rglob("*")}.values())


def test_long_training_is_saved_unasked_and_short_training_is_not(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(IMPATIENT)
    saves = tmp_path / "ddp-saves"
    with Kernel(2, cwd=tmp_path, PYTHONPATH=str(tmp_path), JPY_SESSION_NAME="nb.ipynb") as kernel:
        kernel.run(f"{IMPORTS}{DDP}time.sleep(1.5); train(2)")
        assert not saves.exists()
        cell = kernel.submit("train(10**9)", allow_stdin=True)
        kernel.until(lambda: len([*saves.glob("nb/auto-*")]) > 1)
        kernel.interrupt()
        said = kernel.failed(cell, "KeyboardInterrupt").stderr
        assert said.count("`%ddp save --every off` turns this off") == 1 and str(saves) in said
        assert names(kernel)[0] == f"auto-{kernel.run('step').text.strip()}"

        slowly = "train(step + 3, lambda: time.sleep(0.6))"
        (tmp_path / "full").touch()
        kept = names(kernel)
        assert kernel.run(slowly, allow_stdin=True).stderr.count("the disk is too full") == 1
        assert not kernel.run(slowly, allow_stdin=True).stderr and names(kernel) == kept

        (tmp_path / "full").unlink()
        kernel.run(f"%ddp save mine\nlarge = torch.rand(1 << 20)\n{slowly}")
        assert names(kernel)[1:] == ["mine"]  # the newest alone is over the cap
        kept = names(kernel)
        kernel.run(f"%ddp save --every off\n{slowly}")
        assert names(kernel) == kept


def test_with_no_room_for_a_copy_training_waits_for_the_writing(kernel):
    kernel.run(DDP + "import ddpkernel.rank.saves.saver as s; s.free_bytes = lambda: 0; del s")
    kernel.run("%ddp save --every 2")
    undisturbed = state_at(kernel, 7)
    kernel.run("%ddp resume auto-4")
    assert state_at(kernel, 7) == undisturbed


@pytest.mark.parametrize(
    "command", ["save", "save\n%ddp load", "resume", "save --every 1\ntrain(2)"]
)
def test_nothing_of_a_save_keeps_a_variable_alive(kernel, command):
    kernel.run(f"{DDP}import gc, weakref; gc.disable(); large = torch.ones(99999)\n%ddp {command}")
    kernel.run("it = weakref.ref(large); del large; assert it() is None")


def test_each_experiments_last_save_is_kept(kernel):
    kernel.run(f"{DDP}%ddp save --every 2\ntrain(29)")
    kernel.run(f"{DDP}train(12)")
    assert [n for n in names(kernel) if n.startswith("auto")] == [
        "auto-12",
        "auto-10",
        "auto-8",
        "auto-29",
    ]


@pytest.mark.parametrize(
    "code",
    [
        "%%prun -q\ntrain(5)",
        "import cProfile\nwith cProfile.Profile(): train(5)",
        "with torch.profiler.profile(with_stack=True, activities=[torch.profiler.ProfilerActivity.CPU]): train(5)",
    ],
)
def test_saves_are_exact_under_a_profiler(kernel, code):
    kernel.run(f"{DDP}%ddp save --every 2")
    kernel.run(code)
    undisturbed = state_at(kernel, 5)
    kernel.run("%ddp load auto-4")
    assert state_at(kernel, 5) == undisturbed


def test_a_second_save_adds_only_what_changed(kernel, tmp_path):
    kernel.run(
        DDP
        + "frozen = nn.Sequential(*(nn.Linear(200, 200) for _ in range(20))); data = torch.rand(1 << 21)\n"
        "texts = [str(i) * 9 for i in range(50000)]; rows = list(torch.rand(2000, 99).cpu().numpy().copy())\n"
        "train(2)\n%ddp save one"
    )
    first = on_disk(tmp_path / "saves")
    assert 14e6 < first < 18e6  # so what the ranks share is there once
    kernel.run("train(4)\n%ddp save two")
    assert on_disk(tmp_path / "saves") - first < 4e5
    shutil.rmtree(tmp_path / "saves/nb/one")
    assert resumed_at(kernel.run("%ddp resume two")) == 4


def test_passwords_and_tokens_are_left_out(kernel, tmp_path):
    cell = kernel.submit(
        "import getpass\nword = getpass.getpass(); header = {'auth': f'Bearer {word}'}\n"
        "os.environ['HF_TOKEN'] = 'hf_' + 'x' * 9; token = os.environ['HF_TOKEN']\n"
        "net = nn.Linear(1, 1); net.token = token; fine = 'text'"
    )
    kernel.answer("hunter2!")
    kernel.finish(cell)
    said = kernel.run("%ddp save").stdout
    for name in ("word", "header", "token"):
        assert f"  {name}: it holds a password or a token." in said
    assert "net: all but a password or a token in it is saved" in said
    files = (path.read_bytes() for path in (tmp_path / "saves").rglob("*") if path.is_file())
    assert not any(b"hunter2" in data or b"hf_xxx" in data for data in files)
    cell = kernel.run("%ddp resume\nassert fine and net.weight.numel() and 'word' not in dir()")
    assert "HF_TOKEN" not in cell.stdout  # its statement has set it again


def test_a_token_that_is_typed_into_a_cell_costs_none_of_its_functions(kernel):
    kernel.run(
        "os.environ['MY_TOKEN'] = 'typed-in-here'; Out, env = [1], os.environ\ndef f(): return 1"
    )
    assert "Not brought" not in kernel.run("%ddp resume").stdout
    kernel.run("assert f() == 1 and Out == [1] and env is os.environ")


def test_a_load_keeps_code_and_what_the_user_has_set_since(kernel):
    setup = "config = {{'rate': {}}}; class_ = type('C', (), {{}})\nclass Count: n = 0\n"
    kernel.run(
        DDP + setup.format(1) + "def seen(): Count.n += config['rate']\ntrain(2, seen)\n%ddp save"
    )
    kernel.run(setup.format(5) + "def seen(): Count.n += 100\nnew = Count\ntrain(4, seen)")
    assert "Left as you have set them since: `config`." in kernel.run("%ddp load").stdout
    kernel.run(
        "assert (step, len(losses), config['rate'], Count.n) == (2, 2, 5, 2) and Count is new"
    )
    kernel.run("seen(); assert Count.n == 102")


def test_saves_follow_their_notebook_and_not_its_name(tmp_path):
    def opened(name, cell_id):
        (tmp_path / f"{name}.ipynb").write_text(json.dumps({"cells": [{"id": cell_id}]}))
        return Kernel(2, cwd=tmp_path, JPY_SESSION_NAME=f"{name}.ipynb", PYTHONPATH=PRELOADED)

    with opened("Untitled", "first") as kernel:
        kernel.run("mine = 1\n%ddp save best")
    with opened("copy", "first") as kernel:
        assert "There are no saves" in kernel.fail("%ddp resume", "UsageError").traceback
    (tmp_path / "copy.ipynb").unlink()
    with opened("Untitled", "second") as kernel:
        said = kernel.fail("%ddp resume", "UsageError").traceback
        assert re.search(r"\n  best: step 0, \d+ s old, begins with mine = 1", said)
        kernel.run("assert 'mine' not in dir(); mine = 2\n%ddp save best")
    with opened("renamed", "first") as kernel:
        assert kernel.run("%ddp resume\nprint(mine)").stdout.endswith("\n1\n")
