import json
import re

import pytest
from debug_clients import EditorClient, NotebookClient, places
from harness import IMPORTS, Kernel, wait_for

WRAP = "net = nn.Linear(2, 1)\nmodel = DDP(net)\nmine = rank * 10\ndist.barrier()\nprint('end')"


@pytest.fixture(scope="module")
def kernel():
    with Kernel(2) as running:
        running.run(IMPORTS + "\nDDP(nn.Linear(1, 1))")
        yield running


@pytest.fixture
def debugger(kernel):
    client = NotebookClient(kernel).start()
    yield client
    client.request("disconnect")
    kernel.check_group()


def test_by_default_the_first_rank_of_the_cell_stops(kernel, debugger):
    for code, name in (
        ("\n\nx = rank\ny = 1", "[rank 0] <module>"),
        ("%%rank 1\n\nx = rank\ny = 1", "[rank 1] <module>"),
    ):
        cell = debugger.run(code, 3)
        assert places(debugger.stopped()) == [(name, 3)]
        debugger.go("continue")
        assert kernel.finish(cell).reply["status"] == "ok"


def test_one_rank_steps_over_collectives_while_the_other_runs_on(kernel, debugger):
    kernel.run("%ddp debug 1")
    cell = debugger.run(WRAP, 2)
    assert places(debugger.stopped()) == [("[rank 1] <module>", 2)]
    kernel.until(
        lambda: re.search(
            r"for rank 1 in all_gather.*\n\[rank 1\] is paused in the debugger", cell.text
        )
    )
    assert [places(debugger.step())[0][1] for _ in range(2)] == [3, 4]
    [frame] = debugger.step()
    assert debugger.variables(frame)["mine"] == "10"
    assert debugger.evaluate(frame, "rank + 1") == "2"
    rich = debugger.request("richInspectVariables", variableName="net", frameId=frame["id"])
    assert rich["data"]["text/plain"].startswith("Linear(")
    debugger.go("next")  # off the end, and not into the next cell
    assert kernel.finish(cell).text == "end\n"
    assert kernel.run("1\n2").text == "2\n"


def test_all_ranks_step_together(kernel, debugger):
    kernel.run("%ddp debug all")
    cell = debugger.run("time.sleep(rank)\n" + WRAP, 2)  # rank 1 comes after the first step
    assert places(debugger.stopped())[0] == ("[rank 0] <module>", 2)
    for _ in range(3):
        debugger.step()
    wait_for(lambda: places(debugger.frames())[-1] == ("[rank 1] <module>", 5))
    frames = debugger.frames()
    assert places(frames) == [("[rank 0] <module>", 5), ("[rank 1] <module>", 5)]
    assert [debugger.variables(frame)["mine"] for frame in frames] == ["0", "10"]
    debugger.go("continue")
    assert kernel.finish(cell).text == "end\n"


def test_a_breakpoint_in_a_library_and_stepping_out(kernel, debugger):
    kernel.run("%ddp debug 0")
    found = kernel.run(
        "import inspect; f = nn.Linear.forward; print(f.__code__.co_filename, inspect.getsourcelines(f)[1] + len(inspect.getsourcelines(f)[0]) - 1)"
    )
    path, line = found.stdout.split()
    debugger.break_at(path, int(line))
    cell = kernel.submit("nn.Linear(3, 1)(torch.ones(3));")
    frames = debugger.stopped()
    assert (frames[0]["name"], frames[-1]["name"]) == ("[rank 0] forward", "[rank 0] <module>")
    assert debugger.evaluate(frames[0], "self.in_features") == "3"
    assert "class Linear" in debugger.request("source", source=frames[0]["source"])["content"]
    assert len(debugger.step("stepOut")) < len(frames)
    debugger.go("continue")
    kernel.finish(cell)


@pytest.mark.parametrize("kind", ["raised", "uncaught"])
def test_exception_breakpoints(kernel, debugger, kind):
    kernel.run("%ddp debug 1")
    debugger.request("setExceptionBreakpoints", filters=[kind])
    cell = debugger.run("x = 1\n1 / (rank - 1)")
    [(name, line)] = places(debugger.stopped())
    assert name.startswith("[rank 1] <module>") and line == 2
    assert debugger.stop["reason"] == "exception"
    debugger.go("continue")
    kernel.failed(cell, "ZeroDivisionError")


@pytest.mark.parametrize("late", [False, True])
def test_pause(kernel, late):
    kernel.run("%ddp debug 1")
    debugger = NotebookClient(kernel) if late else NotebookClient(kernel).start()
    cell = kernel.submit(
        "spin = rank; spin and print('spinning')\nwhile spin:\n    time.sleep(0.01)"
    )
    kernel.until(lambda: "spinning" in cell.text)
    if late:
        debugger.start()
    debugger.request("pause", threadId=1)
    debugger.evaluate(debugger.stopped()[0], "spin = 0")
    debugger.go("continue")
    assert kernel.finish(cell).reply["status"] == "ok"
    debugger.request("disconnect")


def test_another_ranks_failure_waits_for_the_user(kernel, debugger):
    kernel.run("%ddp debug 1")
    cell = debugger.run("time.sleep(rank == 0); 1 / rank\ndist.barrier()", 2)
    [frame] = debugger.stopped()
    kernel.until(lambda: "ZeroDivisionError" in cell.text)
    assert debugger.evaluate(frame, "time.sleep(1.5) or rank") == "1"
    debugger.go("continue")
    kernel.failed(cell, "ZeroDivisionError")


