"""This notebook's training runs. Where it has saves, they are kept in a file beside those."""

import contextlib
import uuid
from pathlib import Path

import msgspec

from ddpkernel.analysis.runs import Run
from ddpkernel.front.saves.catalogue import Catalogue

_FOLDER, _VERSION = ".runs", 1
_MOST_RUNS = 500


class _File(msgspec.Struct):
    version: int
    runs: list[Run]


class History:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._runs: list[Run] | None = None
        self._name = f"{uuid.uuid4().hex[:12]}.json"  # a notebook of the same name has another

    @property
    def runs(self) -> list[Run]:
        if self._runs is None:
            self._runs = self._read() if self._catalogue.root.is_dir() else []
        del self._runs[:-_MOST_RUNS]
        return self._runs

    def _read(self) -> list[Run]:
        """The newest record that has the run of one of our saves."""
        saves = self._catalogue.sorted()[0]
        found: list[tuple[float, Path, list[Run]]] = []
        for folder in {save.path.parent for save in saves}:
            for path in folder.glob(f"{_FOLDER}/*.json"):
                with contextlib.suppress(OSError, msgspec.DecodeError):
                    file = msgspec.json.decode(path.read_bytes(), type=_File)
                    lineages = {run.lineage for run in file.runs}
                    if file.version == _VERSION and any(s.manifest.run in lineages for s in saves):
                        found.append((path.stat().st_mtime, path, file.runs))
        if not found:
            return []
        _, path, runs = max(found, key=lambda one: one[0])
        self._name = path.name
        for run in (run for run in runs if run.outcome == "running"):
            run.outcome = "cut off"
        return runs

    def store(self) -> None:
        catalogue = self._catalogue
        if self._runs and catalogue.root.is_dir() and (catalogue.runs or catalogue.sorted()[0]):
            path = catalogue.directory.path / _FOLDER / self._name
            with contextlib.suppress(OSError):  # a save has the words for a folder that fails
                path.parent.mkdir(mode=0o700, exist_ok=True)  # it names the user's variables
                path.with_name(".gitignore").write_text("*\n")
                partial = path.with_suffix(".partial")
                partial.write_bytes(msgspec.json.encode(_File(_VERSION, self._runs)))
                partial.replace(path)

    def last_saves(self) -> dict[int, str]:
        """By the runs' numbers: the newest save of a step of its own, before the next run began."""
        found: dict[int, str] = {}
        for save in self._catalogue.sorted()[0] if self._catalogue.root.is_dir() else ():
            made = save.manifest
            before = (run for run in reversed(self.runs) if run.began <= made.time)
            run = next((run for run in before if run.lineage == made.run), None)
            if run and any(
                c.first_step <= made.step <= c.points[-1].step for c in run.curves.values()
            ):
                found.setdefault(run.number, save.name)
        return found
