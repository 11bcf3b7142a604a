"""What the marks in the user's code call. Outside a cell, and under torch.compile, they do nothing.

Code finds `MARKS` among its globals. A function that is sent to another process takes along a
stand-in that needs nothing of ours.
"""

import contextlib
import functools
import os
import sys
import threading
import types
from collections import deque
from typing import TYPE_CHECKING, Any

from torch.compiler import is_compiling

from ddpkernel.boundary import contained
from ddpkernel.protocol.execute import Failure
from ddpkernel.protocol.snapshots import Site
from ddpkernel.rank import frames
from ddpkernel.rank.compat.c10d import untraced
from ddpkernel.rank.state.cursors import Cursor, is_of_data, repeats_its_items

if TYPE_CHECKING:
    from ddpkernel.rank.loops.entering import Entering
    from ddpkernel.rank.loops.tracker import Tracker

_MAIN_THREAD = threading.get_ident()


class _Leaving:
    def __init__(self, tracker: "Tracker", site: Any) -> None:
        self._tracker, self._site = tracker, site

    @untraced
    def __enter__(self) -> None:
        pass

    @untraced
    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._tracker.leave_loop(sys._getframe(1), self._site, error)


class Marks:
    def __init__(self) -> None:
        self.tracker: Tracker | None = None  # while a cell runs
        self.entering: Entering | None = None  # until it has come to its position
        self.caught_errors: deque[Failure] = deque(maxlen=8)  # that the loops have gone on from
        os.register_at_fork(after_in_child=lambda: setattr(self, "tracker", None))

    def __reduce__(self) -> Any:
        second = dict[Any, Any]().get
        names = ("loop", "recorded", "recorded_if_data", "sweep", "inner", "result")
        passing = dict.fromkeys(names, second)
        others = {"top": bool, "note": bool, "caught": bool, "around": contextlib.nullcontext}
        return types.SimpleNamespace, (), passing | others

    def _here(self) -> "Tracker | None":
        return self.tracker if threading.get_ident() == _MAIN_THREAD else None

    @untraced
    def loop(self, about: Any, items: Any) -> Any:
        if is_compiling() or not (tracker := self._here()):
            return items
        cursor = items if type(items) is Cursor else Cursor.around(iter, items)
        site, fresh = about
        return tracker.begin_loop(sys._getframe(1), site, fresh, cursor)

    @untraced
    def top(self, about: Any) -> bool:
        if not is_compiling() and (tracker := self._here()):
            tracker.top_of_while(sys._getframe(1), *about)
        return True

    @untraced
    def around(self, site: Any) -> Any:
        if is_compiling() or not (tracker := self._here()):
            return contextlib.nullcontext()
        return _Leaving(tracker, site)

    @untraced
    def note(self, site: Any) -> None:
        if not is_compiling() and (tracker := self._here()):
            tracker.before_statement(sys._getframe(1), site)

    @untraced
    def caught(self, _: int) -> None:
        if not is_compiling() and self._here():
            error = sys.exc_info()[1]
            if isinstance(error, Exception) and not isinstance(error, StopIteration):
                with contained:  # its text is the user's code
                    self.caught_errors.append(_summary(error))

    @untraced
    def recorded(self, _: int, function: Any) -> Any:
        if is_compiling() or not self._here():
            return function
        return functools.partial(Cursor.around, function)

    @untraced
    def recorded_if_data(self, _: int, function: Any) -> Any:
        if is_compiling() or not self._here():
            return function
        return functools.partial(_call_and_record_data, function)

    @untraced
    def sweep(self, site: Any, items: Any) -> Any:
        if is_compiling() or not (tracker := self._here()):
            return items
        return tracker.begin_sweep(sys._getframe(1), site, items)

    @untraced
    def inner(self, site: Any, items: Any) -> Any:
        if not is_compiling() and (tracker := self._here()) and not repeats_its_items(items):
            tracker.give_up_sweep(sys._getframe(1), site)
        return items

    @untraced
    def result(self, site: Any, value: Any) -> Any:
        if not is_compiling() and (tracker := self._here()):
            tracker.add_result(sys._getframe(1), site, value)
        return value


def _summary(error: Exception) -> Failure:
    own = [
        Site(entry.tb_frame.f_code.co_filename, entry.tb_lineno)
        for entry in frames.entries(error.__traceback__)
        if entry.tb_frame.f_code.co_filename in frames.cell_files
    ]
    return Failure(type(error).__name__, str(error)[:300], where=own[-1] if own else None)


@untraced
def _call_and_record_data(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_of_data(function, args):
        return function(*args, **kwargs)
    if type(result := Cursor.around(function, *args, **kwargs)) is Cursor:
        result.is_named = True
    return result


MARKS = Marks()
