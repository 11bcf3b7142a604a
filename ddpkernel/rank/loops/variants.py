"""Makes the variant of a function, a script or a statement that begins at a position.

It is the marked code, with each choice on the way to that position made for it while
`MARKS.entering` is set. From there on it is the same code, so later iterations run as they are.

    for epoch in range(3):          for ITEM in (entering.loop(...) if entering else ...):
        total = 0                       if not entering: epoch = ITEM; total = 0
        total += train(epoch)           total += entering.enter() if entering else train(epoch)
"""

import ast
import copy
import types
from collections.abc import Collection, Sequence
from typing import Any, cast

from ddpkernel.rank.loops import calls, routes
from ddpkernel.rank.loops.calls import LOOPS, Callees, name_of
from ddpkernel.rank.loops.marking import (
    attribute,
    blocks_of,
    is_mark,
    marked,
    parsed,
    placed,
    site_of,
)
from ddpkernel.rank.state.find import is_a, is_among
from ddpkernel.rank.state.position import Frame, Site
from ddpkernel.rank.statements.uses import bound_first

_ITEM = "__ddp_item__"


def _entering(method: str, *arguments: Any) -> ast.expr:
    given = [one if isinstance(one, ast.expr) else ast.Constant(one) for one in arguments]
    return ast.Call(ast.Attribute(attribute("entering"), method, ast.Load()), given, [])


def _choice(while_entering: ast.expr, otherwise: ast.expr) -> ast.expr:
    return placed(ast.IfExp(attribute("entering"), while_entering, otherwise), otherwise)


def _if(entering: bool, body: list[ast.stmt], near: ast.AST) -> list[ast.stmt]:
    test = attribute("entering") if entering else ast.UnaryOp(ast.Not(), attribute("entering"))
    return [placed(ast.If(test, body, []), near)] if body else []


class Variant:
    def __init__(
        self, frame: Frame, callees: Callees, ends_at: str, run_anyway: Collection[Site] = ()
    ) -> None:
        """`ends_at` is the position's kind in its last frame, and otherwise empty."""
        self._frame, self._ends_at, self._run_anyway = frame, ends_at, run_anyway
        tree = marked(frame.scope.node, callees, frame.loops)
        self.tree = tree = copy.deepcopy(tree) if tree is frame.scope.node else tree
        if isinstance(tree, ast.Expression | ast.Lambda):
            self._replace_call(tree)
        else:
            self._enter(tree.body)

    def _leads_there(self, node: ast.AST) -> bool:
        statements = (one for one in ast.walk(node) if isinstance(one, ast.stmt))
        return any(site_of(one) == self._frame.statement and not is_mark(one) for one in statements)

    def _enter(self, block: list[ast.stmt]) -> None:
        at = next(at for at, node in enumerate(block) if self._leads_there(node))
        before = [
            guarded
            for node in block[:at]
            for guarded in (
                [node] if site_of(node) in self._run_anyway else _if(False, [node], block[at])
            )
        ]
        block[: at + 1] = [*before, *self._statement(block[at])]

    def _statement(self, node: Any) -> list[ast.stmt]:
        is_last = site_of(node) == self._frame.statement and not is_mark(node)
        if is_mark(node) and site_of(node) == self._frame.statement and self._ends_at != "top":
            is_last = True  # the `with` around a loop that has yet to begin
        if is_last and self._ends_at == "statement":
            return [*_if(True, [ast.Expr(_entering("arrive", site_of(node)))], node), node]
        if isinstance(node, LOOPS):
            return self._loop(node, is_last)
        if is_last:
            self._replace_call(node)
            return [node]
        inner = next(block for block in blocks_of(node) if any(map(self._leads_there, block)))
        if isinstance(node, ast.If):
            node.test = _choice(ast.Constant(inner is node.body), node.test)
        elif isinstance(node, ast.With):
            self._keep_managers(node)
        elif inner is not node.body:  # the `else` of a `try`
            node.body = _if(False, node.body, node)
        self._enter(inner)
        return [node]

    def _loop(self, loop: ast.For | ast.While, is_last: bool) -> list[ast.stmt]:
        about = site_of(loop), tuple(sorted(set(bound_first(loop))))
        taken_up = _entering("loop", about, is_last)
        if not is_last:
            self._enter(loop.body)
        if isinstance(loop, ast.While):
            loop.test = _choice(ast.Constant(True), loop.test)
            return [*_if(True, [ast.Expr(taken_up)], loop), loop]
        loop.iter = _choice(taken_up, loop.iter)
        if not is_last:
            bind = _if(False, [ast.Assign([loop.target], ast.Name(_ITEM, ast.Load()))], loop)
            loop.target = placed(ast.Name(_ITEM, ast.Store()), loop)
            loop.body[:0] = [*bind, placed(ast.Delete([ast.Name(_ITEM, ast.Del())]), loop)]
        return [loop]

    def _keep_managers(self, node: ast.With) -> None:
        """A file has been opened again at its place, and to call `open` would empty it."""
        frame = self._frame
        for item in node.items:
            if isinstance(name := item.optional_vars, ast.Name):
                old = frame.locals.get(name.id, frame.globals.get(name.id))
                if hasattr(type(old), "fileno") and hasattr(type(old), "closed"):
                    item.context_expr = _choice(ast.Name(name.id, ast.Load()), item.context_expr)
                elif is_among(type(old), "tqdm.tqdm") and "desc" in vars(old):
                    bar = _entering("bar", ast.Name(name.id, ast.Load()))
                    item.context_expr = _choice(bar, item.context_expr)

    def _replace_call(self, statement: ast.AST) -> None:
        if self._frame.call is not None or self._ends_at == "result":
            _Call(self._frame).generic_visit(statement)


