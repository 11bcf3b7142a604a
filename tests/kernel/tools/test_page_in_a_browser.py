"""What only a real page shows: its height, its scroll position, and races between channels."""

import re
from itertools import pairwise

import pytest
from harness import wait_for
from lab import CHROMIUM, expect, running_lab
from notebook_runs import attempt

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")

START = "%ddp start -n 4\nimport os, time, torch, torch.distributed as dist, tqdm.auto"
WATCH = """cell => {
    const page = cell.closest('.jp-WindowedPanel-outer'), frames = window.frames_ = [];
    const look = () => {
        frames.push([cell.offsetHeight, page.scrollTop]);
        if (window.frames_ === frames) requestAnimationFrame(look);
    };
    look();
}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def server(folder):
    with running_lab(folder) as open_notebook:
        yield open_notebook


@pytest.fixture(scope="module")
def started(server):
    notebook = server("shared.ipynb", [START, "pass"])
    notebook.finish(0)
    yield notebook
    notebook.close()


@pytest.fixture
def notebook(started):
    started.command("notebook:interrupt-kernel")
    started.ready()
    return started


def lines_of(output):
    return [line.strip() for line in output.inner_text().splitlines() if line.strip()]


def most_shrunk(notebook):
    heights = [height for height, _ in notebook.page.evaluate("() => frames_")]
    return max(before - after for before, after in pairwise(heights))


def answer(output, text):
    prompt = output.locator(".jp-Stdin-input").last
    expect(prompt).to_have_value("")  # the one that was answered lingers
    prompt.fill(text)
    prompt.press("Enter")


@pytest.mark.parametrize("loop", ["range(1)", "tqdm.trange(1)"])
def test_the_pdb_prompt_stays(notebook, loop):
    notebook.put(1, f"for i in {loop}:\n    if rank == 1: breakpoint()\n    dist.barrier()")
    output = notebook.run(1)
    expect(output).to_contain_text("[rank 1] is paused in the debugger")
    for number in range(5):
        answer(output, f"p {number} * 1000 + 707 * rank")
        expect(output).to_contain_text(str(number * 1000 + 707))
    answer(output, "c")
    notebook.ended(1)
    assert "paused" not in output.inner_text() and output.inner_text().count("p 0 * 1000") == 1


def test_a_prompt_outlasts_the_clearing_before_it(notebook):
    code = "for i in range(15):\n    clear_output(wait=True); print('turn', i); input('go?')"
    notebook.put(1, f"from IPython.display import clear_output\n{code}")
    output = notebook.run(1)
    for turn in range(15):
        expect(output).to_contain_text(f"turn {turn}")
        answer(output, "yes")
    notebook.ended(1)
    assert "turn 13" not in output.inner_text()


def test_stop_neither_shrinks_the_output_nor_moves_the_page(notebook):
    notebook.put(
        1,
        "for i in tqdm.trange(10**6):\n    dist.barrier(); time.sleep(0.05)\n"
        "    print('all', i) if i % 2 else rank or print('first', i)",
    )
    notebook.cell(1).evaluate(WATCH)
    output = notebook.run(1)
    expect(output).to_contain_text("all 71")
    output.locator(".jp-OutputArea-child").last.scroll_into_view_if_needed()
    scrolled = notebook.page.evaluate("() => frames_.length")
    notebook.command("notebook:interrupt-kernel")
    notebook.ended(1)
    notebook.screenshot("stop")
    positions = [top for _, top in notebook.page.evaluate("() => frames_")[scrolled:]]
    assert most_shrunk(notebook) <= 0 and positions[0] > 0
    assert max(before - after for before, after in pairwise(positions)) <= 0


def test_nested_bars_and_a_late_ranks_widget(notebook):
    notebook.put(
        1,
        "for epoch in tqdm.trange(8):\n    for i in tqdm.trange(25, leave=False):\n"
        "        dist.barrier(); time.sleep(0.01)\n    print('epoch', epoch)",
    )
    notebook.cell(1).evaluate(WATCH)
    output = notebook.run(1)
    wait_for(lambda: output.inner_text().count("%|") == 2)
    notebook.screenshot("nested")
    notebook.ended(1)
    *log, bar = lines_of(output)
    assert log == [f"epoch {epoch}" for epoch in range(8)] and bar.startswith("100%")
    assert most_shrunk(notebook) <= 0

    notebook.put(1, "time.sleep(rank == 1)\nfor i in tqdm.auto.trange(20): time.sleep(0.1)")
    output = notebook.finish(1)
    expect(output.locator(".progress-bar")).to_have_count(1)
    assert "rank" not in output.inner_text()


@pytest.mark.parametrize("first", ["if rank == 1: raise ValueError", "%ddp start -n 3"])
def test_run_all_ends_at_a_quick_error(notebook, first):
    notebook.put(1, "ran = []")
    notebook.finish(1)
    notebook.put(1, first, *["ran.append(1)"] * 25)
    notebook.command("notebook:run-all-cells")
    expect(notebook.cell(1)).to_contain_text("Error")
    notebook.page.wait_for_function(
        "() => jupyterapp.shell.currentWidget.content.widgets.every(c => c.model.executionState != 'running')"
    )
    notebook.put(1, "print('ran', len(ran))")
    expect(notebook.finish(1)).to_have_text("ran 0")


def test_a_saved_page_is_a_baseline(server, folder):
    late = (
        "time.sleep(rank / 3); print('same'); print('own', rank); warnings.warn('careful'); 6 * 7"
    )
    bars = "for i in tqdm.trange(9): time.sleep(0.1); rank or print('loss', i)"
    notebook = server("saved.ipynb", [f"{START}, warnings", late, bars])
    for index in range(3):
        notebook.finish(index)
    assert lines_of(notebook.cell(1).locator(".jp-OutputArea"))[0] == "same"
    notebook.save()
    notebook.close()
    text = (folder / "saved.ipynb").read_text()
    assert "ddpkernel_stream" in text
    assert attempt("ddpkernel", "run", "--check", "saved.ipynb", cwd=folder)[0] == 0
    (folder / "saved.ipynb").write_text(text.replace("loss 4", "loss 5"))
    status, said = attempt("ddpkernel", "run", "--check", "saved.ipynb", cwd=folder)
    assert status == 1 and "- loss 5" in said


NOTE_THE_END = """() => {
    let failed = false;
    jupyterapp.shell.currentWidget.sessionContext.session.kernel.iopubMessage.connect((_, message) => {
        failed ||= message.header.msg_type == 'error';
        window.hasEnded ||= failed && message.content.execution_state == 'idle';
    });
}"""


def test_a_tab_that_was_closed_learns_how_the_run_ended(server, folder):
    waits = "print('begun')\nwhile not os.path.exists('end'): time.sleep(0.05)\nprint('later'); 1 / rank"
    notebook = server("closed.ipynb", ["import os, time", waits, "%ddp output", "print('next')"])
    notebook.finish(0)
    expect(notebook.run(1)).to_contain_text("begun")
    notebook.page.close()
    notebook = server("closed.ipynb", is_busy=True)
    expect(notebook.finish(2)).to_have_text(re.compile(r"Cell 2 has been running for .*\s+begun"))
    notebook.page.evaluate(NOTE_THE_END)
    (folder / "end").touch()
    notebook.page.wait_for_function("() => window.hasEnded")  # a queued cell would be dropped
    news = r"Cell 2 failed after .*ZeroDivisionError.* `%ddp output 2` shows its output.\s+next"
    expect(notebook.finish(3)).to_have_text(re.compile(news))
    notebook.put(2, "%ddp output 2")
    expect(notebook.finish(2)).to_have_text(re.compile(r"begun\s+later.*1 / rank", re.DOTALL))
    notebook.screenshot("output")
    notebook.close()


@pytest.mark.extended
def test_saves_follow_a_rename(server):
    notebook = server("before.ipynb", ["kept = 'precious'\n%ddp save", "%ddp resume\nprint(kept)"])
    notebook.finish(0)
    notebook.save()
    notebook.page.evaluate("() => jupyterapp.shell.currentWidget.context.rename('after.ipynb')")
    notebook.close()
    notebook = server("after.ipynb")
    expect(notebook.finish(1)).to_have_text(re.compile(r"Resumed.*precious\s*$", re.DOTALL))
    notebook.close()
