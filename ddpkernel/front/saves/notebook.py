"""Finds the notebook that this kernel serves, and knows its saves. No client is obliged to tell.

A notebook is known by its cells: by their ids, or else by their text. Its name may change.
"""

import contextlib
import os
from collections.abc import Callable, Collection
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import msgspec
import psutil

from ddpkernel.front.syntax import normalise

_MOST_IDS = 200


class _Cell(msgspec.Struct):
    id: str = ""
    source: str | list[str] = ""


class _File(msgspec.Struct):
    cells: list[_Cell] = []


class Cells:
    def __init__(self, path: Path | None, more_ids: Collection[str] = ()) -> None:
        cells: list[_Cell] = []
        with contextlib.suppress(OSError, msgspec.DecodeError):
            cells = msgspec.json.decode(path.read_bytes(), type=_File).cells if path else []
        self.ids = [*dict.fromkeys(filter(None, (*more_ids, *(cell.id for cell in cells))))]
        self._sources = {normalise("".join(cell.source)).strip() for cell in cells}

    def include(self, ids: Collection[str], sources: Callable[[], Collection[str]]) -> bool:
        """Whether a save with these cells was made from them."""
        if not set(ids).isdisjoint(self.ids):
            return True
        saved = {source.strip() for source in sources()} if self._sources else set()
        return len(saved & self._sources) > len(saved) / 2


class Notebook:
    def __init__(self) -> None:
        self.directory = Path.cwd()
        self._cell_ids: dict[str, None] = {}
        self._name = ""

    def note_cell(self, cell_id: str) -> None:
        if cell_id and len(self._cell_ids) < _MOST_IDS / 2:
            self._cell_ids[cell_id] = None

    @property
    def name(self) -> str:
        # Without `.ipynb`, or empty. Once found it stays, so that a run's saves stay together.
        self._name = self._name or (path.stem if (path := self.path()) else "")
        return self._name

    def cells(self) -> Cells:
        # VS Code's ids are the file's path, which says nothing of the cell.
        cells = Cells(self.path(), [i for i in self._cell_ids if not i.startswith("vscode-")])
        del cells.ids[_MOST_IDS:]
        return cells

    def path(self) -> Path | None:
        for cell_id in self._cell_ids:
            if cell_id.startswith("vscode-notebook-cell:"):
                return self.directory / Path(unquote(urlsplit(cell_id).path)).name
        session = self.directory / Path(os.environ.get("JPY_SESSION_NAME", "")).name
        named = [session] if session.suffix == ".ipynb" else []
        if named and session.is_file() and (self._has_our_cells(session) or not self._cell_ids):
            return session
        # Jupyter's name is stale once the notebook is renamed, and nbconvert gives none.
        ours = [*filter(self._has_our_cells, self.directory.glob("*.ipynb"))]
        return next((c[0] for c in (ours, self._on_the_command_line(), named) if len(c) == 1), None)

    def _has_our_cells(self, path: Path) -> bool:
        return bool(self._cell_ids) and not self._cell_ids.keys().isdisjoint(Cells(path).ids)

    def _on_the_command_line(self) -> list[Path]:
        """Papermill takes its input and then its output. A server takes notebooks just to open."""
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(os.getppid())
            words, start = parent.cmdline(), Path(parent.cwd())
            outputs = {after for word, after in pairwise(words) if word == "--output"}
            paths = [start / w for w in words if w.endswith(".ipynb") and w not in outputs]
            if not self._cell_ids:
                return paths[:1] if any("papermill" in word for word in words[:3]) else paths
        return []
