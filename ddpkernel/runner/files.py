"""Finding, reading and writing notebook files."""

import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nbformat

from ddpkernel.protocol.errors import UsageError


def find_notebooks(path: Path) -> Iterator[Path]:
    """A directory gives those below it, except in hidden ones such as .ipynb_checkpoints."""
    if not path.is_dir():
        yield path
        return
    for found in sorted(path.rglob("*.ipynb")):
        if found.is_file() and not any(p.startswith(".") for p in found.relative_to(path).parts):
            yield found


def read_notebook(path: Path) -> Any:
    # In the current format, whichever it was saved in.
    try:
        data = json.loads(path.read_bytes())  # in bytes, json takes a BOM and UTF-16
    except OSError as error:
        raise UsageError(f"it can't be read: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"it is not valid JSON: {error}") from None
    if not isinstance(data, dict) or not data.keys() & {"cells", "worksheets"}:
        raise UsageError("it is JSON, but has no cells, so it is not a notebook")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the missing cell ids that are added here
            for part in (data, *data.get("cells", ())):
                part.setdefault("metadata", {})
            notebook = nbformat.convert(nbformat.reader.reads(json.dumps(data)), 4)
            _complete(notebook)
            nbformat.validate(notebook, relax_add_props=True)
    except Exception as error:
        reason = str(getattr(error, "message", error)).partition("\n")[0][:300]
        reason = reason or "its format version can't be read"
        place = "/".join(map(str, getattr(error, "relative_path", ())))
        raise UsageError(
            f"it is not a valid notebook: {place and f'at {place}, '}{reason}"
        ) from None
    language = notebook.metadata.get("kernelspec", {}).get("language") or "python"
    if not language.lower().startswith("python"):
        raise UsageError(f"it is a notebook in {language}, not in Python")
    return notebook


def _complete(notebook: Any) -> None:
    notebook.nbformat_minor = max(notebook.nbformat_minor, 5)
    notebook.metadata.pop("orig_nbformat", None)
    if spec := notebook.metadata.get("kernelspec"):
        spec.setdefault("display_name", spec.setdefault("name", "ddpkernel"))
    taken = set()
    for index, cell in enumerate(notebook.cells):
        while not cell.get("id") or cell.id in taken:
            cell.id = f"{cell.get('id') or 'cell'}-{index}"[-64:]
        taken.add(cell.id)
        if cell.cell_type == "code":
            cell.setdefault("outputs", [])
            cell.setdefault("execution_count", None)


def write_atomically(path: Path, text: str) -> None:
    target = path.resolve()  # through a link, not over it
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".ddpkernel-") as directory:
        draft = Path(directory, target.name)
        with open(draft, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)


def write_notebook(path: Path, notebook: Any) -> None:
    write_atomically(path, nbformat.writes(notebook) + "\n")


def name_cell(index: int, cell: Any) -> str:
    # By position from 1, counting every cell, with its first line.
    first = next((line.strip() for line in cell.source.splitlines() if line.strip()), "")
    return f"cell {index + 1} ({first[:60]})"
