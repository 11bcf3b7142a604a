"""`ddpkernel export`: a notebook as a script for torchrun, which needs no ddpkernel."""

import ast
import importlib.resources
import re
import sys
from pathlib import Path
from typing import Any

from ddpkernel.protocol.environment import is_read_at_start
from ddpkernel.protocol.errors import UsageError
from ddpkernel.runner.files import name_cell, read_notebook, write_atomically
from ddpkernel.runner.translate import WAIT, named_loads, remarks_on, saved_by, translate

_SETUP = """\
import datetime
import os

import torch
import torch.distributed as dist

_rank, _world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
rank, world_size = _rank, _world_size  # the code below may give these other meanings
local_rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
device = torch.device(f"cuda:{{local_rank % gpus}}" if gpus else "cpu")
if gpus:
    torch.cuda.set_device(device)
dist.init_process_group({backend})
_between_cells = dist.new_group(backend="gloo", timeout=datetime.timedelta(days=20))


def wait_for_all_ranks():
    \"""In the notebook, no rank starts a cell before all have finished the one before.\"""
    torch.distributed.barrier(_between_cells)
"""
_BRANCHING = (importlib.resources.files(__package__) / "branching.py.txt").read_text()
_AUTO = '"nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo"'
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# What the script needs only if the notebook matches the pattern.
_HELPERS = {
    r"\b(accelerate|transformers)\b": 'if not gpus:\n    os.environ["ACCELERATE_USE_CPU"] = "true"',
    r"(?<![\w.])display\(": "display = print",
    r"\b(init|destroy)_process_group\b": """\
# As in the notebook, the group above outlasts the code's own set-up and teardown.
final_teardown = dist.destroy_process_group
dist.init_process_group = lambda *args, **kwargs: None
dist.destroy_process_group = lambda group=None, _own=(None, dist.group.WORLD): (
    group in _own or final_teardown(group)
)""",
    r"\brun_script\(": """\

def run_script(argv, module=False, shared=False):
    \"""As %run does: its variables stay afterwards, and with -i it sees ours.\"""
    import runpy
    import sys

    name = argv[0] if module or os.path.exists(argv[0]) else argv[0] + ".py"
    before = sys.argv, sys.path[:]
    sys.argv = argv
    sys.path.insert(0, os.getcwd() if module else os.path.dirname(os.path.abspath(name)))
    try:
        made = (runpy.run_module if module else runpy.run_path)(
            name, init_globals=globals() if shared else None, run_name="__main__"
        )
        globals().update({key: value for key, value in made.items() if key[:2] != "__"})
    except SystemExit as exit:
        if exit.code:
            raise
    finally:
        sys.argv, sys.path[:] = before
""",
    r"\bsave_variables\(": _BRANCHING,
    r"\bread_flags\(": """\

def read_flags(*names):
    \"""Sets each variable from its flag, as in --lr 0.5: a Python literal, or else text.\"""
    import argparse
    import ast
    import sys

    def literal(text):
        try:
            return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except (ValueError, SyntaxError):
            return text

    parser = argparse.ArgumentParser(allow_abbrev=False, conflict_handler="resolve")
    for name in names:
        default = globals()[name]
        parser.add_argument(
            *dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]),
            dest=name,
            default=default,
            type=str if isinstance(default, str) else literal,
            help="%(default)r by default",
            **({"nargs": "?", "const": True} if isinstance(default, bool) else {}),
        )
    globals().update(vars(parser.parse_args()))
    del sys.argv[1:]  # as in the notebook, other code sees no arguments
""",
    r"\b(run_once_per_host|run_in_shell)\(": """\

def run_in_shell(command):
    import subprocess

    subprocess.run(command, shell=True, executable=os.environ.get("SHELL"))


def run_once_per_host(command):
    wait_for_all_ranks()
    if os.environ["LOCAL_RANK"] == "0":
        run_in_shell(command)
    wait_for_all_ranks()
""",
}
_HAS_WORKERS = re.compile(r"num_workers|multiprocessing|ProcessPool|spawn")
_FORK_ONLY = """\
import multiprocessing

if __name__ == "__mp_main__":
    raise RuntimeError("A spawned worker would run this whole script again. Fork workers instead.")
multiprocessing.set_start_method("fork")"""


