"""Serves the front's requests about saves, and follows cells so that it can."""

import ast
import contextlib
import gc
import pathlib
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec
from msgspec.structs import replace

from ddpkernel.protocol import saves
from ddpkernel.protocol.errors import SaveError
from ddpkernel.protocol.events import Ran, RankEvent
from ddpkernel.protocol.execute import Execute
from ddpkernel.protocol.hosts import RankSpec
from ddpkernel.protocol.journal import Replay
from ddpkernel.rank import frames
from ddpkernel.rank.collectives.groups import Groups
from ddpkernel.rank.collectives.op_log import OpLog
from ddpkernel.rank.compat import cuda
from ddpkernel.rank.loops.handlers import Loops
from ddpkernel.rank.saves.automatic import Automatic
from ddpkernel.rank.saves.file_guard import FileGuard
from ddpkernel.rank.saves.restoring import Restore
from ddpkernel.rank.saves.saver import Saver, imported
from ddpkernel.rank.saves.staging import Stager
from ddpkernel.rank.saves.storage import Storage
from ddpkernel.rank.state import function_locals, randomness
from ddpkernel.rank.statements import effects, uses
from ddpkernel.rank.statements.facts import Running, Statements
from ddpkernel.rank.training.state import Training
from ddpkernel.rank.training.steps import Steps

if TYPE_CHECKING:
    from ddpkernel.rank.saves.format1 import Format1
    from ddpkernel.rank.saves.loading import Load
    from ddpkernel.rank.saves.rewinding import Rewind


class FirstStep(BaseException):
    """Ends a replayed statement. It is no Exception, so that a loop's own handlers let it pass."""


