"""Follows each cell's loops, and holds the position of the last training that did not finish."""

import ast
import dataclasses
import types
from collections.abc import Callable
from typing import Any

import torch

from ddpkernel.protocol import continuing
from ddpkernel.protocol.continuing import GoOn, Settle, Standing
from ddpkernel.protocol.execute import Execute, Failure
from ddpkernel.rank import frames
from ddpkernel.rank.collectives.op_log import OpLog
from ddpkernel.rank.compat import loaders, modules, trainers
from ddpkernel.rank.loops import placing
from ddpkernel.rank.loops.entering import Entering
from ddpkernel.rank.loops.gradients import GradientNote
from ddpkernel.rank.loops.marking import MARKS_NAME
from ddpkernel.rank.loops.marks import MARKS as marks
from ddpkernel.rank.loops.places import Place
from ddpkernel.rank.loops.positions import position_at
from ddpkernel.rank.loops.routes import NoWay
from ddpkernel.rank.loops.sources import Sources
from ddpkernel.rank.loops.tracker import Tracker
from ddpkernel.rank.state import constructors, digest, randomness
from ddpkernel.rank.state.changes import undo_to
from ddpkernel.rank.state.find import identities, is_a, parameter_groups
from ddpkernel.rank.state.notes import Note
from ddpkernel.rank.state.position import Position
from ddpkernel.rank.state.undo import same
from ddpkernel.rank.training.state import Training
from ddpkernel.rank.training.steps import Steps

_UNCHANGED = -1  # the serial of the position that a cell failed to come to


