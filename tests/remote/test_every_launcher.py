"""One suite for each launcher, on four ranks. Rank 3 is on the second host, where there is one."""

import json
import re
from pathlib import Path

import pytest
from debug_clients import NotebookClient, places
from harness import IMPORTS, Kernel

STARTS = {
    "local": "-n 4",
    "ssh": "--hosts a:2,b:2",
    "slurm": "--launcher slurm --nodes 2 -n 4",
}
MODEL = """
torch.manual_seed(0)
model = DDP(nn.Linear(4, 1)); optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def step():
    optimizer.zero_grad(); model(torch.ones(4) * rank).sum().backward(); optimizer.step()
step()
"""


@pytest.fixture(
    scope="module", params=[pytest.param("local", marks=pytest.mark.extended), "ssh", "slurm"]
)
def launched(request, tmp_path_factory):
    if request.param == "local":
        directory = tmp_path_factory.mktemp("nb")
        kernel = Kernel(cwd=directory)
    else:
        site = request.getfixturevalue(request.param)
        directory, kernel = site.work, site.kernel()
    with kernel:
        kernel.run(f"%ddp start {STARTS[request.param]}")
        kernel.directory, kernel.hosts = directory, 1 if request.param == "local" else 2
        yield kernel


@pytest.fixture
def kernel(launched):
    launched.run(IMPORTS)
    return launched


def test_ranks_know_their_place(kernel):
    each = 4 // kernel.hosts
    cell = kernel.run(f"""
env = {{k: int(v) for k, v in os.environ.items() if v.isdigit()}}
assert (env['GROUP_RANK'], env['LOCAL_RANK']) == divmod(rank, {each}) == (rank // {each}, local_rank)
assert (env['LOCAL_WORLD_SIZE'], env['GROUP_WORLD_SIZE']) == ({each}, {kernel.hosts})
assert env.get('SLURM_PROCID', rank) == rank
print(os.getcwd())""")
    assert (cell.stdout, cell.stderr) == (f"{kernel.directory}\n", "")
    kernel.run("dist.TCPStore(os.environ['MASTER_ADDR'], env['MASTER_PORT']).add('reached', 1)")
    kernel.check_group()


def test_descriptor_output_and_cpp_warnings(kernel):
    cell = kernel.run("""
if rank == 3: os.write(1, b'from C\\n')
model = DDP(nn.Linear(2, 2), find_unused_parameters=True)
model(torch.ones(2)).sum().backward()""")
    assert cell.stdout == "[rank 3] from C\n"
    assert cell.stderr.startswith("[ranks 0-3] UserWarning: find_unused_parameters=True")


def test_a_failure_is_repaired_and_the_model_trains_on(kernel):
    kernel.run(MODEL)
    cell = kernel.fail("1 / (rank - 3); step()", "ZeroDivisionError")
    assert "[ranks 0-2] were waiting for rank 3 in " in cell.traceback
    kernel.fail("if rank != 3: dist.barrier()", "CollectiveDeadlock")
    assert "equal on ranks 0-3" in kernel.run("step(); step()\n%ddp compare model").text


def test_checked_collectives(kernel):
    kernel.fail(
        "%ddp start --check\ndist.all_reduce(torch.ones(5000 if rank == 3 else 6))",
        "CollectiveMismatch",
    )
    kernel.check_group()
    kernel.run("%ddp start --no-check")


def test_a_dead_rank_is_replaced_and_refilled(kernel):
    kernel.run(MODEL)
    cell = kernel.fail("if rank == 3: print('last words'); os.abort()\nstep()", "RankDied")
    assert re.search(r"SIGABRT.*line 1: if rank == 3.*last words", cell.traceback, re.DOTALL)
    kernel.run(
        "%ddp copy model optimizer step --from 0 --to 3\nstep()\n%ddp compare model --assert"
    )
    cell = kernel.run("%rank 3 model.module.bias.data += 1\n%ddp compare model")
    assert re.search(r"bias.*\b3\b", cell.text)


def test_an_interrupt(kernel):
    cell = kernel.submit("if rank == 3: print('asleep'); time.sleep(600)\ndist.barrier()")
    kernel.until(lambda: "asleep" in cell.text)
    kernel.interrupt()
    assert "[rank 3] was interrupted at cell" in kernel.failed(cell, "KeyboardInterrupt").traceback
    kernel.check_group()


def test_shell_commands_run_once_on_each_host(kernel):
    cell = kernel.run(
        "!echo top > once.txt; exit $GROUP_RANK\ncode = _exit_code\n"
        "if True:\n    !echo nested >> once.txt\n"
        "assert code == int(os.environ['GROUP_RANK'])\nprint(open('once.txt').read().split())"
    )
    assert cell.stdout == "['top', 'nested']\n"


def test_the_debugger(kernel):
    kernel.run(
        "%%rank 3\nopen('only_here.py', 'w').write('def double(x):\\n    return 2 * x\\n')\n"
        "import importlib; importlib.invalidate_caches(); import only_here"
    )
    kernel.run("%ddp debug 3")
    debugger = NotebookClient(kernel).start()
    cell = debugger.run(
        "model = DDP(nn.Linear(2, 2))\nif rank == 3:\n    only_here.double(4)", 1, 3
    )
    frames = debugger.stopped()
    assert places(frames) == [("[rank 3] <module>", 1)]
    assert not frames[0]["source"].get("sourceReference")
    assert places(debugger.step()) == [("[rank 3] <module>", 2)]
    debugger.step("continue")
    inside = debugger.step("stepIn")[0]
    assert debugger.variables(inside)["x"] == "4"
    assert "return 2 * x" in debugger.request("source", source=inside["source"])["content"]
    debugger.request("disconnect")
    assert kernel.finish(cell).reply["status"] == "ok"


def test_a_prompt(kernel):
    cell = kernel.submit("%ddp debug 3\nbreakpoint()\ndist.barrier()", allow_stdin=True)
    assert "rank 3" in kernel.answer("p rank * 11")
    kernel.answer("c")
    assert "33" in kernel.finish(cell).text and cell.reply["status"] == "ok"


def test_native_stacks(kernel):
    tree = kernel.run("%ddp stacks --native --all-threads").stdout
    assert "[ranks 0-3]" in tree and "C++ gloo::" in tree and "could not be read" not in tree


def test_a_profile_finds_the_straggler(kernel):
    cell = kernel.run(
        "%%ddp profile\nfor _ in range(3):\n    time.sleep(0.6 * (rank == 3)); dist.all_reduce(torch.ones(9))"
    )
    assert re.search("[Rr]ank 3 is the straggler", cell.text), cell.text
    trace = Path(kernel.directory, re.search(r"Open (\S+) in Perfetto", cell.text)[1])
    events = json.loads(trace.read_text())["traceEvents"]
    assert len({event["pid"] for event in events if event["name"] == "gloo:all_reduce"}) == 4


def test_a_restart_keeps_the_hosts(kernel):
    agents = kernel.run("kept = 1; print(os.getppid())").stdout
    cell = kernel.run("%ddp restart\nimport os; assert 'kept' not in dir(); print(os.getppid())")
    assert cell.stdout == agents


def test_a_groups_store_refuses_and_times_out(kernel):
    kernel.run("import datetime; store = dist.distributed_c10d._get_default_store()")
    assert kernel.attempt("store.set(f'k{rank}', 'text'); store.add(f'k{rank}', 1)").ename
    cell = kernel.attempt("store.wait(['never'], datetime.timedelta(seconds=0.1))")
    assert "timeout" in cell.reply["evalue"].lower()
    kernel.run("dist.barrier(dist.new_group())")
