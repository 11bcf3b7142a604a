"""`ddpkernel export`: a notebook as a script for torchrun, which needs no ddpkernel."""

import ast
import re
import sys
from pathlib import Path
from typing import Any

from ddpkernel.model.errors import UsageError
from ddpkernel.runner.files import name_cell, read_notebook, write_atomically
from ddpkernel.runner.translate import translate

_SETUP = """\
import datetime
import os

import torch
import torch.distributed as dist

rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
local_rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
device = torch.device(f"cuda:{{local_rank % gpus}}" if gpus else "cpu")
if gpus:
    torch.cuda.set_device(device)
dist.init_process_group({backend})
between_cells = dist.new_group(backend="gloo", timeout=datetime.timedelta(days=20))


def wait_for_all_ranks():
    \"""In the notebook, no rank starts a cell before all have finished the one before.\"""
    torch.distributed.barrier(between_cells)
"""
_AUTO = '"nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo"'
_WAIT = "wait_for_all_ranks()"
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# What the script needs only if the notebook matches the pattern.
_HELPERS = {
    r"\b(accelerate|transformers)\b": 'if not gpus:\n    os.environ["ACCELERATE_USE_CPU"] = "true"',
    r"(?<![\w.])display\(": "display = print",
    r"\b(init|destroy)_process_group\b": """\
# As in the notebook, the group above outlasts the code's own set-up and teardown.
final_teardown = dist.destroy_process_group
dist.init_process_group = lambda *args, **kwargs: None
dist.destroy_process_group = lambda group=None: group and final_teardown(group)""",
    r"\brun_once_per_host\(": """\

def run_once_per_host(command):
    wait_for_all_ranks()
    if local_rank == 0:
        os.system(command)
    wait_for_all_ranks()
""",
}
_FUTURE = re.compile(r"^from __future__ import .*\n?", re.MULTILINE)


def to_script(notebook: Any, name: str) -> tuple[str, list[str]]:
    """The script, and remarks on what was left out. Raises UsageError with all that can't be."""
    parts, remarks, problems, has_code = [], [], [], False
    for index, cell in enumerate(notebook.cells):
        if cell.cell_type != "code":
            parts.append(_comment(cell.source))
        elif {"raises-exception", "skip-execution"} & set(cell.metadata.get("tags", ())):
            remarks.append(
                f"{name_cell(index, cell)} is tagged to raise or be skipped, so it is left out."
            )
            parts.append(
                _comment(f"Left out, as it is tagged to raise or be skipped:\n{cell.source}")
            )
        else:
            try:
                parts.append(_then_wait(translate(cell.source, is_first=not has_code)))
                has_code |= bool(parts[-1])
            except UsageError as error:
                problems.append(f"\n  {name_cell(index, cell)}: {error}")
    if problems:
        raise UsageError(
            f"Some cells can't be translated, so nothing was written:{''.join(problems)}"
        )
    body = "\n\n".join(filter(None, parts))
    code = re.sub(r"(?m)^#.*", "", body)
    typed = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    starts = " ".join(re.findall(r"(?m)^\s*%ddp +(?:re)?start[^#\n]*", typed))
    size = (re.findall(r"(?:-n|--ranks)[ =]*(\d+)", starts) or ["N"])[-1]
    backend = re.findall(r"--backend[ =]+(gloo|nccl)", starts)
    blocks = [
        _comment(f"Run with: torchrun --nproc-per-node {size} {name}"),
        "".join(dict.fromkeys(line.strip() + "\n" for line in _FUTURE.findall(body))).strip(),
        _SETUP.format(backend=f'"{backend[-1]}"' if backend else _AUTO),
        *(helper for pattern, helper in _HELPERS.items() if re.search(pattern, code)),
        _FUTURE.sub("", body),
    ]
    own_teardown = any(block.startswith("# As in the notebook") for block in blocks)
    blocks += [] if body.endswith(_WAIT) else [_WAIT]
    blocks.append(
        "final_teardown()" if own_teardown else "torch.distributed.destroy_process_group()"
    )
    return "\n\n".join(filter(None, blocks)) + "\n", remarks


def _then_wait(code: str) -> str:
    """Or the next cell might read a file that another rank is still writing."""
    only_defines = all(isinstance(node, _DEFINITIONS) for node in ast.parse(code).body)
    return code if only_defines else f"{code}\n{_WAIT}"


def _comment(text: str) -> str:
    return "\n".join(f"# {line}".rstrip() for line in text.strip().splitlines())


def export_command(path: Path, output: Path | None) -> None:
    try:
        notebook = read_notebook(path)
    except UsageError as error:
        raise UsageError(f"{path}: {error}.") from None
    if output and output.resolve() == path.resolve():
        raise UsageError(f"{output} is the notebook itself.")
    script, remarks = to_script(notebook, (output or path.with_suffix(".py")).name)
    for remark in remarks:
        print(remark, file=sys.stderr)
    try:
        write_atomically(output, script) if output else print(script, end="")
    except OSError as error:
        raise UsageError(f"{output} can't be written: {error.strerror}.") from None
