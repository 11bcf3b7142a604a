"""Fits a position from a save to a rank that did not write it, or to another number of ranks."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from ddpkernel.boundary import contained
from ddpkernel.rank.loops import calls, routes
from ddpkernel.rank.loops.calls import name_of
from ddpkernel.rank.loops.marking import blocks_of
from ddpkernel.rank.loops.redefinitions import is_a_script
from ddpkernel.rank.state.constructors import Membership
from ddpkernel.rank.state.find import attributes, is_a, is_scalar
from ddpkernel.rank.state.position import Frame, Position
from ddpkernel.rank.state.undo import mapping_of
from ddpkernel.rank.statements.uses import names_in

_NAMES = (
    re.compile(r"(global_|ddp_|world_)?rank"),
    re.compile(r"(ddp_)?local_rank|gpu(_id)?|device(_id)?"),
    re.compile(r"(ddp_)?world_size|num_processes"),
)
_OF_THE_PLACE = re.compile(r"get_rank|get_world_size|RANK|WORLD_SIZE|process_index|_main_process")
_PURE = (
    "int",
    "max",
    "min",
    "len",
    "get",
    "getenv",
    "get_rank",
    "get_world_size",
    "device",
    "format",
)


def fit(position: Position, source: Membership, here: Membership) -> list[str]:
    """Returns the locals that came from the rank or the size, and keep their old values."""
    stale: list[str] = []
    for frame in position.frames:
        if frame.scope.qualified_name or is_a_script(frame):
            values = frame.locals if frame.scope.qualified_name else frame.globals
            stale += _compute_again(frame, values, set(_renumber(values, source, here)))
    if source.world_size != here.world_size:
        position.undo.cursors = [(one, one.rescaled(count)) for one, count in position.undo.cursors]
    return stale


def _renumber(values: dict[str, Any], source: Membership, here: Membership) -> Iterator[str]:
    objects = [one for one in values.values() if _is_a_record(one)]
    for holder in (values, *map(mapping_of, objects)):
        for name, value in holder.items():
            for pattern, old, new in zip(_NAMES, source, here, strict=True):
                if type(value) is int and value == old != new and pattern.fullmatch(str(name)):
                    holder[name] = new
                    yield name


def _is_a_record(value: Any) -> bool:
    is_own = type(value).__module__ in ("__main__", "argparse", "types") and attributes(value)
    return bool(is_own) and not is_a(value, type)


def _compute_again(frame: Frame, values: dict[str, Any], changed: set[str]) -> Iterator[str]:
    path = routes.path_to(frame.scope.node, frame.statement)
    looped = {
        n for node in path if isinstance(node, calls.LOOPS) for n in names_in(node, ast.Store)
    }
    scratch = dict(values)
    changed |= {"rank", "local_rank", "world_size"} - values.keys()
    for node, is_sure in _assignments(frame.scope.node, frame.statement[0], True):
        words = {name_of(one) for one in ast.walk(node.value) if not isinstance(one, ast.Call)}
        if words.isdisjoint(changed) and not _OF_THE_PLACE.search(ast.unparse(node.value)):
            continue
        name, is_done = name_of(node.targets[0]), False
        is_pure = all(name_of(call) in _PURE for call in calls.calls_in(node.value))
        if is_pure and is_sure and type(node.targets[0]) is ast.Name and name not in looped:
            with contained:  # it is named instead
                code = compile(ast.Expression(node.value), frame.scope.file, "eval")
                scratch[name], is_done = eval(code, frame.globals, scratch), True
        if is_done:
            changed.add(name)
            values.update({name: scratch[name]} if name in values else {})
        elif name in values and not _sees_to_itself(values[name]):
            yield name


def _sees_to_itself(value: Any) -> bool:
    """Samplers, loaders and models are fitted to their rank as they are loaded."""
    is_torchs = any(base.__module__.startswith("torch") for base in type(value).__mro__)
    return is_torchs and not is_scalar(value) and not hasattr(value, "shape")


def _assignments(holder: ast.AST, before: int, is_sure: bool) -> Iterator[tuple[ast.Assign, bool]]:
    """Those above that line, each with whether it is known to have run."""
    for block in blocks_of(holder):
        for node in (one for one in block if one.lineno < before):
            if isinstance(node, ast.Assign):
                yield node, is_sure
            elif not isinstance(node, (*calls.FUNCTIONS, ast.ClassDef)):
                is_around = before <= (node.end_lineno or 0)
                sets_up = bool(
                    _OF_THE_PLACE.search(ast.unparse(ast.Module(getattr(node, "body", []), [])))
                )
                for one, sure in _assignments(node, before, is_sure and (is_around or sets_up)):
                    is_other_branch = one.lineno >= min(
                        (n.lineno for n in getattr(node, "orelse", ())), default=before
                    )
                    if is_around or not (sets_up and is_other_branch):
                        yield one, sure
