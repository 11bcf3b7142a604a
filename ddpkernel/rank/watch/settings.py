"""What may tell one training run from another: its optimizer's options, and small variables."""

import ast
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ddpkernel.rank import frames
from ddpkernel.rank.loops import routes, sources
from ddpkernel.rank.state import live
from ddpkernel.rank.state.find import parameter_groups, variables
from ddpkernel.rank.training.counters import fields_of

_LONGEST, _MOST = 40, 200
_OURS = ("rank", "local_rank", "world_size")


def of_optimizer(number: int, optimizer: Any) -> dict[str, str]:
    """As it takes its first step. They go by no variable's name, which may differ between runs."""
    name = "optimizer" + f" {number}" * (number > 1)
    found = {name: type(live.local_optimizer(optimizer)).__name__}
    for at, group in enumerate(parameter_groups(optimizer)[:8]):
        options = dict(group)
        if repr(options.get("initial_lr")) == repr(options.get("lr")):  # there is no warm-up
            options.pop("initial_lr", None)
        prefix = name + f"[{at}]" * (at > 0)
        found |= {f"{prefix}.{key}": repr(one) for key, one in options.items() if _is_small(one)}
    return found


def name_of(optimizer: Any, namespace: Mapping[str, Any]) -> str:
    """The variable that has it, if any does."""
    stack = frames.callers()
    own = (
        frames.take_locals(f, ())
        for f in stack
        if f.f_code.co_filename in frames.cell_files and routes.is_function(f.f_code)
    )
    for scope in (namespace, *own):
        for name, value in variables(scope).items():
            if value is optimizer:
                return name
    return "optimizer"


def of_variables(
    namespace: Mapping[str, Any], results: Collection[str], secrets: Collection[str]
) -> dict[str, str]:
    """`results` came from earlier training, unless a loop around this one has bound them."""
    stack = frames.callers()[::-1]
    swept = {name for frame in stack[:1] for name in _targets_around(frame)}
    named = {n: v for n, v in variables(namespace).items() if n in swept or n not in results}
    for frame in stack:
        if routes.is_function(frame.f_code) and frame.f_code.co_filename in frames.cell_files:
            named |= frames.take_locals(frame, ())
    small = (
        (path, repr(value))
        for name, whole in named.items()
        if name.isidentifier() and name[0] != "_" and name not in _OURS
        for path, value in ((name, whole), *((name + s, one) for s, one in fields_of(whole)))
        if _is_small(value) and not any(secret in repr(value) for secret in secrets)
    )
    return dict(list(small)[-_MOST:])


def _targets_around(frame: Any) -> Iterator[str]:
    """Of the `for` loops of a cell that its line is in."""
    tree = sources.syntax_of(frame.f_code.co_filename)
    for loop in (node for node in ast.walk(tree) if isinstance(node, ast.For)):
        if loop.lineno <= frame.f_lineno <= (loop.end_lineno or 0):
            yield from (node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name))


def _is_small(value: Any) -> bool:
    parts = value if type(value) is tuple and 0 < len(value) <= 4 else (value,)
    if not all(type(part) in (bool, int, float, str, type(None)) for part in parts):
        return False
    return all(len(p) < _LONGEST for p in parts if type(p) is str) and len(repr(value)) <= _LONGEST
