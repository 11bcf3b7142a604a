import pytest
from harness import ANSI

pytestmark = pytest.mark.core

VIEW = "application/vnd.jupyter.widget-view+json"


def model_of(cell):
    [data] = cell.data
    return data[VIEW]["model_id"]


def send(kernel, kind, **content):
    return kernel.send(kind, content)


def move(kernel, model, value):
    return send(
        kernel, "comm_msg", comm_id=model, data={"method": "update", "state": {"value": value}}
    )


def states(cell, key):
    found = (
        m["content"]["data"].get("state", {}) for m in cell.messages if m["msg_type"] == "comm_msg"
    )
    return [state[key] for state in found if key in state]


@pytest.fixture
def slider(two):
    return model_of(two.run("import ipywidgets\nslider = ipywidgets.IntSlider()\nslider"))


def test_one_slider_drives_every_rank_and_back(two, slider):
    two.run(
        "def total(change): t = torch.tensor(change.new); dist.all_reduce(t); print(t.item())\nslider.observe(total, 'value')"
    )
    moved = move(two, slider, 7)
    two.until(lambda: moved.idle)
    assert moved.stdout == "14\n"
    assert set(states(two.run("slider.value += 1"), "value")) == {8}
    assert states(two.run("%%rank 1\nslider.description = 'one'"), "description") == ["one"]


def test_widgets_that_differ_by_rank_each_show(two):
    cell = two.run("import ipywidgets\nipywidgets.Label(f'rank {rank}')")
    assert len({data[VIEW]["model_id"] for data in cell.data}) == 2


def test_moves_reach_a_running_cell_in_their_order(two, slider):
    two.run("seen = []; slider.observe(lambda change: seen.append(change.new), 'value')")
    cell = two.submit("while len(seen) < 5: time.sleep(0.01)")
    moves = [move(two, slider, value) for value in range(1, 11)]
    two.until(lambda: cell.idle and all(moved.idle for moved in moves))
    assert two.run("seen").text == f"{list(range(1, 11))}\n"


def test_a_cell_can_await_a_widget(two, slider):
    cell = two.submit(
        "import asyncio; moved = asyncio.Future(); print('waiting')\n"
        "slider.observe(lambda change: moved.set_result(change.new), 'value')\nawait moved"
    )
    two.until(lambda: "waiting" in cell.text)
    move(two, slider, 4)
    assert two.finish(cell).text == "waiting\n4\n"


def test_a_callback_that_deadlocks_is_released(two, slider):
    two.run("slider.observe(lambda change: rank and dist.barrier(), 'value')")
    moved = move(two, slider, 1)
    two.until(lambda: moved.idle)
    assert moved.outputs[-1]["ename"] == "CollectiveDeadlock"
    two.check_group()


def test_a_death_in_a_callback_is_told_at_the_next_cell(two, slider):
    two.run("slider.observe(lambda change: rank and os._exit(1), 'value')")
    moved = move(two, slider, 1)
    two.until(lambda: moved.idle)
    assert "which was not run" in two.fail("1", "RankDied").traceback


def test_an_output_widget_captures_only_what_is_inside_it(two):
    two.run(
        "import ipywidgets; from IPython.display import clear_output; out = ipywidgets.Output()"
    )
    cell = two.run(
        "with out:\n    print('old'); clear_output(wait=True); print('in', rank); display(1)\nprint('outside')"
    )
    assert cell.text == "outside\n"
    assert [output.get("text") or output["data"] for output in states(cell, "outputs")[-1]] == [
        "[rank 0] in 0\n[rank 1] in 1\n",
        {"text/plain": "1"},
    ]


@pytest.mark.parametrize("module", ["tqdm.auto import tqdm as track", "rich.progress import track"])
def test_a_widget_progress_bar_shows_once(four, module):
    cell = four.run(f"from {module}\nfor i in track(range(5)): time.sleep(0.05)")
    assert sum(VIEW in data for data in cell.data) == 1
    assert "100%" in str(states(cell, "value") + states(cell, "outputs"))


def test_a_reloaded_page_can_ask_for_every_widget(two, slider):
    two.run("slider.value = 9")
    control = send(two, "comm_open", comm_id="c", target_name="jupyter.widget.control", data={})
    two.until(lambda: control.idle)
    assert "comm_close" in [message["msg_type"] for message in control.messages]
    assert slider in two.finish(two.follow(two.client.comm_info("jupyter.widget"))).reply["comms"]
    asked = send(two, "comm_msg", comm_id=slider, data={"method": "request_state"})
    two.until(lambda: asked.idle)
    assert set(states(asked, "value")) == {9}


def shown_in_widget(request):
    return ANSI.sub(
        "",
        "".join(
            output.get("text") or "\n".join(output["traceback"])
            for output in states(request, "outputs")[-1]
        ),
    )


@pytest.fixture
def interact(two):
    def made(body):
        two.run(
            f"import ipywidgets\ndef f(x):\n    if x: {body}\nw = ipywidgets.interactive(f, x=(-1, 1))"
        )
        moved = move(two, two.run("print(w.children[0].model_id)").stdout.strip(), 1)
        two.until(lambda: moved.idle)
        return shown_in_widget(moved)

    return made


def test_an_error_on_one_rank_shows_in_interact_with_its_rank(interact):
    shown = interact("print('both'); 1 / (rank - 1)")
    assert shown.startswith("both\n[rank 1] ")
    assert "[rank 1] ZeroDivisionError: division by zero" in shown


def test_an_error_in_interact_is_the_cause_and_not_the_deadlock_that_follows(two, interact):
    shown = interact("1 / (rank - 1); dist.barrier()")
    assert "[rank 0] was waiting for rank 1 in barrier" in shown
    assert "CollectiveDeadlock" not in shown
    two.check_group()


def test_an_error_in_interact_that_leaves_ranks_uneven_says_so(two, interact):
    two.run("model = DDP(nn.Linear(2, 2)); opt = torch.optim.SGD(model.parameters(), 0.1)")
    shown = interact("model(torch.ones(2)).sum().backward(); 1 / (rank - 1); opt.step()")
    assert "%ddp copy model opt --from" in shown


def test_stop_is_not_swallowed_by_an_output_widget(two):
    cell = two.submit(
        "import ipywidgets; out = ipywidgets.Output(); print('go')\nwhile True:\n    with out: time.sleep(600)"
    )
    two.until(lambda: "go" in cell.text)
    two.interrupt()
    two.failed(cell, "KeyboardInterrupt")
    assert two.run("print(out.msg_id == '')").text == "True\n"
