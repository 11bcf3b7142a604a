"""Reads from code which variables it may read and bind. None of it is run."""

import ast
import contextlib
import dis
import functools
import inspect
import linecache
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ddpkernel.rank.state import digest
from ddpkernel.rank.state.definitions import is_from_a_cell
from ddpkernel.rank.state.find import KEPT, captured, is_a

UNPACKS = "**"  # among the words of code that passes on all of a dictionary
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


class Uses(NamedTuple):
    reads: frozenset[str]
    binds: frozenset[str]
    words: frozenset[str]  # all its names, attributes and short strings

    def __or__(self, other: Any) -> "Uses":
        return Uses(*(ours | theirs for ours, theirs in zip(self, other, strict=True)))


def of_statement(node: ast.stmt, code: types.CodeType, namespace: Mapping[str, Any]) -> Uses:
    return _followed(_scan(code, True, not isinstance(node, _DEFINITIONS)), namespace)


def of_expression(node: ast.expr, namespace: Mapping[str, Any]) -> Uses:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    code = compile(ast.Expression(node), "", "eval", flags, dont_inherit=True)
    return _followed(_scan(code, True, True), namespace)


def _followed(uses: Uses, namespace: Mapping[str, Any]) -> Uses:
    """With those of the functions and classes from cells that it names."""
    seen: frozenset[str] = frozenset()
    while new := uses.reads - seen:
        seen = uses.reads
        for code in {code for name in new for code in _code_of(namespace.get(name))}:
            uses |= _scan(code, False, True)
    return uses


@functools.lru_cache(maxsize=1024)
def _scan(code: types.CodeType, is_top: bool, runs_functions: bool) -> Uses:
    reads, binds, words = set(), set(), set(code.co_names)
    for instruction in dis.get_instructions(code):
        action, _, scope = instruction.opname.partition("_")
        if action == "LOAD" and scope in ("NAME", "GLOBAL"):
            reads.add(instruction.argval)
        elif action in ("STORE", "DELETE") and (scope == "GLOBAL" or (scope == "NAME" and is_top)):
            binds.add(instruction.argval)
        elif instruction.opname == "DICT_MERGE":
            words.add(UNPACKS)
    for text in (constant for constant in code.co_consts if type(constant) is str):
        if "get_ipython" in code.co_names:  # it is a magic's own code
            reads.update(found := re.findall(r"\w+", text))
            words.update(found)
        elif text.isidentifier():
            words.add(text)
    uses = Uses(frozenset(reads), frozenset(binds), frozenset(words))
    for inner in (constant for constant in code.co_consts if type(constant) is types.CodeType):
        if runs_functions or not inner.co_flags & inspect.CO_NEWLOCALS:
            uses |= _scan(inner, False, runs_functions)
    return uses


def _code_of(value: Any, depth: int = 3) -> list[types.CodeType]:
    if is_a(value, types.FunctionType | types.MethodType | functools.partial):
        own = [value.__code__] if is_from_a_cell(value) else []
        # A decorator's wrapper holds the function that does the work.
        inner = (part for _, part in captured(value) if depth and callable(part))
        return own + [code for part in inner for code in _code_of(part, depth - 1)]
    kind = value if is_a(value, type) else type(value)
    members = (one for base in kind.__mro__ if is_from_a_cell(base) for one in vars(base).values())
    functions = (one for one in members if is_a(one, types.FunctionType))
    return [code for one in functions for code in _code_of(one, min(depth, 1))]


@functools.lru_cache(maxsize=1024)
def text_digest(code: types.CodeType) -> str:
    """Equal for the same statement in another cell, or on another line."""
    constants = [text_digest(c) if type(c) is types.CodeType else c for c in code.co_consts]
    return digest.of_bytes(code.co_code, ascii((code.co_names, constants)).encode())


def bound_by_each_step(statement: ast.stmt, stack: Sequence[types.FrameType]) -> set[str]:
    """The variables that an iteration binds before it reads them, such as its batch and its loss.

    `stack` has the user's frames at a step, the innermost first.
    """
    names: set[str] = set()
    for frame in stack:
        is_function = frame.f_locals is not frame.f_globals
        own = {*frame.f_code.co_varnames, *frame.f_code.co_cellvars} if is_function else set()
        text = "".join(linecache.getlines(frame.f_code.co_filename))
        loop = _innermost_loop(statement if frame is stack[-1] else _parsed(text), frame.f_lineno)
        bound = set(bound_first(loop)) if loop else own
        names |= {f"{KEPT}.{name}" if name in own else name for name in bound}
        if loop:
            return names
    return set()


@functools.lru_cache(maxsize=8)
def _parsed(text: str) -> ast.AST:
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.parse(text)
    return ast.Pass()


def _innermost_loop(tree: ast.AST, line: int) -> Any:
    loop, nodes = None, [tree]
    for node in nodes:  # outermost first
        if getattr(node, "lineno", line) <= line <= (getattr(node, "end_lineno", 0) or line):
            if isinstance(node, _LOOPS + _DEFINITIONS):
                loop = node if isinstance(node, _LOOPS) else None
            nodes += ast.iter_child_nodes(node)
    return loop


def bound_first(loop: Any) -> Iterator[str]:
    yield from names_in(getattr(loop, "target", ast.Pass()), ast.Store)
    met, pending = set(names_in(getattr(loop, "test", ast.Pass()), ast.Load)), list(loop.body)
    while pending:
        if isinstance(node := pending.pop(0), ast.With):
            pending[:0] = node.body
            continue
        met.update(names_in(node, ast.Load))
        stored = set(names_in(node, ast.Store))
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.For):
            yield from stored - met
        met |= stored


def altered_by(statement: ast.stmt) -> set[str]:
    """The variables that it assigns into, or on which it calls a method and drops the result."""
    roots = set()
    for node in () if isinstance(statement, _DEFINITIONS) else ast.walk(statement):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            roots.add(root_of(node))
        elif isinstance(node, ast.Expr) and isinstance(
            getattr(node.value, "func", 0), ast.Attribute
        ):
            roots.add(root_of(node.value))
    return roots


def root_of(node: ast.AST) -> str:
    """The variable with which an expression such as `a.b[c].d()` begins."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def names_in(tree: ast.AST, use: type) -> Iterator[str]:
    return (n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, use))