class Loops:
    def __init__(
        self,
        namespace: dict[str, Any],
        steps: Steps,
        op_log: OpLog,
        training: Training,
        warn: Callable[[str], None],
    ) -> None:
        self._namespace, self._warn = namespace, warn
        self._steps, self._optimizers = steps, training.optimizers
        self._sources, self._ddp = Sources(namespace), training.ddp
        self.tracker = Tracker(self._sources, steps, op_log, training)
        self.position: Position | None = None
        self._obstacle = ""  # why there is none
        self._request: Execute | None = None  # that is followed, or was last
        self._is_following = self._has_looked = self._raised = False
        self._weights: list[int] = []  # their versions at the accident
        self._layouts: dict[str, Any] = {}
        self._op_log, self._issued_at_end = op_log, 0
        trainers.follow_lightning(
            lambda loader: marks.recorded_if_data(0, iter)(loader),
            lambda: bool(marks.tracker and self.tracker.places and self.is_training),
            lambda: self.release("its trainer has been used since"),
        )
        loaders.outlast_interrupts()
        steps.knows_the_loop = lambda: self.tracker.knows_the_loop

    # Compiling

    def compile(self, source: Any, file: Any, real: Callable[[Any], Any]) -> Any:
        """What the shell compiles: a cell's statement, a magic's code, or a script's bytes."""
        entering = None if frames.in_user_thread() else marks.entering
        if isinstance(source, bytes):
            if entering:
                return entering.code_for_a_script()
            return self._sources.compile_file(source, str(file))
        if not isinstance(source, ast.AST):
            return real(source)
        self._namespace[MARKS_NAME] = marks
        if entering:
            return self._sources.remember(real(entering.tree_for(source)), source)
        return self._sources.remember(self._sources.compile_marked(source, str(file), real), source)

    def chosen(self, nodes: list[ast.stmt]) -> list[ast.stmt]:
        if not (self._request and self._request.go_on and self._is_following):
            return nodes
        first = marks.entering and marks.entering.first_statement
        return [n for n in nodes if first and (n.end_lineno or 0, n.end_col_offset or 0) > first]

    # A running cell

    def begin_cell(self, request: Execute) -> None:
        self._is_following = not (
            request.silent or request.hidden or request.replay or request.comm
        )
        if not self._is_following:
            return
        self._let_go_of_places()
        self._request, marks.tracker = request, self.tracker
        self._has_looked |= not request.go_on
        if request.go_on and self.position:
            self._begin_to_enter(self.position, request.go_on)

    def _begin_to_enter(self, position: Position, order: GoOn) -> None:
        entering = Entering(position, self._sources, self.tracker)

        def prepare() -> None:
            if self._weights != _versions(position):  # the user has loaded others, with buffers
                position.undo.data = [one for one in position.undo.data if one.since is not None]
            for model in self._ddp.models():
                self._ddp.forget_forward(model)
            entering.go_back(order, self._namespace)
            entering.prepare = lambda: None

        entering.prepare, entering.on_arrival = prepare, self.release
        if position.frames:
            marks.entering = entering
        else:
            randomness.go_back_to_defaults(position.random)
            self.tracker.arrived()
            self.release()

    def before_statement(self, code: types.CodeType) -> None:
        if self._is_following and not marks.entering:
            self._follow_rebinding()
            self.tracker.between_statements(code, self._namespace)

    def end_cell(
        self, failed: tuple[BaseException, Failure] | None
    ) -> tuple[continuing.PlaceSummary, ...]:
        if not self._is_following:
            return ()
        tracker, has_not_arrived = self.tracker, marks.entering is not None
        marks.tracker, marks.entering, self._is_following = None, None, False
        self._layouts, self._issued_at_end = {}, self._op_log.issued
        self._raised = bool(failed and not failed[1].halted)
        if has_not_arrived:
            return (continuing.PlaceSummary(_UNCHANGED, 0, 0, 0),)
        self._follow_rebinding()
        if failed is None:
            self._obstacle = "" if tracker.has_trained else self._obstacle
            tracker.between_statements(None, self._namespace)
        elif tracker.places or tracker.has_trained:
            tracker.note_error(failed[0])
            is_trained = self._steps.begun or tracker.first_layouts is None
            self._layouts = self._ddp.layouts() if is_trained else tracker.first_layouts or {}
        return tuple(self._summary(place) for place in tracker.places)

    def _summary(self, place: Place) -> continuing.PlaceSummary:
        counts = place.steps, place.issued, place.since_step
        is_exact = not place.skipped
        return continuing.PlaceSummary(place.serial, *counts, place.top, is_exact)

    def step_begins(self, optimizer: Any) -> None:
        """A run that trains the same weights is a new one."""
        if (position := self.position) is None or not self._is_following or marks.entering:
            return
        trained = identities(optimizer)
        is_same = any(not trained.isdisjoint(identities(one)) for one in position.optimizers)
        if is_same and _is_scheduled(position) and self._starts_from_the_top(position):
            self._warn(
                f"This run starts from the top, on a model and a scheduler that were stopped at "
                f"{position.where or f'step {position.step}'}. To go on from where a run has "
                "stopped, use `%ddp continue`."
            )
        if is_same or (self._request and self._request.typed == position.cell):
            self.release("its model has been trained since")

    def _starts_from_the_top(self, position: Position) -> bool:
        loops = [one for frame in position.frames for one in frame.loops.values()]
        new = self.tracker.outermost_cursor
        return bool(loops and loops[0] and new and new.begins_like(loops[0]))

    def step_ends(self, optimizer: Any) -> None:
        self.tracker.step_ends(optimizer)

    # Between cells

    @property
    def is_training(self) -> bool:
        """Whether the last cell was, or was about to be."""
        request, tracker = self._request, self.tracker
        known = set(map(id, self.position.optimizers if self.position else ()))
        found = {id(one.optimizer) for place in tracker.places for one in place.gradients}
        is_first = bool(found) and known.isdisjoint(found)
        return tracker.has_trained or is_first or bool(request and request.go_on)

    @property
    def layouts(self) -> dict[str, Any]:
        return self._layouts

    @property
    def caught_errors(self) -> tuple[Failure, ...]:
        return tuple(marks.caught_errors)

    def settle(self, request: Settle) -> Standing:
        place = next((one for one in self.tracker.places if one.serial == request.serial), None)
        if request.serial != _UNCHANGED:
            own = self.tracker.obstacle
            is_the_cause = own and request.obstacle == continuing.NO_FIT and not self.tracker.places
            self.release(own if is_the_cause else request.obstacle or own or "it has no loop")
        elif self.position and self._request and self._request.go_on:
            _await_another_try(self.position, self._request.go_on)
        if place and self._request:
            try:
                self._hold(position := position_at(place, self._request, self._raised))
                self._has_looked = False
                for model in self._ddp.models():
                    self._ddp.set_layout(model, request.layouts.get(self._ddp.key(model)), True)
                if self._ddp.has_moved_a_hook(place.issued != self._issued_at_end):
                    position.differs.append("the state of DDP's communication hook can't go back")
            except NoWay as error:
                self.release(str(error))
            except Exception as error:  # it compares the user's values
                self.release(f"its variables could not be read ({type(error).__name__}: {error})")
        self._let_go_of_places()
        return self.standing()

    def _hold(self, position: Position) -> None:
        position.drawn = self.tracker.drawn()
        for cursor, _ in position.undo.cursors:
            cursor.freeze()
        self.position, self._weights, self._obstacle = position, _versions(position), ""

    def _let_go_of_places(self) -> None:
        held = [cursor for cursor, _ in self.position.undo.cursors] if self.position else []
        for cursor, _ in (one for place in self.tracker.places for one in place.note.cursors):
            if not any(cursor is other for other in held):
                cursor.let_go()
        self.tracker.clear()
        marks.caught_errors.clear()

    def release(self, why: str = "") -> None:
        self.position, self._obstacle = None, why

    def _follow_rebinding(self) -> None:
        """The position must not keep alive what the user has deleted or replaced."""
        if (position := self.position) is None or marks.entering:
            return
        for at, binding in enumerate(position.undo.bindings):
            if binding.key != binding.name or same(now := binding.now, binding.since):
                continue
            lost = set() if binding.forced else identities(binding.since) - identities(now)
            if lost and any(not lost.isdisjoint(identities(one)) for one in position.optimizers):
                self.release(f"`{binding.name}` has been deleted or made anew since")
                return
            if is_a(binding.since, torch.Tensor) and not binding.since.is_cpu:
                then = binding.then if binding.forced and position.kind == "statement" else None
                position.undo.bindings[at] = binding._replace(then=then, since=None)

    def standing(self, _: object = None) -> Standing:
        if (position := self.position) is None:
            return Standing(obstacle=self._obstacle)
        try:
            remarks = Entering(position, self._sources, self.tracker).remarks
        except NoWay as error:
            return Standing(obstacle=str(error))
        # A batch that was kept would still have the fault that the user has mended since.
        may_be_mended = position.is_after_error and self._has_looked
        changed = position.undo.changed_by_the_user()
        return summary_of(position, may_be_mended, remarks, [one.name for one in changed])

    # Saves

    def for_a_save(self, next_code: types.CodeType | None) -> tuple[Position | None, Standing]:
        """In a running cell, that is its last place, or the statement that is about to run."""
        position, tracker = self.position, self.tracker
        if (
            self._is_following
            and self._request
            and (next_code or tracker.places or tracker.has_trained)
        ):
            try:
                places = (
                    [tracker.place_before(next_code, self._namespace)]
                    if next_code
                    else tracker.places
                )
                if not places:
                    raise NoWay(tracker.obstacle or "it has no loop")
                position = position_at(places[-1], self._request, False)
            except NoWay as error:
                return None, Standing(obstacle=str(error))
        if position is None:
            return None, Standing(obstacle=self._obstacle)
        if not all(cursor.can_be_made_again for cursor, _ in position.undo.cursors):
            return None, Standing(obstacle="its loop takes from an iterator that a save can't hold")
        saved = dataclasses.replace(position, undo=position.undo.for_a_save(), optimizers=[])
        return saved, summary_of(saved, False, [], [])

    def adopt(
        self,
        position: Position,
        source: constructors.Membership,
        here: constructors.Membership,
        own: Any,
    ) -> None:
        """From a save. `own` are the default generators whose states this rank may take."""
        now = Note()
        now.add_names(position.reads, self._namespace)
        for frame in position.frames:
            now.add_variables(dict(frame.locals))
        undo = undo_to(now.finish())
        for name, optimizer in now.optimizers:
            GradientNote(name, optimizer, self._optimizers, True, False).add_to(undo, False)
        position.undo.after(undo)  # so that looking costs nothing here too
        position.optimizers = [optimizer for _, optimizer in now.optimizers]
        if source != here:
            position.random = {name: one for name, one in position.random.items() if name in own}
            if stale := placing.fit(position, source, here):
                names = ", ".join(f"`{name}`" for name in dict.fromkeys(stale))
                position.differs.append(f"{names} came from another rank or size")
        self.position, self._weights, self._has_looked = position, _versions(position), False