class _Call(ast.NodeTransformer):
    def __init__(self, frame: Frame) -> None:
        self._frame = frame

    def generic_visit(self, node: ast.AST) -> ast.AST:
        for name, part in ast.iter_fields(node):
            is_a_block = type(part) is list and part and isinstance(part[0], ast.stmt)
            if type(part) is list and not is_a_block:
                part[:] = [self.visit(one) if isinstance(one, ast.AST) else one for one in part]
            elif isinstance(part, ast.AST):
                setattr(node, name, self.visit(part))
        return node

    def visit_Call(self, call: Any) -> ast.AST:
        if is_mark(call) and name_of(call) == "sweep" and call.args[0].value in self._frame.sweeps:
            return _choice(_entering("sweep", call.args[0].value), call)
        if is_mark(call) and name_of(call) == "result" and self._frame.call is None:
            call.args[1] = _choice(_entering("enter", ""), call.args[1])
            return cast(ast.AST, call)
        if is_mark(call) or routes.end_of(call) != self._frame.call:
            return self.generic_visit(call)
        entered = ast.copy_location(_entering("enter", name_of(call)), call)
        return _choice(entered, call)


def function_code(tree: Any, frame: Frame, given: Sequence[str], shared: Sequence[str]) -> Any:
    """It takes the `given` locals as arguments, and has the `shared` ones in a closure."""
    body = tree.body if is_a(tree.body, list) else [placed(ast.Return(tree.body), tree)]
    own = [node for one in body for node in calls.own_nodes(one)]
    named_global = [name for node in own if type(node) is ast.Global for name in node.names]
    for node in (
        node for node in own if isinstance(node, ast.Global | ast.Nonlocal | ast.AnnAssign)
    ):
        _without_declaration(node)
    *outer, name = frame.scope.qualified_name.replace("<lambda>", "_").split(".")
    # Inside a class of that name, so that private names and `super()` mean the same.
    in_class = next((one for one in reversed(outer) if one != "<locals>"), "_")
    lines = [
        f"def _({', '.join(shared)}):",
        " pass" if in_class in shared else f" global {in_class}",
        f" class {in_class}:",
        f"  def {name}({', '.join(given)}):",
        f"   global {', '.join(named_global)}" if named_global else "   pass",
        f"   nonlocal {', '.join(shared)}" if shared else "   pass",
    ]
    module: Any = parsed("\n".join(lines))
    function = placed(module, tree).body[0].body[1].body[0]
    function.body += body
    code = compile(module, frame.scope.file, "exec", dont_inherit=True)
    for _ in range(3):
        code = next(one for one in code.co_consts if type(one) is types.CodeType)
    return code.replace(co_name=frame.scope.qualified_name.rpartition(".")[2])


def _without_declaration(node: Any) -> None:
    if isinstance(node, ast.AnnAssign):
        node.simple = 0  # or a name that is now shared could not have an annotation
    else:
        node.__class__ = ast.Pass
