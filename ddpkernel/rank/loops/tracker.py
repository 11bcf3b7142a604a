"""Follows the marked loops of a running cell, and takes a note wherever it could go on.

A *window* runs from the top of the first iteration after a step to the next step. With gradient
accumulation it has several iterations. No note is taken inside one, since all of it can be redone.
"""

import contextlib
import itertools
import sys
import types
from collections.abc import Callable, Collection
from typing import Any

from ddpkernel.boundary import contained
from ddpkernel.rank import frames
from ddpkernel.rank.collectives.op_log import OpLog
from ddpkernel.rank.compat import cuda
from ddpkernel.rank.compat.c10d import untraced
from ddpkernel.rank.loops import libraries, routes
from ddpkernel.rank.loops.gradients import GradientNote
from ddpkernel.rank.loops.places import Held, Place, Stack, Sweep, Way, stack_from, stack_of
from ddpkernel.rank.loops.routes import Call, NoWay, Route
from ddpkernel.rank.loops.sources import Sources
from ddpkernel.rank.state import live, randomness
from ddpkernel.rank.state.cursors import Cursor, repeats_its_items
from ddpkernel.rank.state.notes import Note, forget_kinds
from ddpkernel.rank.state.position import Kind, Site
from ddpkernel.rank.training.optimizers import set_count, steps_of
from ddpkernel.rank.training.state import Training
from ddpkernel.rank.training.steps import Steps

_MOST_PLACES = 6


class Loop:
    """What a marked `for` iterates over."""

    def __init__(
        self, tracker: "Tracker", site: Site, fresh: Collection[str], cursor: Cursor | None
    ) -> None:
        self._tracker, self.site, self.cursor = tracker, site, cursor
        self.fresh = fresh  # the names that an iteration binds before it reads them
        self.steps: int | None = None  # at its last top
        self.tops = 0
        self.is_entered = self.is_unwound = False
        self.owns_cursor = bool(cursor and not cursor.is_named)
        self.lends_an_item = False  # for an iteration that is taken up in its middle
        self.way: Way | None = None  # to its top, which stays the same while it runs

    def __iter__(self) -> "Loop":
        return self

    @untraced
    def __next__(self) -> Any:
        if self.lends_an_item:
            self.lends_an_item = False
            return None
        assert self.cursor is not None
        self._tracker.top(self, sys._getframe(1))
        try:
            item = next(self.cursor)
        except StopIteration:
            self._tracker.exhausted(self, sys._getframe(1))
            raise
        self._tracker.iteration_begins(self)
        return item


