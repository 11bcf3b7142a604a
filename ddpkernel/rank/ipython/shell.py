"""A rank's IPython: runs part of a cell under the front's numbering, and keeps errors to itself."""

import ast
import asyncio
import contextlib
import functools
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from ipykernel.compiler import XCachingCompiler
from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core.error import UsageError as MagicUsageError

from ddpkernel.boundary import contained
from ddpkernel.protocol.errors import KernelError
from ddpkernel.protocol.events import Relay
from ddpkernel.protocol.execute import CheckSyntax, Execute, Failure
from ddpkernel.rank import frames
from ddpkernel.rank.compat import modules
from ddpkernel.rank.environment import Environment
from ddpkernel.rank.interrupts import Interrupts
from ddpkernel.rank.ipython import tracebacks
from ddpkernel.rank.ipython.colab import is_in_colab
from ddpkernel.rank.ipython.debugger_skip import SkippedByDebuggers, call_past_debuggers
from ddpkernel.rank.loops.handlers import Loops
from ddpkernel.rank.output.widgets import Widgets
from ddpkernel.rank.saves.handlers import SaveHandlers

# Where IPython catches what a .py script, a module, or a cell of a notebook raises.
_RUN_SCRIPTS = ("safe_execfile", "safe_run_module", "run_code")
_SOURCE_FILE = re.compile(r"/[^\s\x1b\"]+\.py")


class CellCompiler(XCachingCompiler):  # type: ignore[misc]
    """Gives a cell the same file name on every rank, and the lines that the user typed."""

    cell: tuple[str, str] | None = None  # the file and text for the next code to be compiled

    loops: Loops | None = None

    def __call__(self, source: Any, filename: Any, symbol: str, **options: Any) -> Any:
        real = functools.partial(super().__call__, filename=filename, symbol=symbol, **options)
        if self.loops is None:
            return real(source)
        return call_past_debuggers(self.loops.compile, source, filename, real)

    def __init__(self) -> None:
        super().__init__()
        # Each cell's count by its file, by which tracebacks name it. IPython 7 keeps none.
        self.numbers: dict[str, int] = getattr(self, "_filename_map", {})

    def get_code_name(self, raw_code: str, code: str, number: int) -> str:
        return self.cell[0] if self.cell else str(super().get_code_name(raw_code, code, number))

    def cache(self, transformed_code: str, number: int = 0, raw_code: str | None = None) -> str:
        name: str = super().cache(self.cell[1] if self.cell else transformed_code, number, raw_code)
        self.cell, self.numbers[name] = None, number
        return name

    def naming_cells(self, text: str) -> str:
        """The text with each cell's file replaced by the name that IPython 8 gives it."""
        return _SOURCE_FILE.sub(
            lambda m: f"Cell In[{self.numbers[m[0]]}]" if m[0] in self.numbers else m[0], text
        )


