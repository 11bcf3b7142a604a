"""What runs a second time when a run goes on in the middle of a statement, as its syntax has it.

A variant (variants.py) runs the whole statement again, with only the training call replaced.
"""

import ast
import builtins
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ddpkernel.rank.loops import calls
from ddpkernel.rank.loops.calls import LOOPS, Callees
from ddpkernel.rank.loops.marking import blocks_of, site_of
from ddpkernel.rank.statements.uses import names_in

_READS = (ast.Call, ast.Attribute, ast.Subscript)
_STEADY_BUILTINS = vars(builtins).keys() - {"len", "next", "input", "open"}


def computed_before(node: Any, part: ast.AST, callees: Callees) -> Iterator[ast.AST]:
    """The expressions ahead of that part whose value, or effect, may be another the second time."""
    if node is part:
        return
    children = [one for one in ast.iter_child_nodes(node) if not isinstance(one, ast.stmt)]
    at = next(at for at, one in enumerate(children) if any(part is n for n in ast.walk(one)))
    earlier = children[:at]
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
        earlier = []
    elif isinstance(node, ast.IfExp):
        earlier = earlier[:1]
    elif isinstance(node, ast.Call) and not any(calls.calls_in(node.func)):
        earlier = earlier[1:]  # as in `self.losses.append(...)`
    for one in (one for sibling in earlier for one in calls.own_nodes(sibling)):
        if isinstance(one, _READS) or (isinstance(one, ast.Name) and one.id in callees.shared):
            yield one
    yield from computed_before(children[at], part, callees)


def computed_for_each(sweep: Any, callees: Callees) -> Iterator[ast.AST]:
    """Likewise in a comprehension, which goes through its earlier items again."""
    trainings = trainings_in(sweep, callees)
    replaced = {id(n) for one in (*trainings, sweep.generators[0].iter) for n in ast.walk(one)}
    steady = {name for one in sweep.generators for name in names_in(one.target, ast.Store)}
    steady |= {"", *_STEADY_BUILTINS}
    for node in (one for one in calls.own_nodes(sweep) if id(one) not in replaced):
        is_shared = isinstance(node, ast.Name) and node.id in callees.shared
        if (is_shared or isinstance(node, _READS)) and _root(node, trainings) not in steady:
            yield node


def trainings_in(sweep: ast.AST, callees: Callees) -> list[ast.Call]:
    return [call for call in calls.calls_in(sweep) if callees.trains_itself(call)]


def _root(node: Any, trainings: Collection[ast.Call]) -> str:
    """The variable with which it begins. A training's result has none."""
    while isinstance(node, _READS) and node not in trainings:
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def may_have_changed_something(function: ast.AST, path: Sequence[ast.stmt]) -> bool:
    """On its way to the last of those statements."""
    done = [loop for loop in path if isinstance(loop, LOOPS)] + [
        node
        for holder, inner in zip((function, *path), path, strict=False)
        for block in blocks_of(holder)
        for node in block
        if site_of(node) < site_of(inner)
    ]
    return any(_changes_something(node) for one in done for node in calls.own_nodes(one))


def _changes_something(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute | ast.Subscript):
        return not isinstance(node.ctx, ast.Load)
    if isinstance(node, ast.Expr | ast.Assign):
        is_dropped = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
        return is_dropped or not calls.is_light(node)
    return isinstance(node, ast.AugAssign | ast.Global | ast.Nonlocal)
