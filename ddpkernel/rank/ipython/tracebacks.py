"""Describes an exception for the front, without the kernel's own frames."""

import asyncio
import bdb
import contextlib
import inspect
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from types import TracebackType

from ddpkernel.boundary import contained
from ddpkernel.protocol.errors import KernelError
from ddpkernel.protocol.execute import Failure
from ddpkernel.protocol.snapshots import Site
from ddpkernel.rank import frames
from ddpkernel.rank.compat import modules

_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MOST_FRAMES, _FRAMES_AT_EACH_END = 200, 20


def let_go_of_previous(error: BaseException) -> None:
    """Clears the frames of the exception before this one."""
    # They are in a cycle, and hold tensors and an aborted group's threads until it is collected.
    current = list(frames.chain_of(error))
    previous = frames.chain_of(getattr(sys, "last_value", None))
    clear_frames(link for link in previous if not any(link is other for other in current))


def clear_frames(errors: Iterable[BaseException]) -> None:
    for error in errors:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            # Clearing a generator's frame would close the generator.
            if not frame.f_code.co_flags & _SUSPENDABLE:
                with contextlib.suppress(RuntimeError):  # still running
                    frame.clear()
                    frame.f_locals  # noqa: B018  (reading it refreshes the cached copy)


def hide_kernel_frames(error: BaseException) -> None:
    for link in frames.chain_of(error):
        first = kept = None
        for entry in list(frames.entries(link.__traceback__)):
            if not (frames.is_kernels(entry.tb_frame) or frames.is_debuggers(entry.tb_frame)):
                if kept is not None:
                    kept.tb_next = entry
                first, kept = first or entry, entry
        if kept is not None:
            kept.tb_next = None
        link.__traceback__ = first


def from_the_script(error: BaseException) -> BaseException:
    """The error without the frames by which IPython ran the script."""
    entry = error.__traceback__
    while entry and str(entry.tb_frame.f_globals.get("__name__")).startswith(("IPython.", "runpy")):
        entry = entry.tb_next
    return error.with_traceback(entry)


def shortened(first: TracebackType) -> tuple[TracebackType | None, tuple[str, ...]]:
    """IPython takes seconds over a runaway recursion. Also gives a line on what is gone."""
    entries = list(frames.entries(first))
    if len(entries) <= _MOST_FRAMES:
        return first, ()
    copy = entries[-_FRAMES_AT_EACH_END]
    for entry in reversed(entries[:_FRAMES_AT_EACH_END]):
        copy = TracebackType(copy, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    left_out = len(entries) - 2 * _FRAMES_AT_EACH_END
    return copy, (f"({left_out} frames from the middle are left out.)",)


def is_for_python_to_format(error: BaseException, failure: Failure) -> bool:
    """IPython can't show a group. And it takes long over a lost peer, which is seldom shown."""
    lost_a_peer = failure.op_failed and "gloo/transport" in failure.evalue
    return lost_a_peer or any(
        type(e).__name__.endswith("ExceptionGroup") for e in frames.chain_of(error)
    )


def _text(error: BaseException) -> str:
    with contained:
        return str(error)
    return "<the exception could not be printed>"


def describe(error: BaseException, halted: bool, from_op: Callable[[str], bool]) -> Failure:
    """Everything but IPython's traceback, which is slow to make and is often not needed."""
    chain = list(frames.chain_of(error))
    stops = [e for e in chain if isinstance(e, KeyboardInterrupt | asyncio.CancelledError)]
    broken = [e for e in chain if isinstance(e, RuntimeError) and from_op(_text(e))]
    knock_on = (stops if halted else []) + broken
    # A library may answer an interrupt with sys.exit. The place that matters is the interrupt's.
    origin = next((e for e in reversed(chain) if e in knock_on and e.__traceback__), error)
    if is_quit := isinstance(error, bdb.BdbQuit):  # an interrupt at a prompt ends inside pdb
        origin = error
    stack = [
        entry
        for entry in traceback.extract_tb(error.__traceback__ if broken else origin.__traceback__)
        if "/IPython/" not in entry.filename
    ]
    path = tuple(Site(entry.filename, entry.lineno or 0) for entry in stack)
    effects = [*knock_on, *(link for link in chain if isinstance(link, KernelError))]
    handling = chain[-1] if effects and chain[-1] not in effects else None
    library = [entry for entry in stack[-8:] if entry.filename not in frames.cell_files]
    is_at_a_step = any(map(modules.is_start_of_training, frames.entries(origin.__traceback__)))
    if is_quit or (halted and is_at_a_step):
        library = []  # the kernel chose that place, so it tells the user nothing
    return Failure(
        ename=type(error).__name__,
        evalue=_text(error),
        traceback=tuple("".join(traceback.format_list(library)).splitlines()),
        path=path,
        where=next((site for site in reversed(path) if site.file in frames.cell_files), None),
        time=time.time(),
        halted=halted and bool(knock_on),
        op_failed=bool(broken),
        evaluates=any(map(modules.is_evaluating_in_parallel, frames.entries(error.__traceback__))),
        handling=f"{type(handling).__name__}: {_text(handling)}" if handling else "",
    )
