"""The directory of one notebook's saves. A save appears in it whole, by a rename, or not at all."""

import contextlib
import os
import re
import shutil
import socket
import stat
import time
import uuid
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from ddpkernel.pieces import read_piece
from ddpkernel.protocol.errors import SaveError, UsageError, suggest
from ddpkernel.protocol.journal import Entry
from ddpkernel.protocol.saves import FORMAT_VERSION, PIECES, TENSORS, VALUES, Location, Manifest

MANIFEST, CELLS = "save.json", "cells.json"
_REPLACED, _REMOVED = ".replaced-", ".removed-"
_ABANDONED_SECONDS = 24 * 3600  # for a save that another host began, whose processes we can't see


class Save(NamedTuple):
    path: Path
    manifest: Manifest

    @property
    def name(self) -> str:
        return self.path.name


class _Version(msgspec.Struct):
    version: int


def check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.+=@ -]*", name) or len(name.encode()) > 100:
        raise UsageError(
            f"{name[:100]!r} can't name a save. Use up to 100 letters, digits, spaces and ._-+=@, "
            "starting with a letter or digit."
        )


def read_save(path: Path) -> Save:
    try:
        data = (path / MANIFEST).read_bytes()
        if (version := msgspec.json.decode(data, type=_Version).version) > FORMAT_VERSION:
            raise SaveError(f"The save {path} has format {version}, which needs a newer ddpkernel.")
        return Save(path, msgspec.json.decode(data, type=Manifest))
    except (OSError, msgspec.DecodeError) as error:
        raise _damaged(path, f"{MANIFEST} can't be read ({_reason(error)})") from None


def verify(save: Save, every_piece: bool = False) -> list[Entry]:
    """Checks every file's size, and the CRC of those that hold none. Returns the save's cells."""
    for name, expected in save.manifest.files.items():
        try:
            size, crc = _measure(save.path / name)
        except OSError as error:
            raise _damaged(save.path, f"{name} can't be read ({_reason(error)})") from None
        if size != expected[0]:
            raise _damaged(save.path, f"{name} has {size} bytes, and should have {expected[0]}")
        if crc != expected[1]:
            raise _damaged(save.path, f"{name} has changed since it was written")
    for location in _locations(save).values() if every_piece else ():
        read_piece(save.path, location)
    return cells_of(save)


def cells_of(save: Save) -> list[Entry]:
    try:
        return msgspec.json.decode((save.path / CELLS).read_bytes(), type=list[Entry])
    except (OSError, msgspec.DecodeError) as error:
        raise _damaged(save.path, f"{CELLS} can't be read ({_reason(error)})") from None


def _locations(save: Save) -> dict[str, Location]:
    if PIECES not in save.manifest.files:  # format 1
        return {}
    return msgspec.json.decode((save.path / PIECES).read_bytes(), type=dict[str, Location])


def link_unchanged(
    partial: Path, wanted: Collection[str], earlier: list[Save]
) -> dict[str, Location]:
    """Links the files of earlier saves that are mostly still wanted. Ranks write all the rest."""
    found: dict[str, Location] = {}
    for save in earlier:
        by_file: dict[str, dict[str, Location]] = {}
        with contextlib.suppress(OSError, msgspec.DecodeError):
            for piece, location in _locations(save).items():
                if piece in wanted and piece not in found:
                    by_file.setdefault(location.file, {})[piece] = location
        for name, pieces in by_file.items():
            with contextlib.suppress(OSError, KeyError):  # some file systems have no links
                now, size = (save.path / name).stat(), save.manifest.files[name][0]
                sealed = (save.path / MANIFEST).stat().st_mtime
                untouched = now.st_size == size and now.st_mtime <= sealed
                if untouched and sum(one.length for one in pieces.values()) > size / 2:
                    os.link(save.path / name, partial / name)
                    found |= pieces
    return found


def remove(path: Path) -> None:
    unwanted = path.rename(path.with_name(f"{_REMOVED}{uuid.uuid4().hex}"))
    _delete(unwanted)


def _delete(unwanted: Path) -> None:
    # Google Drive keeps a deleted file in a bin that still counts, unless it is empty.
    for file in unwanted.rglob("*.distcp"):
        with contextlib.suppress(OSError):
            if (found := file.lstat()).st_nlink == 1 and stat.S_ISREG(found.st_mode):
                os.truncate(file, 0)
    shutil.rmtree(unwanted, ignore_errors=True)


