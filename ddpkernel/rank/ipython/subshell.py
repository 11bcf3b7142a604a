"""Serves a subshell's request on a thread of its own, while the main one may be running a cell.

It doesn't go through IPython's `run_cell`, whose events, history and display hook are the cell's.
"""

import ast
import asyncio
import ctypes
import inspect
import linecache
import sys
import threading
from types import FrameType
from typing import Any

import msgspec
from IPython.display import display

from ddpkernel.protocol.errors import NO_COLLECTIVES_IN_A_SUBSHELL, KernelError, UsageError
from ddpkernel.protocol.events import Display, Output, Relay, SubshellEnded, SubshellOutput
from ddpkernel.protocol.execute import Failure
from ddpkernel.protocol.subshells import Outcome, RunInSubshell, StopSubshell
from ddpkernel.rank import frames
from ddpkernel.rank.compat import cuda, modules
from ddpkernel.rank.ipython import tracebacks
from ddpkernel.rank.ipython.shell import RankShell
from ddpkernel.rank.output.event_writer import EventWriter
from ddpkernel.rank.output.routes import Routes


class Subshell:
    def __init__(self, shell: RankShell, event_writer: EventWriter, routes: Routes) -> None:
        self._shell, self._event_writer, self._routes = shell, event_writer, routes
        self._loop = asyncio.get_event_loop()
        self._running: dict[str, int] = {}  # each request's thread

    def start(self, request: RunInSubshell) -> None:
        frames.start_service_thread(frames.SUBSHELL, lambda: self._serve(request))

    def stop(self, request: StopSubshell) -> None:
        if thread := self._running.pop(request.token, None):
            raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
            raise_in(ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt))

    def _serve(self, request: RunInSubshell) -> None:
        send = self._event_writer.send

        def sink(event: Output | Relay) -> None:
            if isinstance(event, Relay):
                send(msgspec.structs.replace(event, parent=request.parent))
            else:
                send(SubshellOutput(request.token, event))

        cuda.prepare_thread(self._shell.own_variables["device"])
        self._shell.widgets.begin(request.token)
        try:
            self._running[request.token] = threading.get_ident()
            with self._routes.to(sink):
                outcome = Outcome(reply=self._answer(request))
            if request.code and (payload := self._shell.payload_manager.read_payload()):
                self._shell.payload_manager.clear_payload()
                outcome = Outcome(None, outcome.reply, payload)
        except BaseException as error:
            outcome = Outcome(self._describe(error))
        self._running.pop(request.token, None)
        send(SubshellEnded(request.token, msgspec.structs.asdict(outcome)))

    def _answer(self, request: RunInSubshell) -> dict[str, Any]:
        shell, message = self._shell, request.message
        if message and message.msg_type == "complete_request":
            return dict(shell.kernel.do_complete(**message.content))
        if message and message.msg_type == "inspect_request":
            return dict(shell.kernel.do_inspect(**message.content))
        if message and shell.interrupts.task:  # the cell may be awaiting this very message
            self._loop.call_soon_threadsafe(shell.handle_comm, message, request.parent)
            return {}
        asyncio.set_event_loop(self._loop)  # for a callback that puts off its work
        figures = _figures()
        sys.settrace(_refuse_parallel_forwards)
        try:
            if message:
                shell.handle_comm(message, request.parent)
            else:
                self._run(request)
        finally:
            sys.settrace(None)
            for number in sorted(_figures() - figures):  # the others are the cell's
                pyplot = sys.modules["matplotlib.pyplot"]
                display(pyplot.figure(number))
                pyplot.close(number)
        return dict(shell.user_expressions(request.user_expressions))

    def _run(self, request: RunInSubshell) -> None:
        file, typed = f"<subshell {request.count}>", request.code
        linecache.cache[file] = (len(typed), None, typed.splitlines(keepends=True), file)
        blank = typed[: len(typed) - len(typed.lstrip())].count("\n")
        code = "\n" * blank + self._shell.input_transformer_manager.transform_cell(typed)
        body = compile(code, file, "exec", ast.PyCF_ONLY_AST, dont_inherit=True).body  # type: ignore[attr-defined]
        last = body.pop() if body and isinstance(body[-1], ast.Expr) else None
        self._evaluate(ast.Module(body, []), file, "exec")
        value = self._evaluate(ast.Expression(last.value), file, "eval") if last else None
        if value is not None and request.show_result and not code.rstrip().endswith(";"):
            data, metadata = self._shell.display_formatter.format(value)
            if data:
                self._event_writer.emit(Display("execute_result", data, metadata))

    def _evaluate(self, tree: ast.Module | ast.Expression, file: str, mode: str) -> Any:
        code = compile(tree, file, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        value = eval(code, self._shell.user_global_ns, self._shell.user_ns)
        return asyncio.run(value) if code.co_flags & inspect.CO_COROUTINE else value

    def _describe(self, error: BaseException) -> Failure:
        tracebacks.hide_kernel_frames(error)
        failure = tracebacks.describe(error, False, lambda _: False)
        if isinstance(error, KernelError) or not error.__traceback__:
            return msgspec.structs.replace(failure, traceback=())
        shortened = tracebacks.shortened(error.__traceback__)[0]
        formatter = self._shell.InteractiveTB
        lines = formatter.structured_traceback(type(error), error, shortened, tb_offset=0)
        return msgspec.structs.replace(failure, traceback=tuple(lines))


def _figures() -> set[int]:
    numbers = getattr(sys.modules.get("matplotlib.pyplot"), "get_fignums", set)
    return set(numbers())


def _refuse_parallel_forwards(frame: FrameType, event: str, _: Any) -> None:
    # They would upset the running step before they came to a collective. A trace function sees
    # this thread alone, so training pays nothing for it.
    if modules.is_parallel_forward(frame.f_code):
        raise UsageError(f"This model's forward communicates. {NO_COLLECTIVES_IN_A_SUBSHELL}")
