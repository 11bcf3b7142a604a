import re

import pytest


@pytest.mark.parametrize("call", ["breakpoint()", "import pdb; pdb.set_trace()"])
def test_ranks_prompt_one_at_a_time(two, call):
    cell = two.submit(f"mine = rank * 10 + 5; dist.barrier()\n{call}")
    prompts = [two.answer(text) for text in ("p time.sleep(1) or mine", "c") * 2]
    first = int(prompts[0][6])
    assert prompts == [f"[rank {first}] ipdb> "] * 2 + [f"[rank {1 - first}] ipdb> "] * 2
    assert two.finish(cell).reply["status"] == "ok"
    assert (
        "----> 2 " + call in cell.text
        and "[rank 1] ipdb> p time.sleep(1) or mine\n[rank 1] 15\n" in cell.text
    )


def test_stepping_over_a_collective_passes_the_turn(two):
    cell = two.submit("breakpoint()\ndist.barrier()\nx = 1\ny = 2")
    ranks = {two.answer("n")[:8] for _ in range(4)}
    assert ranks == {"[rank 0]", "[rank 1]"}
    for _ in range(2):
        two.answer("c")
    assert two.finish(cell).reply["status"] == "ok"
    assert "----> 3 x = 1" in cell.text and "site-packages" not in cell.text


def test_torchs_distributed_breakpoint(two):
    cell = two.submit("def f(mine):\n    dist.breakpoint(rank=1)\n    print('on')\nf(rank + 40)")
    assert two.answer("p mine") == "[rank 1] ipdb> "
    two.prompt()
    two.until(lambda: "[rank 1] 41" in cell.text)  # prompts come on a socket of their own
    assert "on\n" not in cell.stdout
    two.client.input("c")
    assert two.finish(cell).stdout.endswith("\non\n")


def test_quitting_ends_the_cell_everywhere(two):
    cell = two.submit("breakpoint()\nran = True")
    two.answer("q")
    two.failed(cell, "BdbQuit")
    assert two.run("'ran' in dir(), sys.gettrace()").text == "(False, None)\n"
    two.check_group()


def test_an_interrupt_at_the_prompt(two):
    cell = two.submit("if rank: breakpoint(); ran = True\ndist.barrier()")
    two.prompt()
    two.interrupt()
    two.failed(cell, "KeyboardInterrupt")
    assert two.run("'ran' in dir()").text == "False\n"
    two.check_group()


@pytest.mark.parametrize(
    ("code", "rank", "shown"), [("%debug", 2, "20"), ("%%rank 1\n%debug", 1, "10")]
)
def test_post_mortem(four, code, rank, shown):
    four.fail("def f(mine):\n    1 / (rank - 2); dist.barrier()\nf(rank * 10)", "ZeroDivisionError")
    cell = four.submit(code)
    if rank == 1:
        four.answer("up 2")  # out of barrier
    assert four.answer("p mine") == f"[rank {rank}] ipdb> "
    four.answer("q")
    assert f"ipdb> p mine\n{shown}\n" in four.finish(cell).text
    assert cell.reply["status"] == "ok"


@pytest.mark.parametrize(
    ("code", "ename"),
    [("dist.breakpoint(1)", "UsageError"), ("input()", "StdinNotImplementedError")],
)
def test_without_a_front_end_a_prompt_is_an_error(two, code, ename):
    two.fail(code, ename, allow_stdin=False)
    two.check_group()


def test_input_asks_once_when_ranks_ask_alike(two):
    cell = two.submit(
        "import getpass\na = input('name? '); time.sleep(rank)\nb = getpass.getpass('key? ')\nprint(a, len(b))"
    )
    assert two.answer("ada").endswith("name? ")
    assert two.prompt()["password"]
    two.client.input("secret")
    assert two.finish(cell).text == "ada 6\n"


def test_input_asks_each_rank_that_asks_differently(two):
    cell = two.submit("print(input(f'for {rank}? '))")
    for _ in range(2):
        prompt = two.prompt()["prompt"]
        assert prompt in ("[rank 0] for 0? ", "[rank 1] for 1? ")
        two.client.input("ab"[int(prompt[6])])
    assert two.finish(cell).text == "[rank 0] a\n[rank 1] b\n"


def test_a_breakpoint_on_a_rank_that_is_not_chosen_gets_a_note(two):
    two.run("%ddp debug 0")
    try:
        assert (
            "[rank 1] Note: A breakpoint was passed over" in two.run("if rank: breakpoint()").text
        )
    finally:
        two.run("%ddp debug all")


def test_a_function_that_asked_frees_its_variables_as_it_returns(two):
    cell = two.submit("""%%rank 0
import gc, weakref
def work(): activations = torch.ones(1); input(); return weakref.ref(activations)
gc.disable(); print(work()()); gc.enable()""")
    two.answer("")
    assert two.finish(cell).stdout == "None\n"


def test_stop_at_a_prompt_names_its_line(two):
    cell = two.submit("x = 1\nif rank: breakpoint()\ndist.barrier()")
    two.prompt()
    two.until(lambda: "[rank 0] is waiting for rank 1 in barrier" in cell.text)
    two.interrupt()
    said = two.failed(cell, "KeyboardInterrupt").traceback
    assert re.search(r"\[rank 1\] was interrupted at cell \d+, line 2: .*\nThe process", said)


def test_debug_and_tb_go_to_the_rank_that_failed_whatever_their_comment(two):
    two.fail("1 / (1 - rank); dist.barrier()", "ZeroDivisionError")
    again = two.run("%tb  # what was it").text
    assert "ZeroDivisionError" in again and "[rank" not in again and "gloo" not in again
    cell = two.submit("# look\n%debug  # why")
    assert two.answer("q") == "[rank 1] ipdb> "
    two.finish(cell)


def test_after_debug_off_no_rank_stops(two):
    assert "was passed over" in two.run("%ddp debug off\nbreakpoint()").stderr
    two.run("%ddp debug all")