def summary_of(
    position: Position, may_be_mended: bool, remarks: list[str], changed: list[str]
) -> Standing:
    cursors = position.undo.cursors
    again = [c for c, count in cursors if not c.holds(count) or (may_be_mended and not c.is_plain)]
    differs = [*position.differs, *remarks, *filter(None, (cursor.doubt() for cursor in again))]
    if any(not c.can_be_made_again and not c.holds(count) for c, count in cursors):
        if any(not c.can_be_made_again and c.failed_at is not None for c, _ in cursors):
            return Standing(obstacle="the error has ended its iterator, which can't be made again")
        return Standing(obstacle="its iterator can't go back, and can't be made again")
    return Standing(
        position.cell,
        position.count,
        position.lines,
        position.where,
        position.step,
        tuple(differs),
        reads=position.reads,
        random=tuple((n, digest.of_bytes(repr(s).encode())) for n, s in position.random.items()),
        drawn=position.drawn,
        changed=tuple(dict.fromkeys(filter(None, changed))),
        reloads=any(not cursor.is_plain for cursor in again),
        failed_batch=position.failed_batch,
        has_raised=position.is_after_error,
        is_at_end=position.kind == "end",
    )


def _await_another_try(position: Position, order: GoOn) -> None:
    """After a continue that failed on its way in. The user may mend more, or skip nothing."""
    for cursor, _ in position.undo.cursors:
        cursor.freeze(only_if_thawed=True)
    if order.skip is not None:
        position.undo.cursors[order.skip[0]][0].skipped.discard(order.skip[1])


def _versions(position: Position) -> list[int]:
    groups = (group for one in position.optimizers for group in parameter_groups(one))
    return [modules.version(parameter) for group in groups for parameter in group["params"][:1]]


def _is_scheduled(position: Position) -> bool:
    groups = (group for one in position.optimizers for group in parameter_groups(one))
    return any("initial_lr" in group for group in groups)
