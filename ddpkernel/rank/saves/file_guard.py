"""Keeps the statements that run again from changing the user's files.

A write to a file that has contents goes to a scratch file, and a removal does nothing.
"""

import contextlib
import fcntl
import os
import stat
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from ddpkernel.rank import patches
from ddpkernel.rank.state.constructors import raw_file


class FileGuard:
    def __init__(self) -> None:
        self.kept: dict[str, None] = {}
        self.untrained = False  # then no file of weights is written, not even a new one
        self._created: set[str] = set()
        self._handles: list[tuple[weakref.ref[Any], str]] = []
        self._on = True
        self._undo = contextlib.ExitStack()
        self._scratch = self._undo.enter_context(
            tempfile.TemporaryDirectory(prefix="ddpkernel-replay-")
        )
        wrappers: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(patches.OPENS, self._open),
            **dict.fromkeys(("os:remove", "os:unlink", "os:rmdir"), self._remove),
            **dict.fromkeys(("os:rename", "os:replace"), self._rename),
            "os:open": self._open_descriptor,
            "os:mkdir": self._make_directory,
            "torch.serialization:_open_zipfile_writer": self._save,
            "safetensors.torch:serialize_file": self._save_second,
            "torch.jit:RecursiveScriptModule.save": self._save_second,
            "ipykernel.zmqshell:system": lambda real, command: 0,
        }
        for target in (one for one in patches.PATCHES if one.startswith("pathlib:")):
            name = target.rpartition(".")[2]
            wrapper = wrappers[f"{'io' if name == 'open' else 'os'}:{name}"]
            guarded = self._while_on(wrapper)(patches.original(target))
            self._undo.enter_context(patches.for_a_while(target, partial(_as_static, guarded)))
        for target, wrapper in wrappers.items():
            self._undo.enter_context(patches.for_a_while(target, self._while_on(wrapper)))

    def close(self) -> None:
        """A file that is still open, such as a log, goes on at the end of the real one."""
        self._on = False
        for reference, path in self._handles:
            if (handle := reference()) is not None and not handle.closed:
                handle.flush()
                access = fcntl.fcntl(handle.fileno(), fcntl.F_GETFL) & os.O_ACCMODE
                real = os.open(path, access | os.O_APPEND)
                os.dup2(real, handle.fileno(), inheritable=False)
                os.close(real)
        self._undo.close()

    def _while_on(self, wrapper: Callable[..., Any]) -> Callable[[Any], Any]:
        """A module that is imported meanwhile, or a log's handler, may keep hold of the result."""

        def guard(real: Any) -> Any:
            def guarded(*args: Any, **kwargs: Any) -> Any:
                return wrapper(real, *args, **kwargs) if self._on else real(*args, **kwargs)

            vars(guarded)["__wrapped__"] = real  # which a save holds in its place
            return guarded

        return guard

    def _guards(self, file: Any, dir_fd: int | None = None, new_too: bool = False) -> bool:
        """Asked before each change to a file, and notes the answer."""
        if not isinstance(file, str | bytes | os.PathLike):
            return False
        start = "" if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
        path = os.path.abspath(os.path.join(start, os.fsdecode(file)))
        if path.startswith(self._scratch) or path in self._created:
            return False
        try:
            found = os.stat(path)
            guarded = stat.S_ISDIR(found.st_mode) or (
                stat.S_ISREG(found.st_mode) and found.st_size > 0
            )
        except OSError:
            guarded = new_too or path in self.kept
        if guarded:
            self.kept[path] = None
        else:
            self._created.add(path)
        return guarded

    def _stand_in(self) -> str:
        return tempfile.mktemp(dir=self._scratch)  # nobody else can enter that directory

    def _open(self, real: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        known = len(self.kept)
        if not ({"w", "x", "a"} & set(mode) and not kwargs.get("opener") and self._guards(file)):
            return real(file, mode, *args, **kwargs)
        if "a" in mode and len(self.kept) > known:  # as a saved log is opened: that is no news
            self.kept.popitem()
        handle = real(self._stand_in(), mode, *args, **kwargs)
        raw_file(handle).name = os.fspath(file)
        self._handles += [(weakref.ref(handle), os.path.abspath(file))] * os.path.isfile(file)
        return handle

    def _open_descriptor(self, real: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        diverted = flags & (os.O_TRUNC | os.O_APPEND) and self._guards(path, kwargs.get("dir_fd"))
        return real(
            *((self._stand_in(), flags | os.O_CREAT) if diverted else (path, flags)),
            *args,
            **kwargs,
        )

    def _remove(self, real: Any, path: Any, *, dir_fd: int | None = None) -> None:
        if not self._guards(path, dir_fd):
            real(path, dir_fd=dir_fd)

    def _rename(self, real: Any, src: Any, dst: Any, **directories: int | None) -> None:
        from_kept = self._guards(src, directories.get("src_dir_fd"))
        if not (self._guards(dst, directories.get("dst_dir_fd"), new_too=from_kept)):
            real(src, dst, **directories)
        elif not from_kept and os.path.isfile(src):
            os.remove(src)

    def _make_directory(self, real: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if not os.path.isdir(path):
            real(path, *args, **kwargs)
            self._created.add(os.path.abspath(os.fsdecode(path)))

    def _save(self, real: Any, file: Any) -> Any:
        return real(self._stand_in() if self._guards(file, new_too=self.untrained) else file)

    def _save_second(self, real: Any, weights: Any, file: Any, **options: Any) -> Any:
        guarded = self._guards(file, new_too=self.untrained)
        return real(weights, self._stand_in() if guarded else file, **options)


def _as_static(function: Any, _: Any) -> Any:
    return staticmethod(function)