def _damaged(path: Path, how: str) -> SaveError:
    return SaveError(f"The save {path} is damaged: {how}. `%ddp load --list` shows the others.")


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _measure(path: Path) -> tuple[int, int | None]:
    if path.suffix == ".distcp":
        return path.stat().st_size, None
    crc = 0
    with path.open("rb") as file:
        while data := file.read(1 << 20):
            crc = zlib.crc32(data, crc)
        return file.tell(), crc


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_abandoned(partial: Path) -> bool:
    try:
        written = max(path.stat().st_mtime for path in (partial, *partial.rglob("*")))
    except OSError:  # it is being written, or has just been finished
        return False
    return time.time() - written > _ABANDONED_SECONDS


class SaveDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path

    def names(self) -> list[str]:
        for aside in self.path.glob(f"{_REPLACED}*"):  # a kill came between two renames
            with contextlib.suppress(OSError):
                if not (original := aside.with_name(aside.name.removeprefix(_REPLACED))).exists():
                    aside.rename(original)
        return sorted(p.name for p in self.path.glob("[!.]*") if (p / TENSORS).is_dir())

    def saves(self) -> list[Save]:
        """Those whose manifest can be read, the newest first."""
        found = []
        for name in self.names():
            with contextlib.suppress(SaveError):
                found.append(read_save(self.path / name))
        return sorted(found, key=lambda save: -save.manifest.time)

    def unreadable_since(self, moment: float) -> list[str]:
        """The names of those written later whose manifest can't be read, the newest first."""
        readable = {save.name for save in self.saves()}
        others = (name for name in self.names() if name not in readable)
        written = {name: (self.path / name / TENSORS).stat().st_mtime for name in others}
        return sorted((n for n in written if written[n] > moment), key=lambda n: -written[n])

    def find(self, name: str) -> Save:
        if name not in (names := self.names()):
            hint = suggest(name, names) if names else "It has none."
            raise UsageError(f"There is no save named {name!r} in {self.path}. {hint}")
        return read_save(self.path / name)

    def unused(self, name: str) -> str:
        numbered = (f"{name}-{number}" for number in range(2, 1 << 30))
        return next(
            n for group in ([name], numbered) for n in group if not (self.path / n).exists()
        )

    def begin(self) -> Path:
        """A new directory to write into. Those that a dead kernel left are removed."""
        prefix = f".partial-{socket.gethostname()}-"
        for stale in self.path.glob(".partial-*"):
            pid = stale.name.removeprefix(prefix).partition("-")[0]
            ours = stale.name.startswith(prefix) and pid.isdigit()
            in_use = psutil.pid_exists(int(pid)) if ours else not _is_abandoned(stale)
            if not in_use:
                shutil.rmtree(stale, ignore_errors=True)
        partial = self.path / f"{prefix}{os.getpid()}-{uuid.uuid4().hex[:8]}"
        partial.mkdir(mode=0o700, parents=True)  # it holds the user's data and code
        (partial / TENSORS).mkdir()
        (partial / VALUES).mkdir()
        return partial

    def seal(
        self,
        partial: Path,
        manifest: Manifest,
        cells: Sequence[Entry],
        locations: Mapping[str, Location],
    ) -> Manifest:
        (partial / PIECES).write_bytes(msgspec.json.encode(locations))
        (partial / CELLS).write_bytes(msgspec.json.encode(cells))
        files = {
            str(p.relative_to(partial)): _measure(p) for p in partial.rglob("*") if p.is_file()
        }
        manifest = msgspec.structs.replace(manifest, files=files)
        (partial / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
        # In each save, since the folder around it may be one of the user's own.
        (partial / ".gitignore").write_text("*\n")
        for path in (*partial.rglob("*"), partial):
            _sync(path)
        return manifest

    def commit(self, partial: Path, name: str, replaces_ours: bool) -> Path:
        path, aside = self.path / name, self.path / f"{_REPLACED}{name}"
        if (path / TENSORS).is_dir() and not replaces_ours:  # another notebook had this name
            path.rename(self.path / self.unused(name))
        elif (path / TENSORS).is_dir():
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)
        partial.rename(path)
        _sync(self.path)
        return path

    def empty_bin(self) -> None:
        self.names()  # which first puts back a save whose replacement never came
        for unwanted in (*self.path.glob(f"{_REMOVED}*"), *self.path.glob(f"{_REPLACED}*")):
            _delete(unwanted)
