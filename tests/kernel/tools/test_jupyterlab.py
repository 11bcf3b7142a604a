import re
import shutil
from itertools import pairwise

import nbformat
import pytest
from harness import wait_for
from lab import CHROMIUM, expect, running_lab
from notebook_runs import NOTEBOOKS

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lab")
    shutil.copytree(NOTEBOOKS, directory, dirs_exist_ok=True)
    with running_lab(directory) as open_notebook:
        yield open_notebook


@pytest.fixture
def lab(server):
    """Opens one notebook, and ends its kernel afterwards."""
    pages = []
    yield lambda *arguments: pages.append(server(*arguments)) or pages[0]
    for opened in pages:
        opened.page.evaluate("() => window.jupyterapp.serviceManager.sessions.shutdownAll()")
        opened.page.close()


def code_cells(name):
    return [
        i
        for i, cell in enumerate(nbformat.read(NOTEBOOKS / name, 4).cells)
        if cell.cell_type == "code"
    ]


@pytest.mark.extended
def test_the_tour(lab):
    page = lab("tour.ipynb")
    hello, _, train, plot, warning, mistake, after, _ = code_cells("tour.ipynb")
    expect(page.finish(hello)).to_contain_text("[rank 1] I am rank 1 of 2")
    page.finish(train - 1)
    expect(page.finish(train)).to_contain_text("epoch 150")
    expect(page.finish(plot).locator("img")).to_have_count(1)
    for _ in range(2):
        expect(page.finish(warning)).to_contain_text(
            "[ranks 0-1] UserWarning: find_unused_parameters"
        )
    expect(page.finish(mistake)).to_contain_text("The process group is ready again.")
    expect(page.finish(after)).to_contain_text("loss 0.00")
    page.command("application:toggle-left-area")
    page.page.evaluate(
        "i => window.jupyterapp.shell.currentWidget.content.scrollToItem(i, 'start')", warning - 1
    )
    page.screenshot("tour")


