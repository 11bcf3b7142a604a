"""Runs commands and notebooks as a user would from a shell."""

import subprocess
from pathlib import Path

import nbformat
import psutil
from harness import ANSI, clean_environment, wait_for

ROOT = Path(__file__).parents[1]
NOTEBOOKS = ROOT / "notebooks"
QUICK_START = {"PYTHONPATH": str(ROOT / "tests/shadows")}


def run(*command, cwd=None, **environment):
    environment = clean_environment(**QUICK_START, **environment)
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def execute(notebook, directory, **environment):
    run(
        "jupyter",
        "nbconvert",
        "--execute",
        "--to",
        "notebook",
        "--output-dir",
        directory,
        notebook,
        cwd=directory,
        **environment,
    )
    executed = nbformat.read(directory / notebook.name, 4)
    nbformat.validate(executed)
    for cell in executed.cells:
        warned = any("TrainingWarning" in out.get("text", "") for out in cell.get("outputs", []))
        assert warned == ("mistake" in cell.metadata.get("tags", [])), cell
    return [output for cell in executed.cells for output in cell.get("outputs", [])]


def errors(outputs):
    return [output.ename for output in outputs if output.output_type == "error"]


def torchrun(ranks, script, **options):
    loopback = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    return run(
        "torchrun",
        "--nproc-per-node",
        str(ranks),
        *loopback,
        script,
        GLOO_SOCKET_IFNAME="lo",
        **options,
    )


def write(path, *cells):
    """A cell is its code, or its code and a tag."""
    pairs = [(cell, []) if isinstance(cell, str) else (cell[0], [cell[1]]) for cell in cells]
    made = [nbformat.v4.new_code_cell(code, metadata={"tags": tags}) for code, tags in pairs]
    spec = {"name": "ddpkernel", "display_name": "ddpkernel", "language": "python"}
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(nbformat.v4.new_notebook(cells=made, metadata={"kernelspec": spec}), path)
    return path


def attempt(*command, cwd, **environment):
    """Returns the exit code and all that was said, once sure that no process is left."""
    environment = clean_environment(TEST_RUN=str(cwd), **QUICK_START | environment)
    done = subprocess.run(
        command,
        cwd=cwd,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    wait_for(
        lambda: (
            not [
                p
                for p in psutil.process_iter(["environ"])
                if (p.info["environ"] or {}).get("TEST_RUN") == str(cwd)
            ]
        ),
        5,
    )
    return done.returncode, ANSI.sub("", done.stdout)
