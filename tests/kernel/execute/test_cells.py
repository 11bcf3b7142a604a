import re

import pytest
from harness import OLD_IPYTHON, until_exists

pytestmark = pytest.mark.core


def test_a_rank_has_its_variables(four):
    assert four.run(
        "print(rank == local_rank == dist.get_rank(), world_size, repr(device))"
    ).stdout == ("True 4 device(type='cpu')\n")


def test_ranks_are_ipyparallel_engines(two):
    code = "from ipyparallel.engine.app import IPEngine; isinstance(get_ipython().kernel.parent, IPEngine)"
    assert two.run(code).text == "True\n"


def test_only_selected_ranks_run(four):
    four.run("x = 0")
    four.run("\n%%rank ::2 # even\nx += 1")
    four.run("def f():\n    y = 10\n    %rank 0,1 y *= 2\n    return y\nx += f()")
    assert four.run("x").text == "[rank 0] 21\n[rank 1] 20\n[rank 2] 11\n[rank 3] 10\n"


def test_another_cell_magic_may_follow(two):
    assert two.run("%%rank 1\n%%capture kept\nprint(rank)").outputs == []
    assert two.run("%%rank 1\nkept.stdout").text == "'1\\n'\n"


@pytest.mark.parametrize(
    "head",
    ["", "\n\n", "%%rank 1\n", "\n%%rank 1\n\n", "x = 1\n%ddp warnings\n", "%rank 0 (1,\n2)\n"],
)
def test_line_numbers_match_the_cell_as_typed(two, head):
    line = head.count("\n") + 1
    cell = two.fail(head + "1 / 0", "ZeroDivisionError")
    place = " in <module>" if OLD_IPYTHON else f", line {line}\n"
    assert f"Cell In[{cell.reply['execution_count']}]{place}" in cell.traceback
    assert re.search(rf"-> {line} 1 / 0", cell.traceback)
    assert f"line {line}\n" in two.fail(head + "1 +* 2", "SyntaxError").traceback


def test_identical_failures_fold(four):
    cell = four.fail("raise ValueError('same')", "ValueError")
    assert cell.reply["evalue"] == "same"
    assert cell.traceback.startswith("[ranks 0-3] ValueError: same\n")
    assert cell.traceback.count("Traceback") == 1
    assert cell.traceback.endswith("\nVariables are kept.")


def test_different_failures_each_show(four):
    cell = four.fail(
        "dist.barrier()\nif rank == 3: {}['k']\nraise ValueError(rank // 2)", "ValueError"
    )
    heads = re.findall(r"^\[rank.*", cell.traceback, re.MULTILINE)
    assert [head.split(" (")[0] for head in heads] == [
        "[ranks 0-1] ValueError: 0",
        "[rank 3] KeyError: 'k'",
        "[rank 2] ValueError: 1",
    ]


@pytest.mark.parametrize(
    ("code", "ename"),
    [
        ("%nonsense", "UsageError"),
        ("sys.exit(3)", "SystemExit"),
        ("exit()", "SystemExit"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("class A:\n    def __repr__(self): raise OSError\nA()", "OSError"),
        ("class E(Exception):\n    def __str__(self): 1 / 0\nraise E", "E"),
        ("raise ValueError('\\udc80')", "ValueError"),
        ("dist.all_reduce(torch.ones(1), op=dist.ReduceOp.BAND)", "RuntimeError"),
        ("dist.broadcast(torch.ones(1), group_src=7)", "RuntimeError"),
        ("import asyncio\nawait asyncio.sleep(0)\n1 / 0", "ZeroDivisionError"),
    ],
)
def test_any_failure_is_one_error_and_costs_one_cell(two, code, ename):
    two.fail(code, ename)
    two.check_group()


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ("%%rank 2", "no rank 2"),
        ("%%rank", "No ranks"),
        ("%%rank 0 --keepgoing", "Did you mean --keep-going"),
        ("%ddp stats", "Did you mean status"),
        ("%ddp warnings now", "takes no options"),
        ("%ddp restart --bakend gloo", "Did you mean --backend"),
        ("%ddp restart -n 100000", "limit of 256"),
        ("%ddp restart --backend nccl", "--backend gloo"),
        ("%ddp restart -n 1\n%%rank 1", "no rank 1"),
        ("x = 2\n%rank 5 x = 3", "no rank 5"),
    ],
)
def test_bad_input_runs_nothing(two, header, cause):
    two.run("x = 1")
    assert cause in two.fail(header + "\nx = 4", "UsageError").reply["evalue"]
    assert two.run("x").text == "1\n"