class Tracker:
    def __init__(self, sources: Sources, steps: Steps, op_log: OpLog, training: Training) -> None:
        self._sources, self._steps, self._op_log, self._training = sources, steps, op_log, training
        # Both are set by saves/handlers.py.
        self.save_is_due: Callable[[], bool] = lambda: False
        self.save: Callable[[], None] = lambda: None
        self._serials = itertools.count()
        self.clear()

    def clear(self) -> None:
        self.places: list[Place] = []
        self.obstacle = ""  # why the last place was none
        self.first_layouts: dict[str, Any] | None = None
        self._loops: dict[int, dict[Site, Loop | Sweep]] = {}  # by the ids of their frames
        self._window: Loop | None = None
        self._routes: dict[Any, Route | str] = {}
        self._parts: dict[int, Any] = {}
        self._trained: set[Site] = set()
        self._running: list[Loop] = []
        self._noted_error = 0  # its id
        self._first_random: dict[str, Any] = {}
        self.knows_the_loop = False  # the innermost one around the last step is a marked one
        self._last_step: tuple[Any, ...] = (None,)  # its loop, the iteration, and its optimizer
        self._just_stepped: set[int] = set()  # the optimizers, until an iteration begins
        self._issued_at_step = self._op_log.issued
        self.has_looped = False
        self.has_trained = False  # in this cell, or before the accident that it goes on from
        forget_kinds()

    # Called by marks

    def begin_loop(
        self, frame: types.FrameType, site: Site, fresh: Collection[str], cursor: Cursor | None
    ) -> Loop:
        loop = self._loops.setdefault(id(frame), {})[site] = Loop(self, site, fresh, cursor)
        self._running.append(loop)
        self.has_looped = True
        self._parts.clear()
        return loop

    def top_of_while(self, frame: types.FrameType, site: Site, fresh: Collection[str]) -> None:
        loop = self._loops.get(id(frame), {}).get(site)
        if not isinstance(loop, Loop) or loop.is_unwound:
            loop = self.begin_loop(frame, site, fresh, None)
        self.top(loop, frame)
        self.iteration_begins(loop)

    def top(self, loop: Loop, frame: types.FrameType) -> None:
        begun, is_after_step = self._steps.begun, False
        if loop.steps is None:
            is_new = loop.site in self._trained or not self.has_trained or loop.is_entered
            if is_new or self._window is None:
                self._open_window(loop, frame, thorough=True, whole=loop.is_entered)
        elif is_after_step := loop.steps != begun:
            may_be_last = self._steps.stops_here() or self.save_is_due()
            self._open_window(loop, frame, loop.site not in self._trained, whole=may_be_last)
        loop.steps = begun
        saves = is_after_step and self.save_is_due()
        stops = (is_after_step or loop.site in self._trained) and self._steps.stops_here()
        # After an epoch's last batch they wait for the next epoch, whose counter has moved on.
        if (saves or stops) and not (loop.cursor and loop.cursor.is_at_its_end()):
            if saves:
                self.save()
            if self._steps.stops_here():
                self._steps.stop()

    def iteration_begins(self, loop: Loop) -> None:
        loop.tops += 1
        if loop is self._window:
            self._just_stepped = set()

    def exhausted(self, loop: Loop, frame: types.FrameType) -> None:
        loop.cursor = Cursor.around(iter, ())
        if loop is self._window or loop.site in self._trained:
            self._window = None
            self._add(frame, "top", loop, thorough=True, whole=True)

    def leave_loop(self, frame: types.FrameType, site: Site, error: BaseException | None) -> None:
        loop = self._loops.get(id(frame), {}).get(site)
        if isinstance(loop, Loop):
            if error is not None:
                self.note_error(error, frame.f_back)
            self._running = [one for one in self._running if one is not loop]
            loop.is_unwound, loop.way = True, None
            if error is not None:
                return
            self._forget(id(frame), site)
            if loop is self._window or loop.site in self._trained:
                self._window = None
                if loop.cursor and loop.owns_cursor:
                    loop.cursor.drop()  # as a `break` would free its workers and close its bar

    def before_statement(self, frame: types.FrameType, site: Site) -> None:
        if self._window and self._window.is_unwound:  # the user's code has caught an error
            self._window = None
        if self.has_trained and self.has_looped and self._window is None:
            is_frequent = bool(self._running) and self._running[-1].site in self._trained
            self._add(frame, "statement", site, thorough=not is_frequent, whole=True)

    def begin_sweep(self, frame: types.FrameType, site: Site, items: Any) -> Any:
        if repeats_its_items(items):
            items = list(items) if hasattr(items, "__next__") else items
            self._loops.setdefault(id(frame), {})[site] = Sweep(items, [])
        else:
            self.give_up_sweep(frame, site)
        return items

    def give_up_sweep(self, frame: types.FrameType, site: Site) -> None:
        self._loops.get(id(_outside_comprehensions(frame)), {}).pop(site, None)
        self.places = [place for place in self.places if place.kind != "result"]

    def add_result(self, frame: types.FrameType, site: Site, value: Any) -> None:
        owner = _outside_comprehensions(frame)
        if isinstance(sweep := self._loops.get(id(owner), {}).get(site), Sweep):
            sweep.results.append(value)
            self.places = []  # they hold a model that the next trial needs the room of
            self._parts.clear()
            if self.has_trained:
                self._add(owner, "result", None, thorough=True, whole=True)

    # Called by the kernel

    def step_ends(self, optimizer: Any) -> None:
        self.places, self._window, self.has_trained, self._noted_error = [], None, True, 0
        self._issued_at_step = self._op_log.issued
        Cursor.steps_taken += 1
        self._just_stepped.add(id(live.local_optimizer(optimizer)))
        loop = self._running[-1] if self._running else None
        if (seen := (loop, loop and loop.tops, id(optimizer))) == self._last_step or (
            not loop or loop is not self._last_step[0]
        ):
            self.knows_the_loop = self._is_in_a_known_loop()
        self._last_step = seen
        if loop and self.knows_the_loop:
            self._trained.add(loop.site)

    @property
    def outermost_cursor(self) -> Cursor | None:
        return self._running[0].cursor if self._running else None

    def share_done(self) -> float | None:
        """Of the running loops, if the outermost has a length."""
        done, weight = 0.0, 1.0
        for loop in self._running:
            if not (loop.cursor and (length := loop.cursor.total)):
                return None if loop is self._running[0] else done
            weight /= length
            done += weight * (loop.cursor.count - 1)
        return done + weight if self._running else None

    def drawn(self) -> tuple[str, ...]:
        """The default generators that have moved since the cell's first note."""
        now = randomness.look_at_defaults()
        return tuple(name for name, state in self._first_random.items() if now[name] != state)

    def arrived(self) -> None:
        self.has_trained = self.has_looped = True
        self._issued_at_step = self._op_log.issued

    def between_statements(self, code: types.CodeType | None, namespace: dict[str, Any]) -> None:
        """Of the cell itself. With no code, it has come to its end."""
        self._loops, self._running, self._window, self._parts = {}, [], None, {}
        self._last_step = (None,)
        self.places = self.places if self.has_trained else []
        if self.has_trained and self.has_looped:
            with contained:  # following a run must never end it
                self._keep(self.place_before(code, namespace))

    def place_before(self, code: types.CodeType | None, namespace: dict[str, Any]) -> Place:
        place = self._new_place("statement" if code else "end", Note(thorough=True))
        if code:
            scope = self._sources.scope_of(code)
            site = scope and (scope.node.body[0].lineno, scope.node.body[0].col_offset)
            place.route = routes.find(self._sources, [Call(code, 0, 0, ())], site)
            place.held = [Held(code, namespace, {}, {}, {})]
            place.note.add_globals(code, namespace)
        self._finish(place, is_first=False)
        return place

    def _is_in_a_known_loop(self) -> bool:
        try:
            route = self._route(stack_from(sys._getframe(1)), None)
        except NoWay as error:
            self.obstacle = str(error)
            return False
        return any(leg.loops for leg in route.legs)

    def note_error(self, error: BaseException, above: types.FrameType | None = None) -> None:
        """Adds the places that need no going back, since they are where the error has left the run.

        It is called as the error leaves its first loop, before any `finally` further out has run.
        """
        is_between_steps = self.has_trained and self.has_looped and self._window is None
        if id(error) == self._noted_error or not is_between_steps:
            return
        self._noted_error = id(error)
        stack = stack_of(error, above)
        with contained:  # then the notes have to do
            if not any(map(self._op_log.came_from_an_operation, map(str, frames.chain_of(error)))):
                self.places += self._as_it_is(stack)
        with contained:
            self.places += self._next_iteration(stack)

    def _as_it_is(self, stack: Stack) -> list[Place]:
        for end in range(len(stack), 0, -1):
            if self._sources.knows(stack[end - 1][0].f_code):
                with contextlib.suppress(NoWay):
                    leg = self._route(stack[:end], None).legs[-1]
                    frame, offset, line = stack[leg.at]
                    call = Call(frame.f_code, offset, line, tuple(self._loops.get(id(frame), ())))
                    if routes.can_go_on_as_it_is(self._sources, leg, call):
                        site = leg.path[-1].lineno, leg.path[-1].col_offset
                        begun = routes.half_done(self._sources, stack[end:])
                        if begun and any(p.issued == self._op_log.issued for p in self.places):
                            return []  # that note undoes it
                        place = self._place(self._way(stack[:end], site), "statement", site)
                        place.repeated = begun
                        return [place]
        return []

    def _next_iteration(self, stack: Stack) -> list[Place]:
        """For where the lines after a step can't be taken up."""
        if not self.knows_the_loop:
            return []
        for end in range(len(stack), 0, -1):
            frame, _, line = stack[end - 1]
            for loop in reversed(self._loops.get(id(frame), {}).values()):
                if isinstance(loop, Loop):
                    if loop.steps == self._steps.begun or loop.site not in self._trained:
                        return []
                    place = self._place(self._way(stack[:end], loop.site), "top", loop.site)
                    assert place.route is not None
                    node: Any = place.route.legs[-1].path[-1]
                    last = node.end_lineno
                    # At a line that holds only the loop's head, it was stopped as it came round.
                    if line != loop.site[0] or line == node.body[0].lineno:
                        place.skipped = f"lines {line}-{last}" if last != line else f"line {line}"
                    return [place]
        return []

    # Notes

    def _open_window(self, loop: Loop, frame: types.FrameType, thorough: bool, whole: bool) -> None:
        if self._add(frame, "top", loop, thorough, whole):
            self._window, self.places[-1].in_window = loop, True

    def _add(
        self,
        frame: types.FrameType,
        kind: Kind,
        at: Loop | Site | None,
        thorough: bool,
        whole: bool,
    ) -> bool:
        site, fresh = (at.site, at.fresh) if isinstance(at, Loop) else (at, ())
        if cuda.capturing():
            return False
        try:
            if isinstance(at, Loop):
                way = at.way = at.way or self._way(stack_from(frame), site)
            else:
                way = self._way(stack_from(frame), site)
            place = self._place(way, kind, site, () if whole else fresh, thorough)
        except NoWay as error:
            self.obstacle = str(error)
            return False
        except Exception as error:  # following a run must never end it
            self.obstacle = f"its variables could not be noted ({type(error).__name__}: {error})"
            return False
        self._keep(place)
        for earlier in self.places[:-1] if fresh and not whole else ():
            earlier.note.let_go(fresh, *(one.locals for one in earlier.held))
        return True

    def _keep(self, place: Place) -> None:
        if not self.places:
            self.places = [place]
            return
        # One with as many collectives before it is as good for the other ranks, and later.
        earlier = [one for one in self.places if one.issued != place.issued or not self.has_trained]
        if earlier and place.kind != "end":  # none may keep a model that the run is done with
            needed = place.note.models.keys() | set(map(id, place.held[0].globals.values()))
            earlier = [one for one in earlier if one.note.models.keys() <= needed]
        self.places = [*earlier[:1], *earlier[1:][-_MOST_PLACES:], place]

    def _new_place(self, kind: Kind, note: Note) -> Place:
        issued, step = self._op_log.issued, self._training.optimizers.last_step
        counts = self._steps.begun, issued, issued - self._issued_at_step
        return Place(next(self._serials), kind, *counts, note, step)

    def _way(self, stack: Stack, site: Site | None) -> Way:
        route = self._route(stack, site)
        return Way(route, [stack[leg.at][0] for leg in route.legs])

    def _place(
        self,
        way: Way,
        kind: Kind,
        site: Site | None,
        fresh: Collection[str] = (),
        thorough: bool = True,
    ) -> Place:
        place, tops = self._new_place(kind, note := Note(self._parts, thorough)), []
        route = place.route = way.route
        for frame in reversed(way.frames):
            held = self._held(frame, fresh if frame is way.frames[-1] else (), note)
            place.held.insert(0, held)
            loops = self._loops.get(id(frame), {}).values()
            tops += [one.tops for one in loops if isinstance(one, Loop)]
        is_first = kind == "top" and tops[0 : len(place.held[-1].loops)][-1:] == [0]
        is_inside = kind != "top" or (is_first and self._window is not None)
        if is_inside and not route.needs_graphs_of.isdisjoint(note.with_graphs):
            raise NoWay("the backward that follows needs a forward from before the step")
        if is_first and libraries.is_on_the_way(route.legs[-1].scope.file):
            self._count_as_the_library_does(place)
        place.top = repr((site, tops)) if kind == "top" else ""
        self._finish(place, is_first)
        return place

    def _count_as_the_library_does(self, place: Place) -> None:
        if found := libraries.own_step(one.locals.get("self") for one in place.held):
            optimizer, place.step = live.local_optimizer(found[0]), found[1]
            set_count(optimizer, place.step)
            self._training.optimizers.adopt(optimizer, place.step)

    def _held(self, frame: types.FrameType, fresh: Collection[str], note: Note) -> Held:
        code, own = frame.f_code, {}
        loops: dict[Site, Cursor | None] = {}
        sweeps: dict[Site, Sweep] = {}
        for site, one in self._loops.get(id(frame), {}).items():
            if isinstance(one, Loop):
                loops[site] = one.cursor
                note.add("", one.cursor)
            else:
                sweeps[site] = Sweep(one.items, list(one.results))
        if routes.is_function(code):
            own = frames.take_locals(frame, fresh)
            note.add_variables(own)
        else:
            note.leave_out(frame.f_globals, fresh)
        note.add_globals(code, frame.f_globals)
        return Held(code, frame.f_globals, own, loops, sweeps)

    def _finish(self, place: Place, is_first: bool) -> None:
        note, seen = place.note, self._training.optimizers
        note.finish()
        place.random = randomness.look_at_defaults()
        own: list[Any] = []
        for name, optimizer in note.optimizers:
            own += live.layers(optimizer)
            is_spent = id(own[-1]) in self._just_stepped
            place.gradients.append(GradientNote(name, optimizer, seen, is_spent, is_first))
        if own and id(seen.last()) not in map(id, own):
            place.step = max(map(steps_of, own))  # the last step was another run's
        if self.first_layouts is None:
            self._first_random = place.random
            self.first_layouts = self._training.ddp.layouts()

    def _route(self, stack: Stack, site: Site | None) -> Route:
        loops = self._loops
        calls = [Call(f.f_code, at, line, tuple(loops.get(id(f), ()))) for f, at, line in stack]
        key = site, *((id(call.code), call.offset, call.loops) for call in calls)
        if (found := self._routes.get(key)) is None:
            try:
                found = routes.find(self._sources, calls, site)
            except NoWay as error:
                found = str(error)
            self._routes[key], self._routes[key, "keeps the ids"] = found, calls  # type: ignore[assignment]
        if isinstance(found, str):
            raise NoWay(found)
        return found

    def _forget(self, frame_id: int, site: Site) -> None:
        del self._loops[frame_id][site]
        if not self._loops[frame_id]:
            del self._loops[frame_id]


def _outside_comprehensions(frame: types.FrameType) -> types.FrameType:
    return next(one for one in frames.walk(frame) if not routes.is_comprehension(one.f_code))
