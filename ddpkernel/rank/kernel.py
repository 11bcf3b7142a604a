"""The kernel inside a rank's engine: serves the front's requests."""

import contextlib
import inspect
import linecache
import logging
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from ipyparallel.engine.kernel import IPythonParallelKernel
from traitlets import Type

from ddpkernel.boundary import contained
from ddpkernel.protocol import insights, requests, saves
from ddpkernel.protocol.continuing import GetStanding, Settle
from ddpkernel.protocol.copy import Allocate, Chunk, Dump, Load
from ddpkernel.protocol.debug import Answer, Dap, Explore, FindBlocker, Stacks
from ddpkernel.protocol.errors import KernelError
from ddpkernel.protocol.events import Mark, Warned, pack
from ddpkernel.protocol.execute import CheckSyntax, Execute, Executed, Failure, RunStartup
from ddpkernel.protocol.hosts import Descriptors, RankSpec
from ddpkernel.protocol.repair import CheckGroups, DropChannels, GetSnapshot, Halt, RepairGroups
from ddpkernel.protocol.subshells import RunInSubshell, StopSubshell
from ddpkernel.protocol.training import (
    GetTrainingState,
    MeetAt,
    ResetModels,
    StepWithout,
    TrainingState,
)
from ddpkernel.rank import frames
from ddpkernel.rank.compat import cuda, support
from ddpkernel.rank.copy.handlers import CopyHandlers
from ddpkernel.rank.debug.debugpy_session import Debugger
from ddpkernel.rank.debug.pdb_and_input import RankPdb, RankPrompts
from ddpkernel.rank.debug.variables import Explorer
from ddpkernel.rank.environment import Environment
from ddpkernel.rank.inspect.compare import Comparison
from ddpkernel.rank.inspect.profile import Profiler
from ddpkernel.rank.inspect.training_state import weights_sample
from ddpkernel.rank.interrupts import Interrupts
from ddpkernel.rank.ipython import colab
from ddpkernel.rank.ipython.class_sources import find_classes_in_cells
from ddpkernel.rank.ipython.last_error import LastError
from ddpkernel.rank.ipython.launchers import Launchers
from ddpkernel.rank.ipython.magics import register_magics
from ddpkernel.rank.ipython.shell import RankShell
from ddpkernel.rank.ipython.shell_and_timeit import ShellAndTimeit
from ddpkernel.rank.ipython.spawn_pickling import send_definitions_by_value
from ddpkernel.rank.ipython.subshell import Subshell
from ddpkernel.rank.loops.handlers import Loops
from ddpkernel.rank.output.event_writer import EventWriter
from ddpkernel.rank.output.iopub import divert_iopub
from ddpkernel.rank.output.routes import Routes
from ddpkernel.rank.output.streams import capture_streams, restore_streams
from ddpkernel.rank.output.warning_capture import WarningCapture
from ddpkernel.rank.output.widgets import Widgets
from ddpkernel.rank.parts import Parts
from ddpkernel.rank.saves.handlers import SaveHandlers
from ddpkernel.rank.state import randomness
from ddpkernel.rank.training import parameter_names
from ddpkernel.rank.training.gpu_memory import memory_use
from ddpkernel.rank.watch.progress import Progress
from ddpkernel.rank.watch.reporter import Reporter
from ddpkernel.rank.watch.watcher import Watcher


class _NoDebugger:
    """ipykernel's own can't work in an engine."""

    def __init__(self, *args: Any) -> None:
        pass


