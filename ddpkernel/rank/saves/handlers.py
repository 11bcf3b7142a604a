"""Serves the front's requests about saves, and follows cells so that it can."""

import ast
import contextlib
import importlib
import pathlib
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec.structs import replace

from ddpkernel.protocol import saves
from ddpkernel.protocol.errors import SaveError
from ddpkernel.protocol.events import Mark, Ran, RankEvent, Warned
from ddpkernel.protocol.execute import Execute
from ddpkernel.protocol.hosts import RankSpec
from ddpkernel.protocol.journal import Position, RandomStates
from ddpkernel.rank.recovery import RankRecovery
from ddpkernel.rank.saves import paths, randomness, values
from ddpkernel.rank.saves.automatic import Automatic, Earlier
from ddpkernel.rank.saves.file_guard import FileGuard
from ddpkernel.rank.saves.staging import Staged, Stager
from ddpkernel.rank.saves.statements import Running, Statements, holders_of_state, used_names

if TYPE_CHECKING:
    from ddpkernel.rank.saves.loading import Load
    from ddpkernel.rank.saves.writing import Writing

_UNCLAIMED_SECONDS = 5.0


class FirstStep(BaseException):
    """Ends a replayed statement. It is no Exception, so that a loop's own handlers let it pass."""


class SaveHandlers:
    def __init__(
        self,
        namespace: dict[str, Any],
        recovery: RankRecovery,
        spec: RankSpec,
        emit: Callable[[RankEvent], None],
    ) -> None:
        self._namespace, self._recovery, self._spec, self._emit = namespace, recovery, spec, emit
        self._stager = Stager(
            namespace, spec, recovery.training, lambda: bool(self._token and recovery.steps.begun)
        )
        self.weights = self._stager.weights
        self._statements = Statements(namespace, self._stager.device, self._emit_ran)
        self.automatic = Automatic(recovery.steps, self._stager, self._stage_automatically)
        self._writing: Writing | None = None
        self._load: Load | None = None
        self._guard: FileGuard | None = None
        self._saved: dict[str, Any] = {}  # the rank's file in the save that a replay leads to
        self._token, self._had_a_gpu = "", True
        self._replayed: dict[Position, RandomStates] | None = None
        self._at_start: Staged | None = None  # what a forward changes, from before the first
        self.reached_first_step = False  # in a replay
        recovery.steps.listeners.append(self)

    # A running cell

    def begin_cell(self, request: Execute) -> None:
        self._token, self.reached_first_step = request.token, False
        self._had_a_gpu = not self._recovery.health.error()
        self._replayed = dict(request.replay.random) if request.replay else None
        self.automatic.begin(request.token, request.save_every)
        if request.save_every is not None:
            self._import("writing")
        if self._guard:
            self._guard.untrained = request.replay is not None and request.replay.role != "setup"
        if request.replay and request.replay.role == "derived":
            self._set_saved_values()

    def end_cell(self, finished: bool) -> None:
        self.automatic.end(finished)
        self._token, self._at_start, self._replayed = "", None, None

    def chosen(self, nodes: list[ast.stmt]) -> list[ast.stmt]:
        replayed = self._replayed
        return [n for n in nodes if replayed is None or (n.lineno, n.col_offset) in replayed]

    @contextlib.contextmanager
    def statement(self, node: ast.stmt, code: types.CodeType) -> Iterator[Running | None]:
        if self._replayed is not None:
            states = self._replayed.get((node.lineno, node.col_offset), {})
            randomness.set_default_states(self._stager.device, states)
            yield None
            return
        if self.automatic.every is not None and not self._recovery.steps.begun:
            self._note_start(code)
        with self._statements.watching(node, code) as running:
            yield running

    def step_begins(self, optimizer: Any) -> None:
        if self._replayed is not None:
            self._cut()
        self._statements.step_begins(optimizer)
        if self.automatic.every is not None and not self._recovery.steps.begun:
            self._stage_automatically("first", 0, {})
        self.automatic.step_begins(optimizer)

    def step_ends(self, optimizer: Any) -> None:
        if self.automatic.every is not None:
            self.automatic.step_ends(optimizer)

    def _emit_ran(self, ran: Ran) -> None:
        queued = self._had_a_gpu and self._recovery.health.is_behind()
        self._emit(replace(ran, issued=self._recovery.op_log.issued, queued=queued))

    def _cut(self) -> NoReturn:
        self.reached_first_step = True
        raise FirstStep

    def _note_start(self, code: types.CodeType) -> None:
        """The save before a cell's first step is staged at that step, after a forward."""
        self._at_start = None
        with contextlib.suppress(Exception):
            if used_names(code, self._namespace)[0] & holders_of_state(self._namespace):
                start = self._gather()
                start.entries = {key: start.entries[key] for key in start.buffers}
                start.copy_to_host()
                self._at_start = start

    def _stage_automatically(self, kind: saves.Kind, begun: int, earlier: Earlier) -> None:
        self._await_last_save()
        start, self._at_start = self._at_start, None
        try:
            staged = self._gather()
            staged.own.update(earlier)
            if kind == "first" and start and start.is_of_the_same_objects(staged):
                staged.entries.update(start.entries)
                staged.own = start.own
            staged.copy_to_host()
            # The copy may have waited for an abort, and then read what that left.
            if self._recovery.groups.nccl_was_aborted():
                return
        except Exception as error:
            self._emit(
                Warned("UserWarning", f"An automatic save failed, and training goes on: {error}")
            )
        else:
            self._hold(f"{kind} {begun} {self._token}", staged)
            self._emit(Mark("staged", f"{kind} {begun} {self._token}"))

    def _await_last_save(self) -> None:
        # So that there is never more than one copy in memory.
        if writing := self._writing:
            waited = 0.0
            while not writing.dropped.wait(0.05) and (
                writing.claimed or waited < _UNCLAIMED_SECONDS
            ):
                waited += 0.05
            self.drop(saves.DropSave(writing.label))

    # Saving

    def _import(self, name: str) -> Any:
        """Torch's checkpointing takes a second to import, so only those who save pay for it."""
        states = randomness.default_states(self._stager.device)
        module = importlib.import_module(f"ddpkernel.rank.saves.{name}")
        randomness.set_default_states(self._stager.device, states)
        return module

    def _gather(self) -> Staged:
        self._refuse_if_lost()
        changes = self._statements.changes()
        staged = self._stager.tensors(changes)
        staged.own |= self._stager.values(changes) | self._stager.randomness(
            self._stager.generators()
        )
        staged.left_out += map(paths.text, staged.own.pop("left out"))
        return staged

    def _refuse_if_lost(self) -> None:
        if error := self._recovery.health.error():
            raise SaveError(f"all that was on the GPU is lost ({error}).")

    def _hold(self, label: str, staged: Staged) -> None:
        self._writing = self._import("writing").Writing(
            label, staged, self._spec.rank, self._stager.device
        )

    def survey(self, _: saves.Survey) -> saves.Inventory:
        self._refuse_if_lost()
        return self._stager.tensors({}).inventory(digests=False)

    def stage(self, request: saves.Stage) -> None:
        self.drop(saves.DropSave())
        staged = self._gather()
        if request.copy:
            staged.copy_to_host()
        self._hold(request.label, staged)

    def writing(self, label: str) -> "Writing":
        if (writing := self._writing) is None or writing.label != label:
            raise SaveError("it had trained on before the other ranks came to the same step.")
        return writing

    def drop(self, request: saves.DropSave) -> None:
        if (writing := self._writing) and request.label in ("", writing.label):
            self._writing = None
            writing.dropped.set()
        if not request.label:
            self._load = None

    # Loading

    def prepare_load(self, request: saves.PrepareLoad) -> None:
        where = pathlib.Path(request.directory)
        load = self._import("loading").Load(self._namespace, self._spec, where, request.manifest)
        load.prepare(self._stager.weights(), self._statements.changes())
        self._load = load

    def commit_load(self, request: saves.CommitLoad) -> list[str]:
        load, self._load = self._load, None
        assert load is not None
        self._recovery.training.before_load(untrained=not load.step)
        missing = load.commit(request.replayed)
        self._recovery.training.optimizers.last_step = load.step
        self._statements.adopt(
            load.changes, holders_of_state(self._namespace) if load.step else set()
        )
        return missing

    def begin_replay(self, request: saves.BeginReplay) -> None:
        self._guard, where = FileGuard(), pathlib.Path(request.directory)
        if request.manifest:
            self._saved = self._import("loading").read_own(where, request.manifest, self._spec.rank)
        self._set_saved_values()

    def _set_saved_values(self) -> None:
        # For statements that use what the replay cuts short or leaves out.
        for path, (in_place, _) in self._saved.get("changes", {}).items():
            with contextlib.suppress(Exception):  # the load sets it again, or names it
                value = values.unpack(self._saved["values"][path], self._stager.device)
                values.restore(self._namespace, path, value, in_place)

    def end_replay(self, _: saves.EndReplay) -> list[str]:
        guard, self._guard, self._saved = self._guard, None, {}
        if guard is None:
            return []
        guard.close()
        return list(guard.kept)
