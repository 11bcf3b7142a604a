"""input() and pdb on a rank, which ask through the front."""

import bdb
import os
import pkgutil
import queue
import sys
from types import FrameType
from typing import Any

import torch.distributed as dist
from IPython.core.debugger import InterruptiblePdb

from ddpkernel.protocol.debug import Answer
from ddpkernel.protocol.errors import UsageError
from ddpkernel.protocol.events import Prompt, Warned
from ddpkernel.protocol.execute import Execute
from ddpkernel.rank import frames, patches
from ddpkernel.rank.debug.debugpy_session import Debugger
from ddpkernel.rank.output.event_writer import EventWriter


class RankPdb(InterruptiblePdb):  # type: ignore[misc]
    """Stops only in the user's code, and shows none of the kernel's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.nosigint = True
        self.starting = False

    def stop_here(self, frame: FrameType) -> bool:
        if self.starting:
            return True
        stack = frames.users_stack(frame)
        ours = [one for one in stack if frames.is_kernels(one)]
        is_shown = not ours or (frames.is_users(frame) and all(map(frames.is_of_the_loops, ours)))
        return bool(stack) and is_shown and bool(super().stop_here(frame))

    # IPython runs each statement of a cell as a module of its own, and a step should not show it.

    def user_call(self, frame: FrameType, arguments: Any) -> None:
        if not _is_statement(frame):
            super().user_call(frame, arguments)

    def user_return(self, frame: FrameType, value: Any) -> None:
        if _is_statement(frame):
            self.set_step()
        else:
            super().user_return(frame, value)

    def get_stack(self, frame: FrameType | None, traceback: Any) -> tuple[list[Any], int]:
        stack, index = super().get_stack(frame, traceback)
        first = next(
            (at for at, (f, _) in enumerate(stack) if f.f_code.co_filename in frames.cell_files), 0
        )
        return stack[first:], max(index - first, 0)

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        self.starting = False
        caller = next((f for f in frames.walk(frame) if not frames.is_kernels(f)), None)
        super().interaction(caller, traceback)

    def cmdloop(self, intro: str | None = None) -> None:
        try:
            super().cmdloop(intro)
        except KeyboardInterrupt:
            raise bdb.BdbQuit from None  # IPython would swallow the interrupt, and run on


def _is_statement(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_code.co_filename in frames.cell_files


class RankPrompts:
    def __init__(self, event_writer: EventWriter, debugger: Debugger) -> None:
        self._event_writer, self._debugger = event_writer, debugger
        self._request: Execute | None = None
        self._answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()
        self._count = 0
        self._skipped: dict[Any, int] = {}
        patches.replace("pdb:Pdb", RankPdb)
        patches.replace("pdb:set_trace", self._set_trace)
        patches.replace("sys:breakpointhook", self._breakpoint)
        patches.replace("torch.distributed:breakpoint", self._distributed_breakpoint)

    def begin(self, request: Execute) -> None:
        self._request, self._count, self._answers = request, 0, queue.SimpleQueue()

    def end(self) -> None:
        self._request = None
        if isinstance(getattr(sys.gettrace(), "__self__", None), bdb.Bdb):
            sys.settrace(None)  # a step off the last line would go on into the next cell

    def answer(self, answer: Answer) -> None:
        self._answers.put(answer)

    def ask(self, text: str, password: bool, is_a_load: bool = False) -> str:
        if self._event_writer.forked or self._request is None or frames.in_subshell():
            raise EOFError("Only a running cell can ask for input.")
        debugging = any(frame.f_code.co_name == "cmdloop" for frame in frames.walk(sys._getframe()))
        self._count += 1
        number, site = self._count, frames.site_of(frames.cell_frame(sys._getframe()))
        self._event_writer.emit(Prompt(number, text, password, debugging, site, is_a_load))
        while (answer := self._answers.get()).number != number:
            pass
        if answer.text == "\x04":
            raise EOFError
        return answer.text

    def _breakpoint(self, *args: Any, **kwargs: Any) -> Any:
        hook = os.environ.get("PYTHONBREAKPOINT") or "pdb.set_trace"
        return None if hook == "0" else pkgutil.resolve_name(hook)(*args, **kwargs)

    def _set_trace(self, frame: Any = None, *, header: str | None = None, **_: Any) -> None:
        if self._debugger.tracing or self._request is None or self._request.stops:
            self._stop(header)
        elif self._request.allow_stdin:
            text = (
                "A breakpoint was passed over, since this rank is not chosen for debugging. "
                "`%ddp debug all` stops every rank."
            )
            self._event_writer.emit(Warned("Note", text))

    def _distributed_breakpoint(self, rank: int = 0, skip: int = 0, timeout_s: Any = None) -> None:
        site = frames.site_of(sys._getframe(1))
        self._skipped[site] = self._skipped.get(site, 0) + 1
        if self._skipped[site] > skip:
            if dist.get_rank() == rank:
                self._stop()
            dist.barrier()

    def _stop(self, header: str | None = None) -> None:
        if frames.in_subshell():
            raise UsageError("A subshell can't stop at a breakpoint. Run this in a cell.")
        if self._debugger.tracing:
            self._debugger.stop_here()
        elif self._request and self._request.allow_stdin and not self._event_writer.forked:
            _stop_now(header)
        else:
            raise UsageError(
                "A breakpoint was reached where nobody can answer its prompt: in a run without "
                "a front end, in a worker process, or outside a cell."
            )


def _stop_now(header: str | None) -> None:
    # At the caller's line and not its next, which may be past a barrier or the cell's end.
    debugger = RankPdb()
    if header:
        debugger.message(header)
    debugger.starting = True
    debugger.set_trace(sys._getframe())
    debugger.starting = False  # the line that the trace function is called for
