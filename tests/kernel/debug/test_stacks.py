import re
import shutil
import subprocess
import sys

import pytest
from harness import Kernel, wait_for

needs_gdb = pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
STUCK = """import re
def work():
    if rank == 2: print('busy'); re.match('(a*)*b', 'a' * 99)
    dist.barrier()
work()"""


def from_a_terminal(kernel, *flags):
    command = [sys.executable, "-m", "ddpkernel", "stacks", *flags, str(kernel.processes()[0].pid)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_odd_rank_stands_out_even_holding_the_gil(four):
    cell = four.submit(STUCK)
    four.until(lambda: "busy" in cell.text)
    python = wait_for(lambda: "[ranks 0-1,3]" in (tree := from_a_terminal(four)) and tree)
    native = from_a_terminal(four, "--native")
    four.interrupt()
    four.failed(cell, "KeyboardInterrupt")
    assert re.fullmatch(
        r"\[ranks 0-3\]\n  cell \d+, line 5: work\(\)\n"
        r"  \[ranks 0-1,3\]\n    cell \d+, line 4: dist.barrier\(\)\n(    .*\n)*    barrier \(torch/.*\n"
        r"  \[rank 2\]\n    cell \d+, line 3: .*\n    \w*match \(re.*\n",
        python,
    )
    assert re.search(
        r"barrier \(torch/.*C\+\+ c10d::Work::wait .*\[rank 2\].*match \(re",
        native,
        re.DOTALL,
    )


def test_threads_of_idle_ranks(two):
    two.run(
        "go = threading.Event()\nif rank: threading.Thread(target=lambda: go.wait(), name='loader').start()"
    )
    assert two.run("%ddp stacks").stdout == "[ranks 0-1]\n  not running a cell\n"
    tree = two.run("%ddp stacks --all-threads").stdout
    assert (
        re.search(r"\n\nThread loader\n\[rank 1\]\n  cell \d+, line 2", tree)
        and tree.count("\nThread ") == 1
    )
    assert "gloo" in two.run("%ddp stacks --native --all-threads\ngo.set()").stdout


def test_an_unknown_kernel_is_named(two):
    done = subprocess.run(
        [sys.executable, "-m", "ddpkernel", "stacks", "no-such"], capture_output=True, text=True
    )
    assert done.returncode == 2 and f"pid {two.processes()[0].pid}" in done.stderr


@needs_gdb
def test_a_cpp_breakpoint(two):
    cell = two.submit(
        "%%rank 1 --gdb at::_ops::neg::call --hits 2\n-torch.ones(1)\nfor _ in range(5): torch.ones(1).neg()\nprint('end')"
    )
    assert two.finish(cell, 150).reply["status"] == "ok"  # gdb reads all of torch's symbols
    hits = cell.stdout.split("at::_ops::neg::call, hit ")[1:]
    assert [re.search(r"cell \d+, line (\d)", hit)[1] for hit in hits] == ["2", "3"]
    assert all("C++ at::_ops::neg::call (libtorch_cpu.so)" in hit for hit in hits)
    assert "end\n" in cell.stdout
    two.check_group()


@needs_gdb
def test_a_cell_under_gdb_can_be_interrupted(two):
    cell = two.submit("%%rank 1 --gdb at::_ops::neg::call\nprint('running'); time.sleep(600)")
    two.until(lambda: "running" in cell.text, 120)
    two.interrupt()
    assert "was not called" in two.failed(cell, "KeyboardInterrupt").stdout
    assert two.run("(-torch.ones(1)).item()").text == "-1.0\n"


@needs_gdb
def test_an_unknown_symbol_gets_near_matches_and_runs_nothing(two):
    cell = two.submit("%%rank 1 --gdb at::_ops::neg::cal\nran = 1")
    two.failed(two.finish(cell, 150), "UsageError")  # gdb reads all of torch's symbols
    assert "Near matches: at::_ops::neg::call" in cell.reply["evalue"]
    assert two.run("'ran' in dir()").text == "False\n"


def test_without_gdb_the_cell_runs_and_says_what_to_install(tmp_path):
    (tmp_path / "python").symlink_to(sys.executable)
    with Kernel(PATH=str(tmp_path)) as kernel:
        cell = kernel.run("%%rank 1 --gdb f\nprint('ran')")
    assert cell.stdout == "ran\n" and "gdb is not installed" in cell.stderr


def test_without_ptrace_rights_python_stacks_still_show(two):
    """A process can have only one tracer, so this is refused even for root."""
    pid = int(two.run("%rank 1 print(os.getpid())").stdout.split()[-1])
    seize = f"import ctypes, sys; print(ctypes.CDLL(None).ptrace(0x4206, {pid}, 0, 0), flush=True); sys.stdin.read()"
    with subprocess.Popen(
        [sys.executable, "-c", seize], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as tracer:
        if tracer.stdout.readline() != b"0\n":
            pytest.skip("ptrace is restricted here")
        tree = two.run("%ddp stacks --native").stdout
    assert tree.startswith("[ranks 0-1]\n  not running a cell\n[rank 1] could not be read")
    assert "ptrace_scope" in tree and "Only Python frames" in tree
