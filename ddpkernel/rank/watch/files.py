"""Observes which files a cell writes anew."""

import functools
import os
import sys
from types import FrameType
from typing import Any

from ddpkernel.protocol.evidence import Logged, Written
from ddpkernel.rank import frames, patches
from ddpkernel.rank.watch.observer import observer
from ddpkernel.rank.watch.reporter import Reporter

_MOST_PATHS = 500


class Files:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self.seen: set[str] = set()
        patches.wrap("torch.serialization:_open_zipfile_writer", functools.partial(self._saving, 0))
        patches.wrap_on_import(
            "safetensors.torch:serialize_file", functools.partial(self._saving, 1)
        )
        patches.wrap_on_import(
            "torch.utils.tensorboard.writer:SummaryWriter.add_scalar", self._logging
        )

    def _logging(self, real: Any) -> Any:
        @functools.wraps(real)
        def add_scalar(writer: Any, tag: Any, *args: Any, **kwargs: Any) -> Any:
            self._logged(writer, tag)
            return real(writer, tag, *args, **kwargs)

        return add_scalar

    @observer
    def _logged(self, writer: Any, tag: str) -> None:
        key, reporter = f"curve {os.path.abspath(writer.log_dir)} {tag}", self._reporter
        if reporter.on and key not in self.seen and len(self.seen) < _MOST_PATHS:
            self.seen.add(key)
            reporter.report(
                key, reporter.on_this_host, lambda: Logged(str(writer.log_dir), str(tag))
            )

    def _saving(self, at: int, real: Any) -> Any:
        def save(*args: Any, **kwargs: Any) -> Any:
            if self._reporter.on and args[at:]:
                self._written(args[at])
            return real(*args, **kwargs)

        return save

    @observer
    def opens(self, file: Any, mode: str | None) -> None:
        """A library's own files count only beside the notebook, since its caches see to races."""
        if self._reporter.on and "w" in (mode or "") and _can_be_written(file):
            caller = next((f for f in frames.walk(sys._getframe()) if not _passes_on(f)), None)
            parts = os.path.relpath(file).split(os.sep)
            beside = not any(
                part.startswith((".", "__")) or part.endswith(".lock") for part in parts
            )
            if beside or (caller and caller.f_code.co_filename in frames.cell_files):
                self._written(file)

    @observer
    def _written(self, file: Any) -> None:
        if not isinstance(file, str | os.PathLike) or len(self.seen) > _MOST_PATHS:
            return
        path = os.path.abspath(file)
        if path not in self.seen and not path.startswith(("/dev/", "/proc/", "/sys/")):
            self.seen.add(path)
            self._reporter.report(
                f"file {path}", self._reporter.on_this_host, lambda: Written(os.fspath(file))
            )


def _can_be_written(file: Any) -> bool:
    """Tempfile opens its directory, with an opener that chooses the file."""
    if not isinstance(file, str | os.PathLike) or os.path.isdir(file):
        return False
    return os.access(os.path.dirname(file) or ".", os.W_OK)


def _passes_on(frame: FrameType) -> bool:
    """Whether it only opens the file for its caller."""
    return (
        frames.is_kernels(frame)
        or frame.f_code.co_name == "_modified_open"  # what IPython gives cells as `open`
        or str(frame.f_globals.get("__name__")).startswith("pathlib")
    )