@pytest.mark.parametrize("ranks", ["1", "all"])
def test_an_interrupt_at_a_breakpoint_runs_no_further_line(kernel, debugger, ranks):
    kernel.run(f"%ddp debug {ranks}")
    for _ in range(2):
        cell = debugger.run(
            "def f():\n    global ran\n    ran = rank\n    dist.barrier()\nran = 0; f()", 3
        )
        debugger.stopped()
        kernel.interrupt()
        assert kernel.failed(cell, "KeyboardInterrupt").text == ""
        assert debugger.request("debugInfo")["stoppedThreads"] == []
        assert kernel.run("ran").text == "0\n"


def test_detaching_lets_the_cell_finish_and_leaves_no_tracing(kernel):
    kernel.run("%ddp debug all")
    debugger = NotebookClient(kernel).start()
    cell = debugger.run("for i in range(3):\n    dist.barrier()", 2)
    debugger.stopped()
    debugger.request("disconnect")
    assert kernel.finish(cell).reply["status"] == "ok"
    assert kernel.run("sys.gettrace(), threading.gettrace()").text == "(None, None)\n"


def test_workers_run_under_it(kernel, debugger):
    kernel.run("%ddp debug 0")
    code = "def collate(batch):\n    return batch[0]\nsum(torch.utils.data.DataLoader(range(4), num_workers=1, collate_fn=collate))"
    assert kernel.finish(debugger.run(code, 2)).text == "6\n"


def test_breakpoint_stops_in_the_visual_debugger_when_that_is_on(kernel, debugger):
    kernel.run("%ddp debug 1")
    cell = debugger.run("def f():\n    breakpoint()\n    return 1\nf()")
    assert places(debugger.stopped())[0][0] == "[rank 1] f"
    debugger.go("continue")
    assert kernel.finish(cell).data == [{"text/plain": "1"}]
    assert cell.stderr.startswith("[rank 0] Note: A breakpoint was passed over")


def test_an_idle_ranks_variables(kernel, debugger):
    kernel.run("%ddp debug 1\nbox = {'mine': rank}")
    found = {v["name"]: v for v in debugger.request("inspectVariables")["variables"]}
    inside = debugger.request("variables", variablesReference=found["box"]["variablesReference"])
    assert ("'mine'", "1") in [(v["name"], v["value"]) for v in inside["variables"]]
    assert debugger.request("richInspectVariables", variableName="box")["data"] == {
        "text/plain": "{'mine': 1}"
    }
    assert "torch" in [module["name"] for module in debugger.request("modules")["modules"]]


def test_an_editor_attaches_stops_detaches_and_attaches_to_another_rank(kernel, tmp_path):
    library = tmp_path / "library.py"
    library.write_text("def double(x):\n    return 2 * x\n")
    kernel.run(f"sys.path.append({str(tmp_path)!r}); import library")
    for rank in (1, 0):
        said = kernel.run(f"%ddp debug {rank} --listen").stdout
        assert "no password" in said
        editor = EditorClient(json.loads(said[said.index("{") :])["connect"]["port"]).start()
        assert "Another debugger" in NotebookClient(kernel).attempt("initialize")["message"]
        editor.break_at(library, 2)
        cell = kernel.submit("library.double(rank + 5); dist.barrier()")
        assert editor.variables(editor.stopped()[0]) == {"x": str(rank + 5)}
        assert editor.request("threads")["threads"] == [
            {"id": editor.stop["threadId"], "name": f"rank {rank}"}
        ]
        if rank:
            editor.request("disconnect")
        editor.close()
        assert kernel.finish(cell).reply["status"] == "ok"
    port = re.search(r"127.0.0.1:(\d+)", said)[1]
    kernel.run("%ddp debug off")
    with pytest.raises(ConnectionRefusedError):
        EditorClient(int(port))


def test_it_works_again_after_a_death_and_a_restart(kernel, debugger):
    kernel.run("%ddp debug 1")
    cell = debugger.run("x = 1\ndist.barrier()", 2)
    debugger.attempt("evaluate", expression="os._exit(1)", frameId=debugger.stopped()[0]["id"])
    kernel.failed(cell, "RankDied")
    cell = debugger.run("%ddp restart\n" + IMPORTS, 2)
    assert places(debugger.stopped()) == [("[rank 1] <module>", 2)]
    debugger.go("continue")
    kernel.finish(cell)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("debug", "No ranks"),
        ("debug 2", "no rank 2"),
        ("debug 1 --lisen", "Did you mean --listen"),
        ("debug 1 --listen 99999", "takes a port"),
    ],
)
def test_bad_input(kernel, line, cause):
    assert cause in kernel.fail(f"%ddp {line}", "UsageError").reply["evalue"]


def test_a_copied_function_stops_at_its_breakpoint(kernel, debugger):
    kernel.run("%ddp debug 1")
    kernel.finish(debugger.run("%%rank 0\ndef brought():\n    return rank", 3))
    kernel.run("%ddp copy brought --from 0 --to 1")
    cell = debugger.run("brought()")
    assert places(debugger.stopped())[0] == ("[rank 1] brought", 3)
    debugger.go("continue")
    kernel.finish(cell)


def test_the_rank_whose_frame_is_picked_stays_in_view(kernel, debugger):
    kernel.run("%ddp debug all")
    cell = debugger.run("dist.barrier()\nx = 1\nx = 2\nx = 3", 2)
    debugger.stopped()
    other = wait_for(lambda: debugger.frames()[1:])[0]
    debugger.variables(other)
    assert [places(debugger.step())[0] for _ in range(2)] == [
        (other["name"], 3),
        (other["name"], 4),
    ]
    debugger.go("continue")
    assert kernel.finish(cell).reply["status"] == "ok"