def to_script(notebook: Any, name: str) -> tuple[str, list[str]]:
    """The script, and remarks on what was left out. Raises UsageError with all that can't be."""
    parts, remarks, problems, has_code = [], [], [], False
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    branches = _branches(sources)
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
                code = translate(cell.source, not has_code, branches)
                tagged = "parameters" in cell.metadata.get("tags", ())
                parts.append(_then_wait(_with_flags(code) if tagged else code))
                remarks += [
                    f"{name_cell(index, cell)}: {one}" for one in remarks_on(cell.source, branches)
                ]
                has_code |= bool(parts[-1])
            except UsageError as error:
                problems.append(f"\n  {name_cell(index, cell)}: {error}")
    if problems:
        raise UsageError(
            f"Some cells can't be translated, so nothing was written:{''.join(problems)}"
        )
    futures, body = _hoist_futures("\n\n".join(filter(None, parts)))
    code = re.sub(r"(?m)^#.*", "", body)
    typed = "\n".join(sources)
    starts = " ".join(re.findall(r"(?m)^\s*%ddp +(?:re)?start[^#\n]*", typed))
    size = (re.findall(r"(?:-n|--ranks)[ =]*(\d+)", starts) or ["N"])[-1]
    backend = re.findall(r"--backend[ =]+(gloo|nccl)", starts)
    blocks = [
        _comment(f"Run with: torchrun --nproc-per-node {size} {name}"),
        futures,
        _early_environment(body),
        _FORK_ONLY if _HAS_WORKERS.search(code) else "",
        _SETUP.format(backend=f'"{backend[-1]}"' if backend else _AUTO),
        *(helper for pattern, helper in _HELPERS.items() if re.search(pattern, code)),
        body,
    ]
    own_teardown = any(block.startswith("# As in the notebook") for block in blocks)
    blocks += [] if body.endswith(WAIT) else [WAIT]
    blocks.append(
        "final_teardown()" if own_teardown else "torch.distributed.destroy_process_group()"
    )
    return "\n\n".join(filter(None, blocks)) + "\n", remarks


def _branches(sources: list[str]) -> dict[str, dict[str, None]]:
    """The saves that the notebook makes and then loads variables from, each with those."""
    made = {saved_by(line) for source in sources for line in source.splitlines()}
    found: dict[str, dict[str, None]] = {}
    for name, *variables in (load for source in sources for load in named_loads(source)):
        if name in made:
            found.setdefault(name, {}).update(dict.fromkeys(variables))
    return found


def _with_flags(code: str) -> str:
    """A parameters cell, and after it a flag for each variable that it sets."""
    assignments = (
        n for n in ast.parse(code).body if isinstance(n, ast.Assign | ast.AnnAssign) and n.value
    )
    targets = (
        t for n in assignments for t in (n.targets if isinstance(n, ast.Assign) else [n.target])
    )
    parts = (part for t in targets for part in (t.elts if isinstance(t, ast.Tuple) else [t]))
    names = dict.fromkeys(part.id for part in parts if isinstance(part, ast.Name))
    return f"{code}\nread_flags({', '.join(map(repr, names))})" if names else code


def _early_environment(code: str) -> str:
    """Repeats what the notebook sets before it imports torch, ahead of the script's own import."""
    lines = []
    for text in map(ast.unparse, ast.parse(code).body):
        if re.match(r"(import|from) .*\btorch\b", text):
            break
        setting = re.fullmatch(
            r"os\.environ(?:\[|\.setdefault\()'(\w+)'(?:\] =|,) '[^']*'\)?", text
        )
        lines += [text] if setting and is_read_at_start(setting[1]) else []
    return "\n".join(["import os\n", *lines]) if lines else ""


def _hoist_futures(code: str) -> tuple[str, str]:
    """A script must start with them. Returns those imports, and the rest."""
    lines, futures = code.split("\n"), dict[str, None]()
    for node in reversed(ast.parse(code).body):
        if isinstance(node, ast.ImportFrom) and node.module == "__future__":
            futures[ast.unparse(node)] = None
            last = (node.end_lineno or node.lineno) - 1
            lines[node.lineno - 1 : last + 1] = [lines[last][node.end_col_offset :].lstrip("; ")]
    return "\n".join(futures), "\n".join(lines)


def _then_wait(code: str) -> str:
    # Or the next cell might read a file that another rank is still writing.
    only_defines = all(isinstance(node, _DEFINITIONS) for node in ast.parse(code).body)
    return code if only_defines else f"{code}\n{WAIT}"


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
