"""Tells which saves are this notebook's, wherever its earlier names have left them."""

import contextlib
from pathlib import Path

from ddpkernel.front.saves.directory import MANIFEST, Save, SaveDirectory, cells_of, read_save
from ddpkernel.front.saves.notebook import Cells, Notebook
from ddpkernel.front.session.session import Session
from ddpkernel.protocol.errors import SaveError, UsageError
from ddpkernel.protocol.saves import TENSORS


class Catalogue:
    def __init__(self, session: Session) -> None:
        self._session, self.notebook = session, Notebook()
        self.runs: set[str] = set()  # that this kernel has saved

    @property
    def root(self) -> Path:
        return self.notebook.directory / Path(self._session.settings().save_dir).expanduser()

    @property
    def directory(self) -> SaveDirectory:
        """Where new saves go."""
        return SaveDirectory(self.root / (self.notebook.name or "unnamed"))

    def sorted(self) -> tuple[list[Save], list[Save]]:
        """Ours, and others that might be: those of this name, or of a notebook that is gone."""
        here, cells, run = self.directory.path, self.notebook.cells(), self._session.journal.run
        ours, others = list[Save](), list[Save]()
        for folder in here.parent.glob("[!.]*"):
            file = self.notebook.directory / f"{folder.name}.ipynb"
            named = None if folder == here or file == self.notebook.path() else Cells(file)
            for save in SaveDirectory(folder).saves():
                if folder == here and save.manifest.run in (*self.runs, run):
                    ours.append(save)
                elif not (named and is_from(named, save)):  # or we are a copy of that notebook
                    if is_from(cells, save):
                        ours.append(save)
                    elif folder == here or not file.exists():
                        others.append(save)
        return _newest_first(ours), _newest_first(others)

    def newest(self) -> Save | None:
        """A live state that was put aside for another is used only by its name."""
        return next((save for save in self.sorted()[0] if save.manifest.kind != "replaced"), None)

    def find(self, name: str) -> Save:
        if "/" not in name:
            ours = (save for save in self.sorted()[0] if save.name == name)
            return next(ours, None) or self.directory.find(name)
        path = self.notebook.directory / Path(name).expanduser()
        if not ((path / MANIFEST).exists() or (path / TENSORS).exists()):
            raise UsageError(f"There is no save at {path}.")
        return read_save(path)


def sources_of(save: Save) -> list[str]:
    with contextlib.suppress(SaveError):
        return [entry.code for entry in cells_of(save) if entry.code]
    return []


def is_from(cells: Cells, save: Save) -> bool:
    return cells.include(save.manifest.cell_ids, lambda: sources_of(save))


def _newest_first(saves: list[Save]) -> list[Save]:
    return sorted(saves, key=lambda save: -save.manifest.time)
