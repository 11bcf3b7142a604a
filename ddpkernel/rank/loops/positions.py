"""Turns a place that the tracker has noted into a position, which lasts and can be saved."""

import ast
import gc
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ddpkernel.protocol.execute import Execute
from ddpkernel.rank.loops import libraries, routes
from ddpkernel.rank.loops.marking import site_of
from ddpkernel.rank.loops.places import Held, Place
from ddpkernel.rank.loops.routes import Leg, NoWay
from ddpkernel.rank.state.changes import module_of, undo_to
from ddpkernel.rank.state.find import KEPT, is_a, is_scalar
from ddpkernel.rank.state.notes import held
from ddpkernel.rank.state.position import Frame, Position
from ddpkernel.rank.state.undo import Unbound, read
from ddpkernel.rank.statements.uses import bound_first, names_in, root_of

_LONGEST_VALUE = 24
_STEP_COUNTERS = ("_", "i", "it", "iter", "step", "global_step")  # the step is given anyway


def position_at(place: Place, request: Execute, is_after_error: bool) -> Position:
    """Raises NoWay."""
    position = Position(request.typed, request.count, request.lines, place.kind, step=place.step)
    position.random = place.random
    if place.route is None:
        return position
    legs = list(zip(place.route.legs, place.held, strict=True))
    loops = [loop for leg, _ in legs for loop in leg.loops]
    position.undo = undo = undo_to(
        place.note, {name for loop in loops for name in bound_first(loop)}
    )
    for gradients in place.gradients:
        gradients.add_to(undo, is_dropped=bool(place.skipped))
    position.frames = [_frame(leg, one, position) for leg, one in legs]
    position.where = _where(place, legs)
    position.optimizers = [one.optimizer for one in place.gradients]
    position.is_after_error = is_after_error
    position.reads = (
        *(binding.name for binding in undo.bindings if binding.key == binding.name),
        *(f"{KEPT}.{name}" for frame in position.frames for name in frame.locals),
    )
    position.failed_batch = _failed_batch(position) if place.in_window else None
    if is_after_error or any(cursor.count != count for cursor, count in undo.cursors):
        undo.lacks += place.note.iterators
        undo.lacks += set(place.note.unread) & set(_added_into(loops)) - {""}
    if place.skipped:
        position.differs.append(f"the rest of the last iteration is left out ({place.skipped})")
    if lacks := [
        name if " " in name else f"`{name}`" for name in dict.fromkeys(undo.lacks) if name
    ]:
        position.differs.append(f"what the accident did to {', '.join(lacks)} can't be undone")
    if place.repeated:
        position.differs.append(f"{place.repeated} had begun its work, and is called again")
    position.differs += place.route.remarks
    return position


def _frame(leg: Leg, had: Held, position: Position) -> Frame:
    wanted, own = routes.read_later(leg), {}
    for name, value in had.locals.items():
        if name in wanted or name in (*had.code.co_cellvars, *had.code.co_freevars):
            if (value := held(value)) is not Unbound:
                is_result = is_a(value, torch.Tensor) and value.grad_fn is not None
                own[name] = value.detach() if is_result else value
            elif position.kind == "statement" and name in _read_in_the_iteration(leg):
                raise NoWay(f"`{name}` has been freed since")
    on_the_way = {site_of(loop) for loop in leg.loops}
    return Frame(
        leg.scope,
        site_of(leg.path[-1]) if leg.path else (0, 0),
        routes.end_of(leg.call) if leg.call else None,
        module_of(had.globals) or had.globals,
        own,
        _shared_cells(had.code, had.locals),
        {site: cursor for site, cursor in had.loops.items() if site in on_the_way},
        {site: (one.items, one.results) for site, one in had.sweeps.items()},
    )


def _read_in_the_iteration(leg: Leg) -> set[str]:
    return {name for node in routes.remaining(leg) for name in names_in(node, ast.Load)}


def _shared_cells(code: types.CodeType, values: Mapping[str, Any]) -> dict[str, types.CellType]:
    """A frame doesn't give them away, so they are taken from the closures that have them too."""
    names = {*code.co_cellvars, *code.co_freevars}
    inner = (one for one in code.co_consts if type(one) is types.CodeType)
    codes = [one for one in (code, *inner) if one.co_freevars and not routes.is_comprehension(one)]
    if not (names and codes):
        return {}
    functions = (one for one in gc.get_referrers(*codes) if type(one) is types.FunctionType)
    closures = [
        dict(zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)) for f in functions
    ]

    def likeness(cells: dict[str, types.CellType]) -> int:  # an earlier call's may be left too
        return sum(read(cell, "") is values.get(name) for name, cell in cells.items())

    found: dict[str, types.CellType] = {}
    for cells in sorted(closures, key=likeness):
        found |= {name: cell for name, cell in cells.items() if name in names}
    return found


def _failed_batch(position: Position) -> tuple[int, int] | None:
    """The cursor that has given data since the note, or else the training loop's, and its place."""
    innermost = [one for frame in position.frames for one in frame.loops.values()][-1:]
    moved = [
        (cursor.failed_at is None, cursor.is_plain, at, cursor.failed_batch)
        for at, (cursor, count) in enumerate(position.undo.cursors)
        if cursor.count != count and (not cursor.is_plain or any(cursor is i for i in innermost))
    ]
    return min(moved)[2:] if moved else None


def _added_into(loops: list[Any]) -> Iterator[str]:
    """The variables whose items these change in a way that counts twice if it is done twice."""
    for node in (node for loop in loops for node in ast.walk(loop)):
        if isinstance(node, ast.AugAssign):
            yield root_of(node.target)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            owner = getattr(node.value.func, "value", None)
            yield root_of(owner) if isinstance(owner, ast.Subscript) else ""


def _where(place: Place, legs: list[tuple[Leg, Held]]) -> str:
    parts, counts = list[str](), {id(cursor): count for cursor, count in place.note.cursors}
    last = legs[-1][0].path[-1] if legs[-1][0].path else None
    for leg, had in legs:
        if libraries.is_on_the_way(leg.scope.file):  # which has its own count of steps
            return ", ".join(parts)
        for loop in leg.loops:
            cursor, name = (
                had.loops.get(site_of(loop)),
                getattr(getattr(loop, "target", 0), "id", "_"),
            )
            values = had.locals if name in had.locals else place.note.globals_in(had.globals)
            value, is_at_top = values.get(name, Unbound), loop is last and place.kind == "top"
            if cursor and is_at_top and cursor.is_empty:
                parts[-1:] = [f"the end of {part}" for part in parts[-1:]]
            elif cursor and (not cursor.is_plain or (is_at_top and parts)):
                parts.append(f"batch {counts.get(id(cursor), 0) - (not is_at_top):,}")
            elif name not in _STEP_COUNTERS and is_scalar(value) and not is_at_top:
                parts.append(f"{name} {value!r}"[: len(name) + _LONGEST_VALUE])
    if place.kind == "statement" and last:
        qualified = legs[-1][0].scope.qualified_name
        parts.append(f"line {last.lineno}" + f" in {qualified}()" * bool(qualified))
    return ", ".join(parts)
