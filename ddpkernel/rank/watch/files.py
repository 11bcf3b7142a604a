"""Observes which files a cell writes anew."""

import functools
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ddpkernel.protocol.evidence import Written
from ddpkernel.rank import frames, patches
from ddpkernel.rank.compat.c10d import untraced
from ddpkernel.rank.watch.reporter import Reporter

_MOST_PATHS = 500


class Files:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self.seen: set[str] = set()
        for target in patches.OPENS:
            patches.wrap(target, lambda real: _Open(real, self._opened))
        patches.wrap("torch.serialization:_open_zipfile_writer", functools.partial(self._saving, 0))
        patches.wrap_on_import(
            "safetensors.torch:serialize_file", functools.partial(self._saving, 1)
        )

    def _saving(self, at: int, real: Any) -> Any:
        def save(*args: Any, **kwargs: Any) -> Any:
            if self._reporter.on and args[at:]:
                self._written(args[at])
            return real(*args, **kwargs)

        return save

    def _opened(self, file: Any) -> None:
        """A library's own files count only beside the notebook, since its caches see to races."""
        if self._reporter.on and isinstance(file, str | os.PathLike):
            caller = next((f for f in frames.walk(sys._getframe()) if not _passes_on(f)), None)
            parts = os.path.relpath(file).split(os.sep)
            beside = not any(
                part.startswith((".", "__")) or part.endswith(".lock") for part in parts
            )
            if beside or (caller and caller.f_code.co_filename in frames.cell_files):
                self._written(file)

    def _written(self, file: Any) -> None:
        if not isinstance(file, str | os.PathLike) or len(self.seen) > _MOST_PATHS:
            return
        path = os.path.abspath(file)
        if path not in self.seen and not path.startswith(("/dev/", "/proc/", "/sys/")):
            self.seen.add(path)
            self._reporter.report(
                f"file {path}", self._reporter.on_this_host, lambda: Written(os.fspath(file))
            )


def _passes_on(frame: FrameType) -> bool:
    """Whether it only opens the file for its caller."""
    return (
        frames.is_kernels(frame)
        or frame.f_code.co_name == "_modified_open"  # what IPython gives cells as `open`
        or str(frame.f_globals.get("__name__")).startswith("pathlib")
    )


class _Open:
    # Not a function, which would become a method where a class keeps `open` as an attribute.

    def __init__(self, real: Any, opened: Callable[[Any], None]) -> None:
        functools.update_wrapper(self, real)
        self._real, self._opened = real, opened

    @untraced
    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        handle = self._real(file, mode, *args, **kwargs)
        if "w" in mode:
            try:
                self._opened(file)
            except (OSError, TypeError, ValueError):  # an odd path, or no working directory
                return handle
        return handle

    def __reduce__(self) -> str:
        return "open"