class RankKernel(IPythonParallelKernel):  # type: ignore[misc]
    shell_class = Type(RankShell)
    debugger_class = Type(_NoDebugger)

    def become(self, spec: RankSpec, descriptors: Descriptors) -> None:
        self.session.pack = pack
        self.log.setLevel(logging.ERROR)
        self._event_writer = EventWriter(descriptors)
        self._interrupts = Interrupts()
        self._interrupts.install()
        namespace, emit = self.shell.user_ns, self._event_writer.emit
        parts = self._parts = Parts(spec, descriptors, self._interrupts, namespace)
        op_log, steps, training = parts.op_log, parts.steps, parts.training
        self._copy = CopyHandlers(namespace, training.ddp, spec)
        self._loops = Loops(namespace, steps, op_log, training, self._warn)
        randomness.use_device(parts.groups.device)
        self.shell.loops = self.shell.compile.loops = self._loops
        self._saves = self.shell.saves = SaveHandlers(
            self.shell, spec, self._loops, steps, training, op_log, parts.groups, parts.health, emit
        )
        self._environment = self.shell.environment = Environment(spec)
        reporter = Reporter(spec, emit, self._describe_line)
        progress = Progress(
            namespace, steps, op_log, self._loops.tracker, reporter, self._saves.no_settings
        )
        self._watcher = Watcher(namespace, steps, training.ddp, reporter, progress)
        self._saves.effects.on_open = self._watcher.files.opens
        steps.listeners = (self._loops, self._saves, self._watcher)
        capture_streams(self._event_writer)
        self._streams = (sys.stdout, sys.stderr)
        self.shell.interrupts = self._interrupts
        self.shell.from_op = op_log.came_from_an_operation
        self.shell.after_statement = WarningCapture(
            self._event_writer, self._describe_line
        ).raise_pending
        self._debugger = Debugger(self._interrupts, self._push)
        self._prompts = RankPrompts(self._event_writer, self._debugger)
        self.shell.InteractiveTB.debugger_cls = RankPdb
        register_magics(self.shell, self._load_in_a_block)
        self._running_file = ""
        self._last_error = LastError(
            self.shell, parts.groups.device, self._warn, self._loops.release
        )
        comparison = Comparison(namespace, parts.intercept, self._interrupts)
        self._profiler = Profiler(spec.rank, parts.groups.device)
        self._widgets = self.shell.widgets = Widgets(self._interrupts, self._event_writer.diverting)
        routes = self._routes = Routes(self._event_writer)
        self._event_writer.divert = lambda event: self._widgets.capture(event) or routes.take(event)
        subshell = Subshell(self.shell, self._event_writer, routes)
        divert_iopub(self, self._event_writer, self._widgets)
        self._shell_and_timeit = ShellAndTimeit(
            op_log, parts.rendezvous, spec.local_rank, self._environment
        )
        self._launchers = Launchers(spec, parts.rendezvous, self._environment)
        send_definitions_by_value()
        find_classes_in_cells()
        self.shell.own_variables = {
            "rank": spec.rank,
            "local_rank": spec.local_rank,
            "world_size": spec.world_size,
            "device": parts.groups.device,
        }
        self.shell.define_own_variables()
        self._notices = [spec.notice] if spec.notice else []
        self._notices += support.missing(thorough=False)
        if colab.is_in_colab():
            colab.act_as_colab(self.shell, self._prompts.ask, self._saves.stager.process.passwords)
        saver = self._saves.saver
        for kind, handler in (
            (Execute, self._execute),
            (CheckSyntax, self.shell.check_syntax),
            (CheckGroups, lambda _: parts.repair.check_groups()),
            (RepairGroups, self._muted_and_haltable(parts.repair.repair_groups)),
            (GetTrainingState, self._muted_and_haltable(self._training_state)),
            (ResetModels, self._muted_and_haltable(training.models.reset)),
            (Settle, self._muted_and_haltable(self._loops.settle)),
            (GetStanding, self._muted_and_haltable(self._loops.standing)),
            (MeetAt, parts.meet_at),
            (StepWithout, parts.gate.step_without),
            (RunInSubshell, subshell.start),
            (StopSubshell, subshell.stop),
            (RunStartup, self._muted_and_haltable(self._run_startup)),
            (DropChannels, parts.snapshots.drop_channels),
            (Dump, self._copy.dump),
            (Allocate, self._copy.allocate),
            (Chunk, self._copy.chunk),
            (Load, self._copy.load),
            (saves.Survey, self._muted_and_haltable(saver.survey)),
            (saves.Stage, saver.stage),
            (saves.TakeInventory, lambda r: saver.writing(r.label).take_inventory(r.directory)),
            (saves.WriteSave, lambda r: saver.writing(r.label).write(r.pieces)),
            (saves.FinishSave, lambda r: saver.writing(r.label).finish(r)),
            (saves.PollSave, lambda r: saver.writing(r.label).poll()),
            (saves.DropSave, self._saves.drop),
            (saves.PrepareLoad, self._saves.prepare_load),
            (saves.CommitLoad, self._saves.commit_load),
            (saves.BeginReplay, self._saves.begin_replay),
            (saves.RestoreValues, self._muted_and_haltable(self._saves.restore_values)),
            (saves.FinishRestore, self._muted_and_haltable(self._saves.finish_restore)),
            (saves.EndReplay, self._saves.end_replay),
            (GetSnapshot, lambda request: parts.snapshots.take(request.deep)),
            (insights.Fingerprint, comparison.fingerprint),
            (insights.Piece, comparison.piece),
            (insights.Release, lambda _: comparison.release()),
            (insights.StartProfile, self._start_profile),
            (insights.StopProfile, self._stop_profile),
            (insights.AskUsage, lambda _: cuda.memory(parts.groups.device)),
            (insights.AskTime, lambda _: time.time_ns()),
            (Halt, self._halt),
            (Answer, self._prompts.answer),
            (Dap, lambda request: self._debugger.send(request.message)),
            (Explore, Explorer().answer),
            (Stacks, lambda _: frames.python_stacks()),
            (FindBlocker, lambda _: parts.snapshots.blockers.find()),
        ):
            handlers = self.control_handlers if kind in requests.ON_CONTROL else self.shell_handlers
            handlers[requests.message_type(kind)] = self._serve(kind, handler)

    def weights_sample(self) -> str:
        """`ddpkernel run --same` evaluates this after each cell."""
        return weights_sample(self.shell.user_ns, self._saves.stager.weights())

    def announce(self) -> None:
        frames.note_service_threads()
        self._environment.changes()  # those of IPython's start-up files
        self._saves.stager.process.note_start()
        self._event_writer.emit(Mark("ready"))

    def pre_handler_hook(self) -> None:
        """The handler is put back after each request, in case a cell has changed it."""

    def post_handler_hook(self) -> None:
        self._interrupts.install()

    def _publish_status(self, *args: Any, **kwargs: Any) -> None:
        """The front keeps the status."""

    def _serve(self, kind: Any, handler: Callable[..., Any]) -> Callable[..., Any]:
        reply_type = requests.message_type(kind).replace("_request", "_reply")

        async def serve(stream: Any, identities: Any, message: dict[str, Any]) -> None:
            buffers = []
            try:
                result = handler(
                    msgspec.convert(message["content"], kind, str_keys=True), *message["buffers"]
                )
                result = await result if inspect.isawaitable(result) else result
                if isinstance(result, memoryview):
                    result, buffers = None, [result]
                content: dict[str, Any] = {"result": msgspec.Raw(pack(result))}
            except BaseException as error:
                ours = isinstance(error, KernelError)
                text = str(error) if ours else "".join(traceback.format_exception_only(error))
                content = {"error": text.strip()}
            self.session.send(stream, reply_type, content, message, identities, buffers)

        return serve

    async def _execute(self, request: Execute) -> Executed:
        self._event_writer.flush_descriptors()
        self._event_writer.emit(Mark("begin", request.token))
        if request.replay:
            self._event_writer.emit(Mark("mute"))
        while self._notices and not (request.silent or request.hidden or request.replay):
            self._warn(self._notices.pop(0))
        gpu_error = self._parts.health.error()
        started, self._running_file = time.perf_counter(), request.file
        self._profiler.note_time()
        with self._interrupts.serving(request.token):
            self._parts.begin_cell(request)
            self.shell.define_own_variables()
            self._forward_input(request.allow_stdin)
            self.set_parent(self._parent_ident["shell"], {"header": request.parent, "content": {}})
            if request.exit_code is not None:
                self.shell.user_ns["_exit_code"] = request.exit_code
            self._widgets.begin(request.token)
            self._shell_and_timeit.begin(request)
            self._launchers.begin(request)
            self._prompts.begin(request)
            self._loops.begin_cell(request)
            self._saves.begin_cell(request)
            self._watcher.begin_cell(request.watch, request.reports_progress)
            if not gpu_error:  # freeing a tensor there could end the process
                self._last_error.begin_cell(request)
            failed = None
            try:
                with self._surroundings(request), self._debugger.cell(request.traced):
                    failed = await self.shell.run_part(request)
            finally:
                outran_stop = self._parts.steps.end()
                self._last_error.end_cell()
                places = self._loops.end_cell(failed)
                new_error = "" if gpu_error else self._parts.health.error()
                finished = not (failed or self._interrupts.halted or new_error)
                self._watcher.end_cell(finished)
                self._saves.end_cell()
                self._parts.end_cell(finished)
                self._prompts.end()
                self._restore_input()
        seconds = time.perf_counter() - started
        self._profiler.note_time()
        if failed:
            self._parts.training.note_failure(frames.passed_by(failed[0]))
        expressions = {} if failed else self.shell.user_expressions(request.user_expressions)
        payload = self.shell.payload_manager.read_payload()
        self.shell.payload_manager.clear_payload()
        restore_streams(self._streams)
        self._event_writer.flush_descriptors()
        self._event_writer.emit(Mark("end", request.token))
        failure = failed[1] if failed else None
        if failed and failure:
            names = parameter_names.explain(failed[0], self._parts.training.ddp.models())
            kept = (
                () if gpu_error or new_error or request.replay else self._last_error.note(failed[0])
            )
            failure = msgspec.structs.replace(
                failure, traceback=failure.traceback + names, kept=kept
            )
        elif new_error:  # no call of the cell's own came late enough to hear of it
            failure = Failure("AcceleratorError", new_error, time=time.time())
        status = self.shell.user_ns.get("_exit_code")
        status = status if type(status) is int else None
        return Executed(
            self._parts.snapshots.take(),
            seconds,
            failure,
            payload,
            expressions,
            status,
            self._parts.steps.begun,
            self._parts.steps.seconds,
            outran_stop,
            self._environment.changes(),
            self._environment.has_torch,
            self.shell.caught,
            time.time(),
            places,
            self._loops.is_training,
            self._loops.layouts,
            self._loops.caught_errors,
        )

    @contextlib.contextmanager
    def _surroundings(self, request: Execute) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if request.for_the_host:
                command = "\n".join(request.source.split("\n")[slice(*request.lines)])
                stack.enter_context(self._environment.as_in_a_terminal(command))
            if request.hidden:
                stack.enter_context(self._routes.past_the_cell(request))
            yield

    def _warn(self, text: str) -> None:
        self._event_writer.emit(Warned("UserWarning", text))

    def _training_state(self, request: GetTrainingState) -> TrainingState:
        state, device = self._parts.training_state(request), self._parts.groups.device
        if request.memory and device.type != "cpu":
            with contained:  # then nothing is said of it
                use = memory_use(self.shell.user_ns, self._last_error.locals(), device)
                return msgspec.structs.replace(state, memory=use)
        return state

    def _run_startup(self, request: RunStartup) -> None:
        for code in request.codes:
            self.shell.run_cell(code, silent=True)

    @contextlib.contextmanager
    def _muted(self) -> Iterator[None]:
        """What torch prints for the kernel's own work is no cell's output."""
        self._event_writer.emit(Mark("mute"))
        try:
            yield
        finally:
            self._event_writer.flush_descriptors()
            self._event_writer.emit(Mark("unmute"))

    def _muted_and_haltable(self, handler: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def serve(request: Any) -> Any:
            with self._muted(), self._interrupts.serving(request.token):
                return handler(request)

        return serve

    def _start_profile(self, request: insights.StartProfile) -> None:
        with self._muted():
            self._profiler.start()

    def _stop_profile(self, request: insights.StopProfile) -> insights.Profile:
        with self._muted():
            profile, trace = self._profiler.stop(request.origin_ns)
        self._copy.offer(trace)
        return profile

    def _halt(self, request: Halt) -> None:
        self._parts.halting.halt(request.token)
        self._debugger.resume()

    def do_inspect(self, code: str, cursor_pos: int, *args: Any, **options: Any) -> Any:
        reply = super().do_inspect(code, cursor_pos, *args, **options)
        if colab.is_in_colab() and reply["found"]:
            reply["data"]["application/json"] = colab.inspection(self.shell, code, cursor_pos)
        return reply

    def _load_in_a_block(self, line: str) -> None:
        self._watcher.note_load()
        self._saves.load_now(self._prompts.ask(line, False, is_a_load=True))

    def _input_request(self, prompt: str, ident: Any, parent: Any, password: bool = False) -> str:
        answer = self._prompts.ask(prompt, password)
        self._saves.prompted(answer, password)
        return answer

    def _push(self, content: dict[str, Any]) -> None:
        # From any thread, to whoever sent the last control request: the front.
        stream, ident = self.control_stream, self._parent_ident["control"]
        stream.io_loop.add_callback(self.session.send, stream, requests.PUSH, content, ident=ident)

    def _describe_line(self, file: str, line: int) -> str:
        """The running cell goes unnamed, so that its output is the same whatever its number."""
        place, code = f"line {line}", linecache.getline(file, line).strip()
        if file != self._running_file:
            number = self.shell.compile.numbers.get(file)
            place = f"{file}, {place}" if number is None else f"cell {number}, {place}"
        is_typed = code and not code.startswith("get_ipython().")  # what a magic is turned into
        return f"{place}: {code}" if is_typed else place
