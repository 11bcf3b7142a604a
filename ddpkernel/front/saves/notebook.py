"""Finds the name of the notebook that this kernel serves. No client is obliged to tell it."""

import contextlib
import os
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import psutil


class Notebook:
    def __init__(self) -> None:
        self.directory = Path.cwd()
        self._cell_ids: dict[str, None] = {}
        self._name = ""

    def note_cell(self, cell_id: str) -> None:
        if cell_id and len(self._cell_ids) < 100:
            self._cell_ids[cell_id] = None

    @property
    def name(self) -> str:
        # Without `.ipynb`, or empty. Once found it stays, so that a run's saves stay together.
        self._name = self._name or self._find()
        return self._name

    def _find(self) -> str:
        for cell_id in self._cell_ids:
            if cell_id.startswith("vscode-notebook-cell:"):
                return Path(unquote(urlsplit(cell_id).path)).stem
        session = Path(os.environ.get("JPY_SESSION_NAME", ""))
        if session.suffix == ".ipynb" and (self.directory / session.name).is_file():
            return session.stem
        # Jupyter's name is stale once the notebook is renamed, and nbconvert gives none.
        for candidates in (self._with_our_cells(), self._on_the_command_line()):
            if len(candidates) == 1:
                return candidates[0].stem
        return session.stem if session.suffix == ".ipynb" else ""

    def _with_our_cells(self) -> list[Path]:
        found, ids = [], [f'"{cell_id}"'.encode() for cell_id in self._cell_ids]
        for path in self.directory.glob("*.ipynb") if ids else ():
            with contextlib.suppress(OSError):
                found += [path] * any(map(path.read_bytes().__contains__, ids))
        return found

    def _on_the_command_line(self) -> list[Path]:
        """Papermill takes its input and then its output. A server takes notebooks just to open."""
        with contextlib.suppress(psutil.Error):
            words = psutil.Process(os.getppid()).cmdline()
            outputs = {after for word, after in pairwise(words) if word == "--output"}
            paths = [
                Path(word) for word in words if word.endswith(".ipynb") and word not in outputs
            ]
            if not self._cell_ids:
                return paths[:1] if any("papermill" in word for word in words[:3]) else paths
        return []
