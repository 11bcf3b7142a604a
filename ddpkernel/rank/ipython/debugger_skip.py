"""Hides the kernel's work between two statements from debuggers, whose step would be lost in it."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class SkippedByDebuggers(Generic[_T]):
    """A context manager whose entry and exit are not traced. Its body is."""

    def __init__(self, manager: contextlib.AbstractContextManager[_T]) -> None:
        self._manager = manager

    def __enter__(self) -> _T:
        value: _T = call_past_debuggers(self._manager.__enter__)
        return value

    def __exit__(self, *error: Any) -> None:
        call_past_debuggers(self._manager.__exit__, *error)


def call_past_debuggers(function: Callable[..., Any], *args: Any) -> Any:
    monitoring: Any = getattr(sys, "monitoring", None)  # debugpy's way, from Python 3.12
    tracer, events = sys.gettrace(), monitoring and monitoring.get_events(monitoring.DEBUGGER_ID)
    try:
        if tracer:
            sys.settrace(None)
        if events:
            monitoring.set_events(monitoring.DEBUGGER_ID, 0)
        return function(*args)
    finally:
        if events:
            monitoring.set_events(monitoring.DEBUGGER_ID, events)
        if tracer:
            sys.settrace(tracer)
