"""Adds marks to the user's code, and only where it may train. Each is a call in marks.py.

    with MARKS.around(SITE):
        for x in MARKS.loop(SITE, MARKS.recorded(0, enumerate)(loader)):
            ...
            opt.step()
            if step % 100 == 0:
                MARKS.note(SITE)
                validate()

A mark has the line of the code that it stands by, and binds no variable. Saved functions hold these
calls, so their names and arguments are part of the format of saves.
"""

import ast
import copy
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from ddpkernel.rank.loops import calls
from ddpkernel.rank.loops.calls import COMPREHENSIONS, LOOPS, Callees, name_of
from ddpkernel.rank.state.position import Site
from ddpkernel.rank.statements.uses import bound_first, names_in

MARKS_NAME = "__ddp_marks__"
Tree = TypeVar("Tree", bound=ast.AST)

_MAKE_ITERATORS = ("iter", "cycle", "enumerate", "zip", "islice", "chain")
_GIVE_NO_ITERATOR = ("range", "trange", "list", "sorted", "len", "vars", "locals", "super", "eval")
# Such a decorator reads the function's bytecode, and would not know a mark.
_COMPILES = re.compile(r"jit|vectorize|stencil|cfunc|kernel|script")


def site_of(node: Any) -> Site:
    return node.lineno, node.col_offset


def attribute(name: str) -> ast.expr:
    return ast.Attribute(ast.Name(MARKS_NAME, ast.Load()), name, ast.Load())


def mark(name: str, near: ast.AST, *arguments: Any) -> ast.Call:
    given = [one if isinstance(one, ast.expr) else ast.Constant(one) for one in arguments]
    return placed(ast.Call(attribute(name), given, []), near)


def placed(node: Tree, near: Any) -> Tree:
    """New nodes lie at the start of that one, so that no traceback or debugger shows more."""
    for one in ast.walk(node):
        if "lineno" in one._attributes and not hasattr(one, "lineno"):
            line, column = site_of(near)
            vars(one).update(lineno=line, end_lineno=line, col_offset=column, end_col_offset=column)
            vars(one)["is_mark"] = True
    return node


def parsed(text: str) -> Any:
    """Code of ours, which is yet to be `placed`."""
    for node in ast.walk(tree := ast.parse(text)):
        vars(node).pop("lineno", None)
    return tree


def is_mark(node: ast.AST) -> bool:
    return "is_mark" in vars(node)


def is_resumable(statement: ast.AST) -> bool:
    """Whether a run that fails in it after a step can go on there, with nothing undone."""
    return "is_resumable" in vars(statement)


@dataclass
class _Flow:
    """Where a statement stands in an iteration, or in a function."""

    follows_step: bool = False
    follows_work: bool = False  # since that step, such as a forward
    before_backward: bool = False

    @property
    def is_between_steps(self) -> bool:
        return self.follows_step and not (self.follows_work and self.before_backward)


def marked(tree: Tree, callees: Callees, loops: Collection[Site] = ()) -> Tree:
    """A copy, or the tree itself if it needs no mark. The `loops` get theirs in any case."""
    marker = _Marker(callees, loops)
    if not marker.is_needed(tree):
        return tree
    tree = copy.deepcopy(tree)
    if isinstance(tree, ast.Expression | ast.Lambda):
        marker.mark_expressions(tree)
    else:
        body = vars(tree)["body"]
        body[:] = marker.block(body, _Flow())
    return tree


def mark_function(function: Any, callees: Callees) -> None:
    function.body = _Marker(callees, ()).block(function.body, _Flow())


