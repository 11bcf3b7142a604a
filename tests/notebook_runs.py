"""Runs commands and notebooks as a user would from a shell."""

import subprocess
from pathlib import Path

import nbformat
from harness import clean_environment

ROOT = Path(__file__).parents[1]
NOTEBOOKS = ROOT / "notebooks"


def run(*command, cwd=None, **environment):
    done = subprocess.run(
        command, cwd=cwd, env=clean_environment(**environment), capture_output=True, text=True
    )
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
    return [output for cell in executed.cells for output in cell.get("outputs", [])]


def errors(outputs):
    return [output.ename for output in outputs if output.output_type == "error"]
