"""The requests that VS Code's Jupyter extension sends, in their order and with their options."""

import os
import signal

import psutil
from debug_clients import NotebookClient, places
from harness import Kernel, alive, until_exists, wait_for

PLACEHOLDER, ANSWER = (
    "application/vnd.vscode.bg.execution.0",
    "application/vnd.vscode.bg.execution.0.result",
)


def hidden(kernel, code, stdin=True):
    return kernel.run(code, store_history=False, allow_stdin=stdin)


def in_the_background(kernel, expression):
    """It shows a placeholder, and a thread puts the value there once the request has ended."""
    cell = hidden(
        kernel,
        "def _ask():\n    import threading, time\n"
        f"    shown = display({{{PLACEHOLDER!r}: ''}}, raw=True, display_id=True)\n"
        f"    answer = lambda: shown.update({{{ANSWER!r}: {expression}}}, raw=True)\n"
        "    threading.Thread(target=answer, daemon=True).start()\n_ask(); del _ask",
        stdin=False,
    )

    def displays():
        return [m for m in cell.messages if m["msg_type"].endswith("display_data")]

    kernel.until(lambda: len(displays()) == 2)
    first, update = (message["content"] for message in displays())
    assert first["data"] == {PLACEHOLDER: ""}
    assert first["transient"] == update["transient"]
    return update["data"][ANSWER]


def test_start_up_code_is_no_state_and_reaches_every_later_rank(tmp_path):
    with Kernel() as kernel:
        assert hidden(kernel, "print('version', 8 + rank)").text == "version 8\n"
        hidden(kernel, f"import os as _os; _os.chdir({str(tmp_path)!r}); __vsc_ipynb_file__ = 'a'")
        look = "import os; print(world_size, os.getcwd(), __vsc_ipynb_file__)"
        assert kernel.run(f"%ddp start -n 3\n{look}").text == f"3 {tmp_path} a\n"
        kernel.fail("if rank == 1: os._exit(1)", "RankDied")
        assert kernel.run(look).text == f"3 {tmp_path} a\n"


def test_variables_and_completions_come_from_one_rank(two):
    two.run("shard = 100 + rank")
    assert in_the_background(two, "{'shard': shard}") == {"shard": 100}
    assert in_the_background(two, "get_ipython().kernel.do_complete('sha', 3)")["matches"] == [
        "shard"
    ]
    assert hidden(two, "shard").data == [{"text/plain": "100"}]


def test_a_threads_output_stays_with_the_cell(two, tmp_path):
    cell = two.run(
        f"def later():\n    {until_exists(tmp_path / 'on')}\n    print('late')\n"
        "thread = threading.Thread(target=later); thread.start()"
    )
    assert hidden(two, f"open({str(tmp_path / 'on')!r}, 'a').close(); thread.join()").text == ""
    two.until(lambda: cell.text == "late\n")


def test_a_death_is_kept_for_the_next_cell(two):
    process = psutil.Process(int(two.run("%%rank 1\nprint(os.getpid())").text))
    os.kill(process.pid, signal.SIGKILL)
    wait_for(lambda: not alive([process]))
    for _ in range(2):
        two.attempt("1", store_history=False)
    assert hidden(two, "rank").text == "0\n"
    assert "rank 1" in two.fail("1", "RankDied").traceback


def test_cells_as_nbval_sends_them_are_not_hidden():
    with Kernel(2) as kernel:
        assert hidden(kernel, "print(rank)", stdin=False).text == "[rank 0] 0\n[rank 1] 1\n"


def test_debugging_a_cell_that_starts_with_blank_lines(two):
    client = NotebookClient(two)
    client.request("initialize", adapterID="python", clientID="vscode")
    client.request("attach")
    try:
        hidden(two, "import debugpy\ndebugpy.debug_this_thread()")
        client.request("configurationDone")
        two.run("%ddp debug 1")
        # For the editor's line 4 it asks for line 2, and adds the two blank ones to our answer.
        cell = client.run("\n\nstage = 1\nstage = 2\nstage = 3", 2)
        frames = client.stopped()
        assert places(frames) == [("[rank 1] <module>", 2)]
        assert client.evaluate(frames[0], "stage") == "1"
        client.go("continue")
        assert two.finish(cell).reply["status"] == "ok"
    finally:
        client.request("disconnect")
        two.run("%ddp debug 0")
