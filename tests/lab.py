"""A JupyterLab server, and a notebook open in headless Chromium."""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
from pathlib import Path

import nbformat
from harness import clean_environment, wait_for
from notebook_runs import QUICK_START
from playwright.sync_api import expect, sync_playwright

from ddpkernel.ports import Reservations

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
expect.set_options(timeout=90_000)


@contextlib.contextmanager
def running_lab(directory):
    """Yields a function that opens a notebook of that directory."""
    token, runtime = secrets.token_hex(), directory / ".runtime"
    reservations = Reservations()
    command = [
        "jupyter",
        "lab",
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        f"--port={reservations.hold('127.0.0.1')}",
        "--expose-app-in-browser",
    ]
    command += [
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    command += [
        "--LabApp.extension_manager=readonly",
        "--MappingKernelManager.transport_encryption=auto",
    ]
    settings = directory / ".settings" / "@jupyterlab" / "apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    command += [f"--LabApp.user_settings_dir={directory / '.settings'}"]
    environment = clean_environment(
        JUPYTER_TOKEN=token, JUPYTER_RUNTIME_DIR=str(runtime), **QUICK_START
    )
    with (
        reservations,
        subprocess.Popen(command, cwd=directory, env=environment) as server,
        sync_playwright() as playwright,
    ):
        try:
            info = wait_for(
                lambda: "".join(f.read_text() for f in runtime.glob("jpserver-*.json")), 90
            )
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)

            def open_notebook(name, cells=None, kernel="ddpkernel", is_busy=False):
                if cells:
                    spec = {"name": kernel, "display_name": kernel, "language": "python"}
                    made = [nbformat.v4.new_code_cell(cell) for cell in cells]
                    nbformat.write(
                        nbformat.v4.new_notebook(cells=made, metadata={"kernelspec": spec}),
                        directory / name,
                    )
                page = browser.new_page(viewport={"width": 1200, "height": 1000})
                page.goto(
                    f"{json.loads(info)['url']}lab/workspaces/{Path(name).stem}/tree/{name}?token={token}"
                )
                return Page(page, is_busy)

            yield open_notebook
        finally:
            server.terminate()


class Page:
    def __init__(self, page, is_busy):
        self.page = page
        self.ready("busy" if is_busy else "idle")

    def ready(self, status="idle"):
        self.page.wait_for_function(
            "s => window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == s",
            arg=status,
            timeout=90_000,
        )

    def command(self, name, **arguments):
        self.page.evaluate(
            "([name, args]) => { window.jupyterapp.commands.execute(name, args) }",
            [name, arguments],
        )

    def cell(self, index):
        return self.page.locator(f'.jp-Cell[data-windowed-list-index="{index}"]')

    def run(self, index):
        """Starts the cell, and returns its output area."""
        self.page.evaluate(
            "async i => { const n = window.jupyterapp.shell.currentWidget.content; n.activeCellIndex = i; await n.scrollToItem(i, 'start') }",
            index,
        )
        self.command("notebook:run-cell")
        return self.cell(index).locator(".jp-OutputArea").first

    def finish(self, index):
        output = self.run(index)
        self.ended(index)
        return output

    def ended(self, index):
        expect(self.cell(index).locator(".jp-InputPrompt")).to_have_text(re.compile(r"\d"))

    def put(self, index, *sources):
        """Replaces the cells from there on."""
        self.page.evaluate(
            """([at, sources]) => {
                const model = window.jupyterapp.shell.currentWidget.content.model.sharedModel;
                model.deleteCellRange(at, model.cells.length);
                model.insertCells(at, sources.map(source => ({cell_type: 'code', source})));
            }""",
            [index, sources],
        )

    def save(self):
        self.page.evaluate("() => window.jupyterapp.shell.currentWidget.context.save()")

    def close(self):
        self.page.evaluate("() => window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        self.page.close()

    def enter_in_console(self, code):
        self.page.locator(".jp-CodeConsole-promptCell .cm-content").fill(code)
        self.page.keyboard.press("Shift+Enter")

    def screenshot(self, name):
        """Set SCREENSHOTS to a directory to keep them."""
        if directory := os.environ.get("SCREENSHOTS"):
            self.page.screenshot(path=Path(directory, f"{name}.png"))