class SaveHandlers:
    def __init__(
        self,
        shell: Any,
        spec: RankSpec,
        loops: Loops,
        steps: Steps,
        training: Training,
        op_log: OpLog,
        groups: Groups,
        health: cuda.Health,
        emit: Callable[[RankEvent], None],
    ) -> None:
        self._namespace, self._spec, self._loops, self._emit = shell.user_ns, spec, loops, emit
        self._training, self._op_log, self._health = training, op_log, health
        self._statements = Statements(
            shell.user_ns, groups.device, lambda: op_log.issued, self._emit_ran
        )
        self.effects = self._statements.effects
        self.stager = Stager(shell, spec, training, groups, loops, lambda: self._statements.origins)
        self.saver = Saver(self.stager, spec, training.optimizers, groups, health, emit)
        self.automatic = Automatic(shell.user_ns, steps, self.stager, self.saver)
        loops.tracker.save_is_due, loops.tracker.save = self.automatic.is_due, self.automatic.take
        self._load: Rewind | Format1 | None = None
        self._guard: FileGuard | None = None
        self._restore: Restore | None = None
        self._format1: Format1 | None = None  # the save that a replay leads to
        self._replay: Replay | None = None
        self._had_a_gpu = True
        self.reached_first_step = False  # in a replay

    # A running cell

    def begin_cell(self, request: Execute) -> None:
        self._replay, self.reached_first_step = request.replay, False
        self._had_a_gpu = not self._health.error()
        self.automatic.begin(request)
        if self._guard and (replay := request.replay):
            self._guard.untrained = replay.role in ("derived", "training")
            if self._format1 and replay.role == "derived":
                self._format1.set_values()

    def end_cell(self) -> None:
        self.automatic.end()
        self.stager.modules.look()
        self._replay = None

    def chosen(self, nodes: list[ast.stmt]) -> list[ast.stmt]:
        replay = self._replay
        return [n for n in nodes if replay is None or (n.lineno, n.col_offset) == replay.position]

    @contextlib.contextmanager
    def statement(self, node: ast.stmt, code: types.CodeType) -> Iterator[Running]:
        replay, restore = self._replay, self._restore
        if replay and restore:
            restore.before_statement(replay)
        if replay:
            randomness.set_default_states(self.stager.device, replay.random)
        used = uses.of_statement(node, code, self._namespace)
        self.automatic.statement_begins(used, code)
        with self._statements.watching(node, code, used) as running:
            yield running
        if replay and restore and not running.failed:
            restore.after_statement(replay)

    def no_settings(self) -> tuple[set[str], list[str]]:
        """The variables that training has computed, and the texts that are secret."""
        return self._statements.origins.results, self.stager.process.secrets()

    def prompted(self, answer: str, is_password: bool) -> None:
        self.effects.note(effects.PROMPT)
        if is_password:
            self.stager.process.passwords.add(answer)

    def step_begins(self, optimizer: Any) -> None:
        self._statements.step_begins(optimizer)
        if self._replay:
            self._cut()
        self.automatic.step_begins(optimizer)

    def step_ends(self, optimizer: Any) -> None:
        self.automatic.step_ends(optimizer)

    def _emit_ran(self, ran: Ran) -> None:
        queued = self._had_a_gpu and self._health.is_behind()
        self._emit(replace(ran, issued=self._op_log.issued, queued=queued))

    def _cut(self) -> NoReturn:
        self.reached_first_step = True
        if self._restore:
            stack = frames.callers()[::-1]
            found = function_locals.flattened({}, function_locals.of_functions(stack))
            self._restore.keep_locals(found)
        raise FirstStep

    def drop(self, request: saves.DropSave) -> None:
        self.saver.drop(request.label)
        if not request.label:
            self._load = None

    # Loading

    def _new_load(self, storage: Storage, own: dict[str, Any]) -> "Load":
        loading = imported("loading", self.stager.device)
        return loading.Load(self._spec, storage, own, self._training.ddp)  # type: ignore[no-any-return]

    def prepare_load(self, request: saves.PrepareLoad) -> None:
        self.saver.refuse_if_lost()
        storage, origins = (
            Storage(pathlib.Path(request.directory), request.manifest),
            self._statements.origins,
        )
        own = storage.own(self._spec.rank)
        if request.manifest.version == 1:
            if request.only:
                raise SaveError("it is from ddpkernel 0.2.0, and can only be loaded whole.")
            load = imported("format1", self.stager.device).Format1(
                self._namespace, own, self.stager.device
            )
            load.prepare(
                self._new_load(storage, load.own()), self.stager.weights(), origins.results
            )
        else:
            rewinding = imported("rewinding", self.stager.device)
            load = rewinding.Rewind(
                self._namespace, self.stager, storage, self._new_load(storage, own), origins
            )
            load.prepare(request.only)
        self._load, self._loaded = load, (storage, own, request.only)

    def load_now(self, answer: str) -> None:
        """In the middle of a cell, with the front's answer on where the save is."""
        request = msgspec.json.decode(answer, type=saves.PrepareLoad | str)
        if isinstance(request, str):
            raise SaveError(request)
        self.prepare_load(request)
        for name, why in self.commit_load(saves.CommitLoad(False)).missing.items():
            raise SaveError(f"`{name}` was not loaded: {why}")

    def commit_load(self, request: saves.CommitLoad) -> saves.Restored:
        load, self._load, (storage, own, only) = self._load, None, self._loaded
        assert load is not None
        self._training.before_load(untrained=not storage.manifest.step)
        self._loops.release(f"`{storage.directory.name}` has been loaded since")
        restored = load.commit(request.replayed)
        self._training.optimizers.last_step = storage.manifest.step
        if not only and not storage.restore_random_states(self._spec.rank, own, self.stager.device):
            restored.missing["its random states"] = "they were lost with it"
        del load
        gc.collect()  # what was unpickled is in cycles, and may be on the GPU
        return restored

    # Resuming

    def begin_replay(self, request: saves.BeginReplay) -> None:
        self._guard = FileGuard()
        if request.manifest is None:
            return
        storage = Storage(pathlib.Path(request.directory), request.manifest)
        if request.manifest.version == 1:
            format1 = imported("format1", self.stager.device).Format1
            self._format1 = format1(
                self._namespace, storage.own(self._spec.rank), self.stager.device
            )
            self._format1.set_values()
        else:
            training = self._training
            self._restore = Restore(
                self._namespace,
                self.stager,
                storage,
                training,
                lambda own: self._new_load(storage, own),
            )

    def restore_values(self, request: saves.RestoreValues) -> None:
        assert self._restore is not None
        self._restore.load_early_values(request.withheld)

    def finish_restore(self, request: saves.FinishRestore) -> saves.Restored:
        assert self._restore is not None
        self._statements.origins = self._restore.origins
        return self._restore.finish(request.remade)

    def end_replay(self, _: saves.EndReplay) -> list[str]:
        guard, self._guard, self._restore, self._format1 = self._guard, None, None, None
        if guard is None:
            return []
        guard.close()
        gc.collect()  # or the unpicklers would keep alive a variable that the user deletes
        return list(guard.kept)
