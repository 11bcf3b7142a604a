"""Sends warnings to the front as warnings, and puts those from C++ through Python's filters."""

import functools
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, TextIO

from ddpkernel.protocol.events import Warned
from ddpkernel.rank import patches
from ddpkernel.rank.compat.c10d import untraced
from ddpkernel.rank.output.event_writer import EventWriter
from ddpkernel.rank.output.streams import EventStream

# IPython's advice after any SystemExit, such as Lightning's answer to Stop. It ends no rank.
_HOW_TO_EXIT = "To exit: use 'exit'"


class WarningCapture:
    def __init__(self, event_writer: EventWriter, describe_line: Callable[[str, int], str]) -> None:
        self._event_writer = event_writer
        self._describe_line = describe_line
        self._native: Warned | None = None
        # A C++ warning has no Python frame to raise in, so `error` takes effect a little later.
        self._errors: list[Warning] = []
        event_writer.on_native_warning = self._filter_native
        patches.replace("warnings:showwarning", self._show)
        self._catch_up_before_filters_change()

    def raise_pending(self, since: int = 0) -> None:
        """Raises the first C++ warning that a filter turned into an error."""
        self._event_writer.catch_up()
        errors, self._errors[since:] = self._errors[since:], []
        if errors:
            raise errors[0].with_traceback(None)

    def _filter_native(self, warning: Warned) -> None:
        file, _, line = warning.location.rpartition(":")
        self._native = warning
        try:
            warnings.warn_explicit(warning.message, UserWarning, file, int(line), module="torch")
        except Warning as error:
            self._errors.append(error)
        finally:
            self._native = None

    @untraced
    def _show(
        self,
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        if str(message).startswith(_HOW_TO_EXIT):
            return
        stream = file or sys.stderr
        if self._event_writer.forked or not isinstance(stream, EventStream):
            if stream is not None:
                stream.write(warnings.formatwarning(message, category, filename, lineno, line))
        elif self._native and self._native.message == str(message):
            self._event_writer.emit(self._native)
        else:
            location = self._describe_line(filename, lineno)
            self._event_writer.emit(Warned(category.__name__, str(message), location))

    def _catch_up_before_filters_change(self) -> None:
        """A C++ warning must meet the filters that were in force when it was written."""
        manager: Any = warnings.catch_warnings
        enter, leave = manager.__enter__, manager.__exit__

        @untraced
        def __enter__(block: Any) -> Any:
            self._event_writer.catch_up()
            block._errors_before = len(self._errors)
            return enter(block)

        @untraced
        def __exit__(block: Any, *error: Any) -> None:
            try:
                self._event_writer.catch_up()
            finally:
                leave(block, *error)
            if not any(error) and threading.current_thread() is threading.main_thread():
                self.raise_pending(getattr(block, "_errors_before", len(self._errors)))

        patches.replace("warnings:catch_warnings.__enter__", __enter__)
        patches.replace("warnings:catch_warnings.__exit__", __exit__)
        for name in ("filterwarnings", "simplefilter", "resetwarnings"):
            patches.wrap(f"warnings:{name}", self._after_catching_up)

    def _after_catching_up(self, function: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(function)
        @untraced
        def wrapper(*args: Any, **kwargs: Any) -> None:
            self._event_writer.catch_up()
            function(*args, **kwargs)

        return wrapper
