"""Carries a position over to a function that the user has defined again, or to an edited script."""

import ast
import contextlib
import dataclasses
import difflib
import functools
import inspect
import pathlib
from typing import Any, NamedTuple

from ddpkernel.rank.loops import calls, routes
from ddpkernel.rank.loops.calls import LOOPS, name_of
from ddpkernel.rank.loops.marking import blocks_of, expressions_of, site_of
from ddpkernel.rank.loops.routes import NoWay
from ddpkernel.rank.loops.sources import Sources, functions_in
from ddpkernel.rank.state.position import Frame, Scope, Site
from ddpkernel.rank.statements.uses import names_in


class Carried(NamedTuple):
    frame: Frame
    run_anyway: frozenset[Site] = frozenset()  # new statements above it, which bind new names
    remark: str = ""


def is_a_script(frame: Frame) -> bool:
    return isinstance(frame.scope.node, ast.Module) and frame.scope.is_a_file


def carry_over(frame: Frame, sources: Sources, scripts: set[str]) -> Carried:
    """Raises NoWay. `scripts` are the files that are being run."""
    old, (new, defaults) = frame.scope, _current(frame, sources, scripts)
    if new is None or ast.dump(new.node) == ast.dump(old.node):
        return Carried(frame)
    name = f"{old.qualified_name}()" if old.qualified_name else pathlib.Path(old.file).name
    known = set(names_in(old.node, ast.Store)) | frame.locals.keys()
    holder, other, moved, anyway, has_changed = old.node, new.node, {}, set[Site](), False
    for node in routes.path_to(old.node, frame.statement):
        blocks = list(zip(blocks_of(holder), blocks_of(other), strict=False))
        was, now = next((one for one in blocks if node in one[0]), ([node], []))
        if (twin := _twin(node, was, now)) is None:
            raise NoWay(f"{name} has changed, and no longer has what was at line {node.lineno}")
        before = set(map(ast.dump, was))
        for added in (one for one in now[: now.index(twin)] if ast.dump(one) not in before):
            is_import = isinstance(added, ast.Import | ast.ImportFrom | ast.FunctionDef)
            if is_import or (
                isinstance(added, ast.Assign) and known.isdisjoint(names_in(added, ast.Store))
            ):
                anyway.add(site_of(added))
            else:
                has_changed |= holder is old.node or not isinstance(holder, LOOPS)
        has_changed |= isinstance(node, ast.For) and _head(node) != _head(twin)
        holder, other, moved[site_of(node)] = node, twin, site_of(twin)
    if frame.sweeps:
        raise NoWay(f"{name} has changed, and was in the middle of a comprehension")
    carried = dataclasses.replace(
        frame,
        scope=new,
        statement=site_of(other),
        call=frame.call and _twin_call(holder, other, frame.call, name),
        locals=defaults | frame.locals,
        loops={moved[site]: cursor for site, cursor in frame.loops.items()},
    )
    remark = f"what has changed above the loop in {name} does not run" if has_changed else ""
    return Carried(carried, frozenset(anyway), remark)


def _current(frame: Frame, sources: Sources, scripts: set[str]) -> tuple[Scope | None, Any]:
    """With the values of its parameters that have a default."""
    _, file, name, _ = frame.scope
    with contextlib.suppress(OSError, SyntaxError, KeyError, AttributeError, ValueError):
        if file in scripts:
            tree = ast.parse(pathlib.Path(file).read_bytes(), file)
            nodes = {qualified: node for node, qualified in functions_in(tree)} | {"": tree}
            return frame.scope._replace(node=nodes[name]), {}
        first, *rest = name.split(".")
        function = inspect.unwrap(functools.reduce(getattr, rest, frame.globals[first]))
        given = inspect.signature(function).parameters.items()
        scope = sources.scope_of(function.__code__)
        if scope and scope.qualified_name == name:
            return scope, {n: one.default for n, one in given if one.default is not one.empty}
    return None, {}


def _head(node: ast.AST) -> str:
    return type(node).__name__ + "".join(map(ast.dump, expressions_of(node)))


def _twin(node: ast.stmt, was: list[ast.stmt], now: list[ast.stmt]) -> ast.stmt | None:
    at = was.index(node)
    matcher = difflib.SequenceMatcher(None, [*map(_head, was)], [*map(_head, now)], autojunk=False)
    for kind, start, stop, first, last in matcher.get_opcodes():
        if start <= at < stop:
            if kind == "equal":
                return now[first + at - start]
            if not any(blocks_of(node)):  # it has been mended, or taken out
                return next(iter(now[min(first + at - start, max(first, last - 1)) :]), None)
            return next((one for one in now[first:last] if type(one) is type(node)), None)
    return None


def _twin_call(old: ast.AST, new: ast.AST, end: Site, name: str) -> Site:
    called = next(name_of(call) for call in calls.calls_in(old) if routes.end_of(call) == end)
    twins = [one for one in expressions_of(new) if type(one) is ast.Call and name_of(one) == called]
    if len(twins) != 1:
        raise NoWay(f"{name} has changed, and no longer calls {called}() there")
    return routes.end_of(twins[0])
