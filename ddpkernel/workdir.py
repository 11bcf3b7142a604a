"""Keeps a long-lived process in a directory that exists. Python can't start in a deleted one."""

import contextlib
import os
from pathlib import Path


class WorkingDirectory:
    def __init__(self) -> None:
        self._wanted = Path.cwd()

    def restore(self) -> tuple[str, str]:
        """Goes back to it, or to the nearest above. Returns where, and a warning in that case."""
        with contextlib.suppress(OSError):  # one that was only moved is followed
            if Path.cwd() not in self._wanted.parents:
                self._wanted = Path.cwd()
        nearest = next(
            path for path in (self._wanted, *self._wanted.parents) if os.path.isdir(path)
        )
        os.chdir(nearest)
        notice = f"The directory {self._wanted} is gone, so this rank works in {nearest}."
        return str(nearest), "" if nearest == self._wanted else notice
