"""Tells from names alone which calls may lead to an optimizer's step.

A guess here costs no correctness. A loop that is marked for nothing is a little slower, and one
that is missed is reported as a place where the run can't go on.
"""

import ast
import builtins
import re
from collections.abc import Iterator, Mapping
from typing import Any

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
LOOPS = (ast.For, ast.While)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# For a function that is passed in, or is a method of a class that is still to come.
_SOUNDS_LIKE_TRAINING = re.compile(r"(^|_)(train|fit|step|learn|optimi[sz]e|(?<!set_)epoch)(_|$)")
_OF_DATA = re.compile(r"torch|np|numpy|loader|batch|dl|data", re.IGNORECASE)
_MODEL = re.compile(r"model|net|module", re.IGNORECASE)
# Quick, and whole or not at all.
_LIGHT_METHODS = frozenset({
    "add", "add_scalar", "append", "argmax", "close", "cpu", "detach", "eval", "exp", "extend",
    "float", "flush", "format", "get", "get_last_lr", "info", "item", "log", "mean", "monotonic",
    "numpy", "perf_counter", "set_description", "set_postfix", "size", "step", "sum", "time",
    "tolist", "update", "write", "zero_grad", "zero_",
})  # fmt: skip
_CHANGING_METHODS = frozenset({"add", "append", "extend", "step", "update", "write"})
_HEAVY_BUILTINS = ("next", "exec", "eval", "input", "open", "breakpoint", "list", "iter")


def name_of(call: ast.AST) -> str:
    function = getattr(call, "func", call)
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Those that run when it does, in the order of the text."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, (*FUNCTIONS, ast.ClassDef)):
            yield from own_nodes(child)


def calls_in(node: ast.AST) -> Iterator[ast.Call]:
    nodes = () if isinstance(node, (*FUNCTIONS, ast.ClassDef)) else own_nodes(node)
    return (one for one in nodes if isinstance(one, ast.Call))


def has_backward(node: ast.AST) -> bool:
    return any(name_of(call) == "backward" for call in calls_in(node))


def _is_a_mode(call: ast.Call) -> bool:
    return name_of(call) == "train" and bool(
        _MODEL.search(name_of(getattr(call.func, "value", call)))
    )


def is_light(node: ast.AST) -> bool:
    """Whether a statement that fails in it has done nothing yet, as far as names can tell."""
    if isinstance(node, ast.For | ast.While | ast.With | ast.Try | ast.Match):
        return False
    if sum(name_of(call) in _CHANGING_METHODS for call in calls_in(node)) > 1:
        return False
    return all(
        (name_of(call) in _LIGHT_METHODS or _is_a_mode(call))
        if isinstance(call.func, ast.Attribute)
        else hasattr(builtins, name_of(call)) and name_of(call) not in _HEAVY_BUILTINS
        for call in calls_in(node)
    )


class Callees:
    """What the functions of each name call, over all the user's code so far."""

    def __init__(self) -> None:
        self._callees: dict[str, set[str]] = {}
        self._bound: set[str] = set(vars(builtins))
        self.batch_generators: set[str] = set()
        self.shared: set[str] = set()  # the names that some function binds outside itself
        self.namespace: Mapping[str, Any] = {}

    def learn(self, tree: ast.AST) -> None:
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                self._learn_function(node.name, node)
            elif isinstance(node, ast.ClassDef):
                self._callees.setdefault(node.name, set())
                for method in node.body:
                    if getattr(method, "name", "") == "__init__":
                        self._learn_function(node.name, method)
            elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Lambda):
                self._learn_function(name_of(node.targets[0]), node.value)
            elif isinstance(node, ast.Assign) and name_of(node.value) in ("compile", "partial"):
                wrapped = map(name_of, getattr(node.value, "args", [])[:1])
                self._callees.setdefault(name_of(node.targets[0]), set()).update(wrapped)
            if isinstance(node, ast.alias):
                self._bound.add(node.asname or node.name)
            elif isinstance(node, ast.arg):
                self._bound.add(node.arg)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self._bound.add(node.id)
            elif isinstance(node, ast.Global | ast.Nonlocal):
                self.shared.update(node.names)

    def _learn_function(self, name: str, function: Any) -> None:
        nodes = list(own_nodes(function))
        calls = (one for one in nodes if isinstance(one, ast.Call))
        self._callees.setdefault(name, set()).update(n for call in calls for n in _called_by(call))
        words = " ".join(name_of(one) for one in nodes if isinstance(one, ast.Name | ast.Attribute))
        if is_generator(function) and (_OF_DATA.search(f"{name} {words}") or name == "cycle"):
            self.batch_generators.add(name)

    def may_train(self, node: ast.AST) -> bool:
        pending = {name for call in calls_in(node) for name in _called_by(call)}
        seen: set[str] = set()
        while pending:
            seen.add(name := pending.pop())
            bare = name.lstrip(".&")
            if name == ".step":
                return True
            if bare in self._callees:
                pending |= self._callees[bare] - seen
            elif not name.startswith("&") and self._is_suspect(name, bare):
                return True
        return False

    def trains_itself(self, call: ast.Call) -> bool:
        """And not through its arguments."""
        parts = (*call.args, *call.keywords, call.func)
        return self.may_train(call) and not any(map(self.may_train, parts))

    def _is_suspect(self, name: str, bare: str) -> bool:
        is_to_come = name == bare != "" and name not in self._bound and name not in self.namespace
        return is_to_come or bool(_SOUNDS_LIKE_TRAINING.search(bare))


def _called_by(call: ast.Call) -> Iterator[str]:
    """A method begins with a dot. A function that is passed on, as to a launcher, with `&`."""
    if name_of(call) and not _is_a_mode(call):
        yield "." * isinstance(call.func, ast.Attribute) + name_of(call)
    passed = (*call.args, *(keyword.value for keyword in call.keywords))
    yield from (f"&{one.id}" for one in passed if isinstance(one, ast.Name))


def is_generator(function: ast.AST) -> bool:
    return any(isinstance(one, ast.Yield | ast.YieldFrom) for one in own_nodes(function))