class RankShell(ZMQInteractiveShell):  # type: ignore[misc]
    interrupts: Interrupts
    widgets: Widgets
    saves: SaveHandlers
    loops: Loops
    environment: Environment
    from_op: Callable[[str], bool]  # whether an error's text is that of a failed collective
    own_variables: dict[str, Any] = {}  # noqa: RUF012
    ast_node_interactivity: str
    after_statement: Callable[[], None]
    caught: Failure | None = None  # the first that an Output widget has shown and swallowed
    _request: Execute | None = None
    # Tracebacks shown during a cell. The one that fails it becomes the error, the rest are text.
    _shown: list[tuple[BaseException, Failure]] | None = None
    _nodes: list[ast.stmt] | None = None  # the statements that the cell has yet to run
    _fatal: BaseException | None = None
    _script_errors: list[BaseException] | None = None  # while %run runs

    def __repr__(self) -> str:
        """Libraries look for Colab in it, as huggingface_hub does before it asks for HF_TOKEN."""
        return f"<{type(self).__name__} of a rank{', under google.colab' * is_in_colab()}>"

    def init_instance_attrs(self) -> None:
        self.compiler_class = CellCompiler  # ipykernel 6 has no setting for it
        super().init_instance_attrs()

    async def run_part(self, request: Execute) -> tuple[BaseException, Failure] | None:
        if (
            request.first
            and request.lines[1] <= request.source.count("\n")
            and self._is_malformed(request)
        ):
            # As in one piece, a cell with a syntax error runs none of its lines.
            request = msgspec.structs.replace(
                request, lines=(request.lines[0], len(request.source))
            )
        self._number(request)
        frames.cell_files[request.file] = frames.cell_files.pop(request.file, None)
        self._request, self._shown, self._fatal, self.caught = request, [], None, None
        interactivity = self.ast_node_interactivity
        if not request.show_result:
            self.ast_node_interactivity = "none"
        try:
            with self._holding_back_post_events(request.more):
                error = await self._run(request) or self._fatal
        except BaseException as escaped:  # an interrupt, in one of IPython's own handlers
            error = escaped
        finally:
            if not request.show_result:
                self.ast_node_interactivity = interactivity
            shown, self._shown, self._request = self._shown, None, None
        for other, failure in shown:
            if other is not error:
                _print_traceback(failure)
        if error is None or self.saves.reached_first_step:
            return None
        known = (failure for other, failure in reversed(shown) if other is error)
        tracebacks.hide_kernel_frames(error)
        # IPython shows no traceback for quitting pdb, and none is wanted.
        unshown = self._describe(error)
        return error, next(known, msgspec.structs.replace(unshown, traceback=()))

    def check_syntax(self, request: CheckSyntax) -> list[Failure]:
        for source, lines in request.parts:
            try:
                flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # they show when it runs
                    start, code = self._transform_lines(source, lines)
                    compile("\n" * start + code, "this cell", "exec", flags, dont_inherit=True)
            except SyntaxError as error:
                shown = "".join(traceback.format_exception_only(error)[:-1]).splitlines()
                return [Failure(type(error).__name__, str(error), tuple(shown))]
        return []

    def _is_malformed(self, request: Execute) -> bool:
        try:
            self.compile.ast_parse(super().transform_cell(request.source))
        except SyntaxError:
            return True
        return False

    @contextlib.contextmanager
    def _holding_back_post_events(self, more: bool) -> Iterator[None]:
        # Or matplotlib would finish a figure in the middle of the cell.
        trigger = self.events.trigger

        def unless_more_follows(event: str, *args: Any) -> None:
            if not (more and event.startswith("post_") and self.last_execution_succeeded):
                trigger(event, *args)

        self.events.trigger = unless_more_follows
        try:
            yield
        finally:
            del self.events.trigger

    async def _run(self, request: Execute) -> BaseException | None:
        if comm := request.comm:
            self._request = None
            self.handle_comm(comm, request.parent)
            return None
        options: dict[str, Any] = {"store_history": request.store_history, "silent": request.silent}
        code = None
        if "await" in request.source or "async" in request.source:
            with contained:  # run_cell will report it
                code = self._transform_part(request)
        if code is None or not self.should_run_async(request.typed, transformed_cell=code):
            result = self.run_cell(request.typed, **options)
        else:
            self._request, result = None, None
            running = self.run_cell_async(request.typed, transformed_cell=code, **options)
            self.interrupts.task = asyncio.ensure_future(running)
            try:
                result = await self.interrupts.task
            finally:
                self.interrupts.task = None
                self.events.trigger("post_execute")
                if not request.silent:
                    self.events.trigger("post_run_cell", result)
        error: BaseException | None = result.error_before_exec or result.error_in_exec
        return error

    def handle_comm(self, comm: Relay, parent: dict[str, Any]) -> None:
        message = {"header": parent, "content": comm.content, "metadata": comm.metadata}
        buffers = [memoryview(buffer) for buffer in comm.buffers]
        self.kernel.shell_handlers[comm.msg_type](None, None, {**message, "buffers": buffers})

    def _number(self, request: Execute) -> None:
        """Keeps In[n] true on a rank that sat out some cells."""
        self.execution_count = request.count
        history: Any = self.history_manager
        for inputs in (history.input_hist_parsed, history.input_hist_raw):
            inputs += [""] * (request.count - len(inputs))

    def transform_cell(self, raw_cell: str) -> str:
        if frames.in_subshell():
            return str(super().transform_cell(raw_cell))
        request, self._request = self._request, None  # magics transform code of their own
        return self._transform_part(request) if request else str(super().transform_cell(raw_cell))

    def _transform_lines(self, source: str, part: tuple[int, int]) -> tuple[int, str]:
        """The first line of the part that is not blank, and the part from there as Python."""
        lines, (start, stop) = source.split("\n"), part
        while start < stop - 1 and not lines[start].strip():
            start += 1  # IPython would drop these, and shift every line number
        return start, str(super().transform_cell("\n".join(lines[start:stop])))

    def _transform_part(self, request: Execute) -> str:
        lines, stop = request.source.split("\n"), request.lines[1]
        start, code = self._transform_lines(request.source, request.lines)
        text = "\n".join([*lines[:start], code.removesuffix("\n"), *lines[stop:]])
        compiler: Any = self.compile
        compiler.cell = (request.file, text)
        return "\n" * start + code

    async def run_ast_nodes(self, nodelist: list[ast.stmt], *args: Any, **kwargs: Any) -> Any:
        if self._nodes is not None or self._shown is None:  # a magic's own cell, or a thread's
            return await super().run_ast_nodes(nodelist, *args, **kwargs)
        nodelist = self.loops.chosen(self.saves.chosen(nodelist))
        self._nodes = list(nodelist)
        try:
            return await super().run_ast_nodes(nodelist, *args, **kwargs)
        finally:
            self._nodes = None

    async def run_code(self, code_obj: Any, result: Any = None, *, async_: bool = False) -> bool:
        if not (nodes := self._nodes):
            return await self._run_statement(code_obj, result, async_)
        self.environment.note_statement(code_obj)
        call_past_debuggers(self.loops.before_statement, code_obj)
        self._nodes = []  # for whatever the statement runs in its turn
        try:
            with SkippedByDebuggers(self.saves.statement(nodes.pop(0), code_obj)) as running:
                failed = running.failed = await self._run_statement(code_obj, result, async_)
        finally:
            self._nodes = nodes
        if failed:
            self.interrupts.drop_pending()
        return failed

    async def _run_statement(self, code_obj: Any, result: Any, async_: bool) -> bool:
        try:
            self.interrupts.raise_pending()
            if await super().run_code(code_obj, result, async_=async_):
                return True
            self.after_statement()
        except (KeyboardInterrupt, Warning) as error:
            if result is not None:
                result.error_in_exec = error
            self.showtraceback()
            return True
        return False

    def showtraceback(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        error = exc_tuple[1] if exc_tuple else sys.exc_info()[1]
        if error is None:  # %tb
            super().showtraceback(exc_tuple, *args, **kwargs)
            return
        if self.saves.reached_first_step:
            return
        if self._script_errors is not None and sys._getframe(1).f_code.co_name in _RUN_SCRIPTS:
            self._script_errors.append(tracebacks.from_the_script(error))
            return
        tracebacks.hide_kernel_frames(error)
        exc_tuple = (type(error), error, error.__traceback__)
        if not self._shown:  # a repair reads the frames of this cell's errors
            tracebacks.let_go_of_previous(error)
        sys.last_type, sys.last_value, sys.last_traceback = exc_tuple
        vars(sys)["last_exc"] = error
        failure = self._describe(error)
        if isinstance(error, KernelError | MagicUsageError) or not error.__traceback__:
            self._record(error, msgspec.structs.replace(failure, traceback=()))
        elif failure.halted:
            self._record(error, failure)
        elif tracebacks.is_for_python_to_format(error, failure):
            lines = "".join(traceback.format_exception(error)).splitlines()
            self._record(error, msgspec.structs.replace(failure, traceback=tuple(lines)))
        else:
            self._described = failure
            shortened, self._omission = tracebacks.shortened(error.__traceback__)
            super().showtraceback((*exc_tuple[:2], shortened), *args, **kwargs)
            sys.last_traceback = error.__traceback__

    _described: Failure | None = None  # from before the slow formatting, so that its time is true
    _omission: tuple[str, ...] = ()

    def _showtraceback(self, etype: Any, evalue: Any, stb: list[str]) -> None:
        failure, self._described = self._described, None
        if not hasattr(self.compile, "format_code_name"):
            stb = [*map(self.compile.naming_cells, stb)]
        lines = (*stb, *self._omission) if failure else tuple(stb)
        failure = failure or tracebacks.describe(evalue, False, self.from_op)
        self._record(evalue, msgspec.structs.replace(failure, traceback=lines))

    def _describe(self, error: BaseException) -> Failure:
        return tracebacks.describe(error, self.interrupts.halted, self.from_op)

    def _record(self, error: BaseException, failure: Failure) -> None:
        if self._shown is None or frames.in_subshell():
            _print_traceback(failure)
            return
        if self.widgets.capturing:
            if not (failure.halted or (failure.op_failed and self.interrupts.halted)):
                _print_traceback(failure)
            if not frames.in_user_thread():
                self.caught = self.caught or msgspec.structs.replace(failure, traceback=())
            return
        self._shown.append((error, failure))
        if getattr(self.displayhook, "msg", None) is not None:
            self._fatal = error  # the result's repr raised

    def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> Any:
        """%run shows a script's error and returns. Here it raises, so that the cell fails."""
        if magic_name != "run" or self._shown is None or frames.in_subshell():
            return super().run_line_magic(magic_name, line, _stack_depth + 1)
        outer, self._script_errors = self._script_errors, []
        try:
            result = super().run_line_magic(magic_name, line, _stack_depth + 1)
        finally:
            errors, self._script_errors = self._script_errors, outer
        if errors:
            raise errors[-1]
        return result

    def init_magics(self) -> None:
        super().init_magics()
        # These show an error and return, the last two in IPython 7.
        for kind, name in (("cell", "capture"), ("cell", "time"), ("line", "time")):
            failing = self._failing_with_training(self.find_magic(name, kind))
            self.register_magic_function(failing, kind, name)

    def _failing_with_training(self, real: Any) -> Any:
        @functools.wraps(real)
        def magic(*args: Any, **kwargs: Any) -> Any:
            shown = [] if self._shown is None or frames.in_subshell() else self._shown
            before = len(shown)
            result = real(*args, **kwargs)
            if shown[before:] and self.loops.is_training:
                raise shown[-1][0]
            return result

        return magic

    def safe_execfile(self, *args: Any, **kwargs: Any) -> None:
        """So that a script goes through our compiler, which passes on no `__future__` to it."""
        super().safe_execfile(*args, **{**kwargs, "shell_futures": True})

    def define_own_variables(self) -> None:
        # Again after %reset or del, but never over a value of the user's.
        missing = {k: v for k, v in self.own_variables.items() if k not in self.user_ns}
        self.push(missing, interactive=False)

    def reset(self, *args: Any, **kwargs: Any) -> None:
        # torch.compile deletes globals of its own when their code is collected, which IPython's
        # loop doesn't expect. So nothing is collected during it, and their names stay.
        held, compiled = dict(self.user_ns), modules.names_of_compiled_code(self.user_ns)
        super().reset(*args, **kwargs)
        self.user_ns.update(dict.fromkeys(compiled))
        held.clear()
        self.define_own_variables()

    def init_prompts(self) -> None:
        """Lightning refuses strategy="ddp" if sys.ps1 exists."""

    def ask_exit(self) -> None:
        """exit() ends the cell, as sys.exit() does, and not the rank."""
        raise SystemExit

    def _update_code_co_name(self, code: Any) -> Any:
        """IPython 7 renames a cell's frame, after which debuggers don't know it for a module's."""
        return code

    def _tee(self, channel: str) -> Any:
        """IPython would keep a copy of everything that is ever printed."""
        return contextlib.nullcontext()

    def _format_exception_for_storage(self, exception: BaseException, *args: Any) -> dict[str, Any]:
        """IPython would format every traceback a second time, while other ranks wait."""
        return {"ename": type(exception).__name__, "evalue": "", "traceback": []}


# Rich and others look for a notebook by this name.
RankShell.__name__ = ZMQInteractiveShell.__name__


def _print_traceback(failure: Failure) -> None:
    lines = failure.traceback or (f"{failure.ename}: {failure.evalue}",)
    print("\n".join(lines), file=sys.stderr)