@pytest.mark.parametrize(
    ("ranks", "theme"), [(2, "Light"), pytest.param(16, "Dark", marks=pytest.mark.extended)]
)
def test_streams_plots_widgets_interrupt_reload_and_restart(lab, ranks, theme):
    page = lab(
        f"{ranks}.ipynb",
        [
            f"%ddp start -n {ranks}\nimport time, ipywidgets, torch.distributed as dist, tqdm.auto\n%ddp status",
            "for i in tqdm.auto.tqdm(range(5)): time.sleep(0.1)\nfor i in tqdm.tqdm(range(5)): time.sleep(0.1)",
            "import matplotlib.pyplot as plt\nplt.figure(figsize=(2, 0.5)); plt.plot([0, rank]);",
            "slider = ipywidgets.IntSlider(); slider",
            "print('value', slider.value)",
            "print('streaming', rank % 2)\nif rank == 1: time.sleep(600)\ndist.barrier()",
            "print('slider' in dir())",
            "slider",
        ],
    )
    page.command("apputils:change-theme", theme=f"JupyterLab {theme}")
    expect(page.finish(0).locator("tbody").first.locator("tr")).to_have_count(ranks)
    bars = page.finish(1)
    expect(bars.locator(".progress-bar")).to_have_count(1)
    wait_for(lambda: bars.inner_text().count("5/5") == 2)
    page.screenshot(f"{ranks}-bars")
    plots = page.finish(2)
    expect(plots.locator("img")).to_have_count(ranks)
    expect(plots.locator("img:visible")).to_have_count(min(ranks, 8))
    page.screenshot(f"{ranks}-plots")

    def move_slider(cell, value):
        readout = page.cell(cell).locator(".widget-readout")
        readout.fill(value)
        readout.press("Enter")
        expect(page.run(4)).to_have_text(f"value {value}")

    page.finish(3)
    move_slider(3, "7")
    stream = page.run(5)
    expect(stream).to_contain_text("streaming 1")
    page.command("notebook:interrupt-kernel")
    expect(stream).to_contain_text("[rank 1] was interrupted at")
    page.screenshot(f"{ranks}-interrupt")

    page.page.evaluate("() => window.jupyterapp.shell.currentWidget.context.save()")
    page.page.reload()
    page.ready()
    expect(page.run(4)).to_have_text("value 7")
    page.page.evaluate("() => window.jupyterapp.shell.currentWidget.content.scrollToItem(3)")
    # ipywidgets polls 2 s for a view's model, and misses one that comes in its last pause. So the
    # saved view only shows that restoring has ended, and a new view shows what was restored.
    expect(page.cell(3).locator(".jp-OutputArea-output")).to_have_text(re.compile("7|not found"))
    expect(page.finish(7).locator(".widget-readout")).to_have_text("7")
    move_slider(7, "8")

    page.page.evaluate("() => window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    page.ready()
    expect(page.finish(6)).to_have_text(re.compile(r"ranks on .*\sFalse\s*$"))


def test_the_visual_debugger_stops_on_rank_1_and_steps_over_ddp(lab):
    notebook = lab("debugging.ipynb")
    page, (imports, choose, wrap, *_) = notebook.page, code_cells("debugging.ipynb")
    notebook.finish(imports)
    expect(notebook.finish(choose)).to_contain_text("stops rank 1")
    page.locator(".jp-DebuggerBugButton").click()
    gutter = notebook.cell(wrap).locator(".cm-breakpoint-gutter:visible").first
    gutter.hover()  # waits until the side panel has stopped moving the page
    line = (
        notebook.cell(wrap)
        .locator(".cm-lineNumbers .cm-gutterElement")
        .get_by_text("3", exact=True)
    )
    line.first.hover()
    box = line.first.bounding_box()
    page.mouse.click(gutter.bounding_box()["x"] + 5, box["y"] + box["height"] / 2)
    expect(page.locator(".jp-DebuggerBreakpoint")).to_have_count(1)
    output = notebook.run(wrap)
    stack = page.locator(".jp-DebuggerCallstack-body")
    expect(stack).to_contain_text(re.compile(r"\[rank 1\] <module>.*Cell \[.\]:3$"))
    expect(page.locator(".jp-DebuggerVariables-body").first).to_contain_text(
        re.compile(r"shard\D*101")
    )
    expect(output).to_contain_text("[rank 1] is paused in the debugger")
    notebook.screenshot("debugger")
    notebook.command("debugger:next")
    expect(stack).to_contain_text(re.compile(r"\[rank 1\] <module>.*:4$"))
    notebook.command("debugger:continue")
    expect(output).to_have_text("wrapped")


@pytest.mark.extended
def test_the_inspecting_notebook(lab):
    page = lab("inspecting.ipynb")
    outputs = [page.finish(index) for index in code_cells("inspecting.ipynb")[:5]]
    expect(outputs[3]).to_contain_text("differs on rank 0")
    page.screenshot("compare")
    for index in code_cells("inspecting.ipynb")[5:-1]:
        profile = page.finish(index)
    expect(profile).to_contain_text("Rank 2 is the straggler")
    lanes = profile.locator("tbody").first.locator("td div")
    expect(lanes).to_have_count(4)
    expect(
        lanes.nth(2).locator("span[style*='43, 143, 214'], span[style*='2b8fd6']").first
    ).to_be_visible()
    page.screenshot("profile")


WATCH_HEIGHT = """cell => {
    window.heights = [];
    const look = () => { heights.push(cell.offsetHeight); requestAnimationFrame(look) };
    look();
}"""


def test_steady_bars_a_subshell_console_and_errors_in_interact(lab):
    notebook = lab(
        "live.ipynb",
        [
            "%ddp start -n 4\nimport random, time, ipywidgets, tqdm\ndone = False",
            "for i in tqdm.trange(60): time.sleep(random.random() / 10)",
            "@ipywidgets.interact(x=(0, 9))\ndef f(x=0): print('all'); 1 / (rank - x + 2)",
            "slider = ipywidgets.IntSlider(); slider",
            "for i in range(10**6):\n    time.sleep(0.01)\n    if done and slider.value: break\nslider.value",
            "%%rank 0\nbreakpoint()",
        ],
    )
    page = notebook.page
    expect(notebook.finish(0)).to_contain_text(re.compile("4 ranks on .*, using gloo"))
    notebook.cell(1).evaluate(WATCH_HEIGHT)
    expect(notebook.finish(1)).to_contain_text("60/60")
    heights = page.evaluate("() => heights")
    assert max(before - after for before, after in pairwise(heights)) < 4  # a line is 17 pixels

    def move_slider(cell, value):
        notebook.cell(cell).locator(".widget-readout").fill(value)
        notebook.cell(cell).locator(".widget-readout").press("Enter")

    interact = notebook.finish(2)
    move_slider(2, "3")
    expect(interact).to_contain_text("[rank 1] ZeroDivisionError: division by zero")
    notebook.screenshot("interact")

    conversation = notebook.run(5)
    for answer in ("p 6 * 7", "c"):
        prompt = conversation.locator(".jp-Stdin-input").last
        expect(prompt).to_have_value("")  # the one that was answered lingers
        prompt.fill(answer)
        prompt.press("Enter")
        expect(conversation).to_contain_text("42")
    expect(notebook.cell(5).locator(".jp-InputPrompt")).to_have_text(re.compile(r"\d"))
    wait_for(lambda: conversation.inner_text().count("p 6 * 7") == 1)
    notebook.cell(5).locator(".cm-line").first.click(position={"x": 30, "y": 5})
    page.keyboard.press("Shift+Tab")
    expect(page.locator(".jp-Tooltip")).to_contain_text("Run a cell, or one statement")
    notebook.screenshot("pdb")
    page.keyboard.press("Escape")

    notebook.finish(3)
    running = notebook.run(4)
    move_slider(3, "7")
    notebook.command("notebook:create-subshell-console")
    page.wait_for_function(
        "() => window.jupyterapp.shell.currentWidget.sessionContext?.session?.kernel?.subshellId"
    )
    console = page.locator(".jp-CodeConsole")
    for code, shows in (("%ddp status", "steps/s"), ("%rank 2 print(i > 0)", "[rank 2] True")):
        notebook.enter_in_console(code)
        expect(console).to_contain_text(shows)
    notebook.screenshot("subshell")
    notebook.enter_in_console("done = True")
    expect(running).to_contain_text(re.compile(r"^\[\d\]:\s*7$"))


@pytest.mark.extended
def test_the_extension_in_a_plain_kernel(lab):
    cells = ["%load_ext ddpkernel", "import ipywidgets\nprint(rank)\ns = ipywidgets.IntSlider(); s"]
    notebook = lab("host.ipynb", [*cells, "print(s.value, world_size)"], "python3")
    notebook.finish(0)
    output = notebook.finish(1)
    expect(output).to_contain_text(re.compile(r"2 ranks on .*\[rank 1\] 1", re.DOTALL))
    output.locator(".widget-readout").fill("7")
    output.locator(".widget-readout").press("Enter")
    wait_for(lambda: "7 2" in notebook.finish(2).inner_text())
    notebook.screenshot("extension")