class _Marker:
    def __init__(self, callees: Callees, loops: Collection[Site]) -> None:
        self._callees, self._loops = callees, loops
        self._depth = 0  # of marked loops

    def is_needed(self, tree: ast.AST) -> bool:
        return bool(self._loops) or any(
            self._callees.may_train(node) or self._makes_an_iterator(node)
            for node in ast.walk(tree)
            if isinstance(node, ast.Call)
        )

    def block(self, body: list[ast.stmt], flow: _Flow) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        backwards, further = [*map(calls.has_backward, body)], flow.before_backward
        for at, node in enumerate(body):
            flow.before_backward = further or any(backwards[at:])
            result += self._statement(node, flow)
        flow.before_backward = further
        return result

    def _statement(self, node: Any, flow: _Flow) -> Iterator[ast.stmt]:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            if _may_be_marked(node):
                node.body = self.block(node.body, _Flow())
            yield node
            return
        trains = self._trains(node)
        is_branch = isinstance(node, ast.If) and calls.is_light(node.test)
        if flow.is_between_steps and (is_branch or calls.is_light(node)):
            node.is_resumable = True
        elif flow.is_between_steps:
            yield placed(ast.Expr(mark("note", node, site_of(node))), node)
        if isinstance(node, LOOPS) and trains and not _steps_its_target(node):
            yield self._loop(node)
        else:
            is_followed = is_branch or (trains and not isinstance(node, LOOPS))
            ends = [self._inner_block(one, flow, is_followed) for one in blocks_of(node)]
            self.mark_expressions(node)
            for handler in getattr(node, "handlers", ()) if trains or self._depth else ():
                first = handler.body[0]
                handler.body.insert(0, placed(ast.Expr(mark("caught", first, 0)), first))
            yield node
            if ends and is_followed:
                flow.follows_step = any(end.follows_step for end in ends)
                flow.follows_work |= any(end.follows_work for end in ends)
                return
        flow.follows_step |= trains
        flow.follows_work = not trains and (flow.follows_work or not calls.is_light(node))

    def _inner_block(self, block: list[ast.stmt], flow: _Flow, is_followed: bool) -> _Flow:
        inner = copy.copy(flow) if is_followed else _Flow(before_backward=True, follows_work=True)
        block[:] = self.block(block, inner)
        return inner

    def _trains(self, node: ast.stmt) -> bool:
        loops = (one for one in calls.own_nodes(node) if isinstance(one, LOOPS))
        return self._callees.may_train(node) or any(site_of(one) in self._loops for one in loops)

    def _loop(self, loop: ast.For | ast.While) -> ast.stmt:
        about = site_of(loop), tuple(sorted(set(bound_first(loop))))
        self._depth += 1
        loop.body = self.block(loop.body, _Flow())
        self._depth -= 1
        loop.orelse = self.block(loop.orelse, _Flow(True))
        if isinstance(loop, ast.For):
            loop.iter = mark("loop", loop.iter, about, self._recorded(loop.iter, any_call=True))
        else:
            loop.test = placed(ast.BoolOp(ast.And(), [mark("top", loop, about), loop.test]), loop)
        # Not a `finally`, after which IPython's traceback would point to the loop's first line.
        return placed(ast.With([ast.withitem(mark("around", loop, site_of(loop)))], [loop]), loop)

    def mark_expressions(self, node: Any) -> None:
        if isinstance(node, ast.Assign):
            node.value = self._recorded(node.value, any_call=False)
        for sweep in (one for one in expressions_of(node) if isinstance(one, COMPREHENSIONS)):
            if not isinstance(sweep, ast.GeneratorExp) and self._callees.may_train(sweep):
                _Sweep(self._callees, site_of(sweep)).generic_visit(sweep)
                for at, one in enumerate(sweep.generators):
                    one.iter = mark("inner" if at else "sweep", one.iter, site_of(sweep), one.iter)

    def _makes_an_iterator(self, call: ast.Call) -> bool:
        name = name_of(call)
        return bool(call.args and name in _MAKE_ITERATORS) or name in self._callees.batch_generators

    def _recorded(self, node: ast.expr, any_call: bool) -> ast.expr:
        """So that an iterator can be made again, from the values that it was made from."""
        if not isinstance(node, ast.Call) or name_of(node) in _GIVE_NO_ITERATOR:
            return node
        is_bar, makes_one = name_of(node) == "tqdm", self._makes_an_iterator(node)
        if is_bar or makes_one:
            node.args = [self._recorded(one, any_call) for one in node.args]
        if not is_bar and (makes_one or any_call):
            node.func = mark("recorded" if any_call else "recorded_if_data", node, 0, node.func)
        return node


class _Sweep(ast.NodeTransformer):
    """Has each training in a comprehension recorded, since nothing else can reach its results."""

    def __init__(self, callees: Callees, site: Site) -> None:
        self._callees, self._site = callees, site

    def visit_Call(self, call: ast.Call) -> ast.AST:
        if self._callees.trains_itself(call):
            return mark("result", call, self._site, call)
        return self.generic_visit(call)

    def visit_Lambda(self, function: ast.Lambda) -> ast.AST:
        return function


def _may_be_marked(node: Any) -> bool:
    if isinstance(node, ast.ClassDef):
        return True
    decorators = " ".join(map(ast.unparse, node.decorator_list))
    is_plain = isinstance(node, ast.FunctionDef) and not calls.is_generator(node)
    return is_plain and node.name != "forward" and not _COMPILES.search(decorators)


def _steps_its_target(loop: ast.For | ast.While) -> bool:
    """As `for opt in optimizers: opt.step()` does, which is one step of the loop around it."""
    targets = set(names_in(getattr(loop, "target", ast.Pass()), ast.Store))
    steps = (call for call in calls.calls_in(loop) if name_of(call) == "step")
    stepped = (
        # An argument may be a batch, as in `step(x)`.
        "opt" in name or "sched" in name or (len(name) == 1 and part is call.func)
        for call in steps
        for part in (call.func, *call.args)
        for name in targets.intersection(names_in(part, ast.Load))
    )
    return not calls.has_backward(loop) and any(stepped)


def blocks_of(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
        for field in ("body", "orelse", "finalbody"):
            if type(block := getattr(part, field, None)) is list:
                yield block


def expressions_of(statement: ast.AST) -> list[ast.AST]:
    """Its own, without those of the statements inside it."""
    parts = (one for one in ast.iter_child_nodes(statement) if not isinstance(one, ast.stmt))
    own = (one for one in parts if not isinstance(one, ast.ExceptHandler | ast.match_case))
    return [node for part in own for node in calls.own_nodes(part)]
