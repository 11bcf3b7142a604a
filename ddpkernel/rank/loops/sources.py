"""Compiles the user's code with its marks, and finds again the syntax of code that is running."""

import ast
import contextlib
import functools
import linecache
import re
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager

from ddpkernel.boundary import contained
from ddpkernel.rank import frames, patches
from ddpkernel.rank.loops import libraries
from ddpkernel.rank.loops.calls import Callees
from ddpkernel.rank.loops.marking import MARKS_NAME, marked, parsed, placed
from ddpkernel.rank.state.position import Scope

_IMPORT = f"from ddpkernel.rank.loops.marks import MARKS as {MARKS_NAME}"
_MOST_FILES = 32  # whose syntax is kept
_NAMED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_WORTH_PARSING = re.compile(rb"step|train|fit|learn|optim|epoch|iter\(|cycle\(|yield")


class Sources:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self.callees = Callees()
        self.callees.namespace = namespace
        self._learnt: set[str] = set()
        self._trees: dict[int, Any] = {}  # by the ids of their code
        patches.wrap("importlib.machinery:SourceFileLoader.get_code", self._marking_own_modules)

    def compile_marked(
        self,
        tree: Any,
        file: str,
        compiler: Callable[[Any], types.CodeType],
        is_a_file: bool = False,
    ) -> types.CodeType:
        """Looking at the code must never keep it from running, or change its SyntaxError."""
        with contained:
            self._learn_cells(file)
            self.callees.learn(tree)
            if (result := marked(tree, self.callees)) is not tree:
                if is_a_file:
                    _import_marks(result)
                return compiler(result)
        return compiler(tree)

    def remember(self, code: types.CodeType, tree: ast.AST | Scope) -> types.CodeType:
        """A variant of a function is remembered with the scope that it stands for."""
        for one in _all_code(code):
            is_inner = isinstance(tree, Scope) and one is not code
            self._trees[id(one)] = tree.node if is_inner else tree  # type: ignore[union-attr]
            weakref.finalize(one, self._trees.pop, id(one), None).atexit = False
        return code

    def compile_file(self, source: bytes | str, file: str) -> types.CodeType:
        tree = ast.parse(source, file)
        plain = functools.partial(compile, filename=file, mode="exec", dont_inherit=True)
        code = self.compile_marked(tree, file, plain, is_a_file=True)
        return self.remember(code, Scope(tree, file, is_a_file=True))

    def knows(self, code: types.CodeType) -> bool:
        file = code.co_filename
        is_ours = id(code) in self._trees or file in frames.cell_files
        return is_ours or frames.is_users_file(file) or libraries.is_on_the_way(file)

    def callees_in(self, file: str) -> Callees:
        return libraries.CALLEES if libraries.is_on_the_way(file) else self.callees

    def scope_of(self, code: types.CodeType) -> Scope | None:
        tree = self._trees.get(id(code))
        if isinstance(tree, Scope):
            return tree
        if code.co_name == "<module>":
            return tree and Scope(tree, code.co_filename)
        functions = _by_name_and_line(tree or syntax_of(code.co_filename))
        if found := functions.get((code.co_name, code.co_firstlineno)):
            return Scope(found[0], code.co_filename, found[1])
        return None

    def _learn_cells(self, running: str) -> None:
        """Those whose functions came from a save or a copy."""
        self._learnt.add(running)
        for file in frames.cell_files.keys() - self._learnt:
            self._learnt.add(file)
            self.callees.learn(syntax_of(file))

    def _marking_own_modules(self, real: Any) -> Any:
        @functools.wraps(real)
        def get_code(loader: Any, name: str) -> Any:
            code = real(loader, name)  # which keeps __pycache__ as it would be without us
            if libraries.has_loops(file := code.co_filename):
                libraries.mark(tree := ast.parse(loader.get_data(file), file))
                _import_marks(tree)
                return compile(tree, file, "exec", dont_inherit=True)
            if frames.is_users_file(file):
                with contextlib.suppress(OSError, SyntaxError, ValueError):
                    if _WORTH_PARSING.search(source := loader.get_data(file)):
                        return self.compile_file(source, file)
            return code

        return get_code


def _import_marks(module: ast.Module) -> None:
    at = int(ast.get_docstring(module) is not None)
    while getattr(module.body[at], "module", "") == "__future__":
        at += 1
    [statement] = parsed(_IMPORT).body
    module.body.insert(at, placed(statement, module.body[at]))


def _all_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if type(inner) is types.CodeType:
            yield from _all_code(inner)


def syntax_of(file: str) -> ast.AST:
    return _parse("".join(linecache.getlines(file)), file in frames.cell_files)


@functools.lru_cache(maxsize=_MOST_FILES)
def _parse(text: str, is_cell: bool) -> ast.AST:
    blank = "\n" * (len(text) - len(text.lstrip("\n")))  # IPython would drop them
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.parse(blank + TransformerManager().transform_cell(text) if is_cell else text)
    return ast.Module([], [])


@functools.lru_cache(maxsize=_MOST_FILES)
def _by_name_and_line(tree: ast.AST) -> dict[tuple[str, int], tuple[Any, str]]:
    found: dict[tuple[str, int], tuple[Any, str]] = {}
    for node, name in functions_in(tree):
        first = min(one.lineno for one in (node, *getattr(node, "decorator_list", ())))
        found.setdefault((getattr(node, "name", "<lambda>"), first), (node, name))
    return found


def functions_in(node: ast.AST, prefix: str = "") -> Iterator[tuple[Any, str]]:
    """Each with its qualified name."""
    for child in ast.iter_child_nodes(node):
        name = prefix + getattr(child, "name", "<lambda>") if isinstance(child, _NAMED) else ""
        if isinstance(child, ast.FunctionDef | ast.Lambda):
            yield child, name
        inner = f"{name}." if isinstance(child, ast.ClassDef) else f"{name}.<locals>."
        yield from functions_in(child, inner if name else prefix)