def test_commands_and_code_take_turns(two):
    cell = two.run("print('before')\n%ddp status\nprint('after')\n5")
    assert re.fullmatch(
        r"before\n(Cell \d+ finished [^\n]*\n\n)?2 ranks on gloo.\n.*gdb -p \d+ or lldb.*\nafter\n5\n",
        cell.text,
        re.DOTALL,
    )


def test_help(two):
    assert "%ddp restart" in two.run("%ddp help").stdout
    assert "SPEC is 0" in two.run("%%rank?").reply["payload"][0]["data"]["text/plain"]


@pytest.mark.parametrize(
    ("failure", "ename"),
    [
        ("1 / rank", "ZeroDivisionError"),
        ("rank and dist.barrier()", "CollectiveDeadlock"),
        ("rank and os._exit(1)", "RankDied"),
        ("print('waiting'); time.sleep(600)", "KeyboardInterrupt"),
    ],
)
def test_all_queued_cells_are_dropped_after_a_failure(two, tmp_path, failure, ename):
    failing = two.submit(f"{until_exists(tmp_path / 'sent')}\n{failure}", stop_on_error=True)
    queued = [two.submit("x = 1") for _ in range(20)]
    two.control("kernel_info_request", {})  # there and back, behind the queued cells
    (tmp_path / "sent").touch()
    if ename == "KeyboardInterrupt":
        two.until(lambda: "waiting" in failing.text)
        two.interrupt()
    assert [two.finish(cell).reply["status"] for cell in queued] == ["aborted"] * 20
    two.failed(failing, ename)
    assert two.run("'x' in dir()").text == "False\n"


def test_a_runaway_recursion_shows_its_two_ends(two):
    traceback = two.fail("def f(): f()\nf()", "RecursionError").traceback
    assert traceback.count("def f(): f()") < 50 and "frames from the middle" in traceback
    two.run("import traceback; assert len(traceback.extract_tb(sys.last_traceback)) > 500")


@pytest.mark.parametrize("code", ["1 +", "%rank 1 1 +", "x = 1\n!true\nreturn"])
@pytest.mark.parametrize("command", ["restart", "copy kept --from 0 --to 1"])
def test_a_syntax_error_stops_the_commands_above_it(two, command, code):
    two.run("kept = rank")
    two.fail(f"%ddp {command}\n{code}", "SyntaxError")
    two.run("assert kept == rank")


def test_what_only_ipython_reads_is_no_syntax_error_below_a_command(two):
    assert two.run("%ddp start\nenv SOME=1").stdout == "env: SOME=1\n"


def test_escape_codes_stay_out_of_html(two):
    two.run("warnings.warn('\\x1b[31m<red>\\x1b[0m')")
    html = two.run("%ddp warnings").data[0]["text/html"]
    assert "UserWarning: &lt;red&gt;<" in html and "\x1b" not in html


def test_every_patch_is_in_the_table_and_can_be_made(two):
    cell = two.run("""%%rank 0
import debugpy.server.api, types
from ddpkernel.rank import frames, patches
def is_ours(value):
    value = getattr(value, 'fget', None) if type(value) is property else value
    value = value.func if type(value).__name__ == 'partial' else value
    value = value.__func__ if type(value) is types.MethodType else value
    return type(value) is types.FunctionType and value.__code__.co_filename.startswith(frames.KERNEL_DIRECTORY)
listed = [patches.original(target) for target in patches.PATCHES if target.partition(':')[0] in sys.modules]
listed.append(getattr(patches.original('multiprocessing.reduction:ForkingPickler'), 'reducer_override', None))
modules = [m for name, m in list(sys.modules.items()) if not name.startswith(('ddpkernel', '__m')) and type(m) is types.ModuleType]
owners = modules + [c for m in modules for c in list(vars(m).values()) if issubclass(type(c), type) and not str(c.__module__).startswith('ddpkernel')]
found = [(owner, name, value) for owner in owners for name, value in list(vars(owner).items()) if is_ours(value)]
print(len(found) > 20, [(owner, name) for owner, name, value in found if not any(value is one for one in listed)], patches.missing())""")
    assert cell.stdout == "True [] []\n"


def test_the_kernel_still_answers_when_every_warning_is_an_error(two):
    two.run("filters = warnings.filters[:]; warnings.simplefilter('error')")
    two.fail("1 / rank; dist.barrier()", "ZeroDivisionError")
    assert two.run("warnings.filters[:] = filters").text == ""


def test_a_cell_that_exits_gets_no_advice_on_how_to_end_the_kernel(two):
    assert not two.fail("sys.exit(3)", "SystemExit").stderr
