"""Follows which values come from the rank or the world size, so that new ranks get theirs."""

import ast
import dataclasses
import types
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ddpkernel.protocol.journal import Target
from ddpkernel.rank.state.find import field_of, holds_training, is_a
from ddpkernel.rank.statements import uses as code_uses
from ddpkernel.rank.statements.uses import UNPACKS, Uses

_ASKING = frozenset({
    "get_rank", "get_world_size", "world_size", "global_rank", "num_processes", "process_index",
    "RANK", "WORLD_SIZE", "DistributedSampler", "is_main_process", "is_global_zero",
})  # fmt: skip
_OF_THE_HOST = frozenset({"local_rank", "LOCAL_RANK", "local_process_index"})

Sized = dict[str, set[str]]  # variables with their fields that are so, or with none if all are


def is_sized(uses: Uses, sized: Sized) -> bool:
    return (
        "rank" in uses.reads
        or not uses.words.isdisjoint(_ASKING)
        or any(
            not sized[name] or not uses.words.isdisjoint({UNPACKS, *sized[name]})
            for name in uses.reads & sized.keys()
        )
    )


def may_be_sized(uses: Uses, sized: Sized) -> bool:
    return is_sized(uses, sized) or not uses.words.isdisjoint(_OF_THE_HOST)


def names_a_device(value: Any) -> bool:
    """What is put on it is the same for any rank, since a pickle finds the rank's own."""
    return is_a(value, torch.device) or (type(value) is str and value.startswith("cuda"))


def targets(node: ast.stmt, namespace: Mapping[str, Any], sized: Sized) -> Iterator[Target]:
    """Those that this assignment, which has just run, would give other values on another rank."""
    for (name, field), expression in _assignments(node, namespace):
        uses, value = code_uses.of_expression(expression, namespace), namespace.get(name)
        is_small = type(value) in (int, bool, str) or names_a_device(value)
        differs = is_sized(uses, sized) or (may_be_sized(uses, sized) and (field or is_small))
        if differs and not holds_training(field_of(value, field)):
            yield name, field


def _assignments(node: ast.stmt, namespace: Mapping[str, Any]) -> Iterator[tuple[Target, ast.expr]]:
    if isinstance(node, ast.ClassDef):
        for (field, _), value in (one for part in node.body for one in _assignments(part, {})):
            yield (node.name, field), value
    elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            yield from _paired(target, node.value, namespace)


def _paired(
    target: ast.expr, value: ast.expr, namespace: Mapping[str, Any]
) -> Iterator[tuple[Target, ast.expr]]:
    if isinstance(target, ast.Tuple | ast.List):
        parts = value.elts if isinstance(value, ast.Tuple | ast.List) else []
        even = len(parts) == len(target.elts) and ast.Starred not in map(type, parts)
        for at, part in enumerate(target.elts):
            yield from _paired(part, parts[at] if even else value, namespace)
    elif isinstance(target, ast.Name):
        fields = _fields(value, namespace.get(target.id)) or {"": value}
        yield from (((target.id, field), part) for field, part in fields.items())
    elif isinstance(target, ast.Attribute | ast.Subscript) and isinstance(target.value, ast.Name):
        field = getattr(target, "attr", None) or getattr(getattr(target, "slice", 0), "value", 0)
        if type(field) is str:
            yield (target.value.id, field), value


def _fields(expression: ast.expr, value: Any) -> dict[str, ast.expr]:
    """Of a record that is written out, such as a notebook's configuration."""
    keys: list[Any] = [None]
    if isinstance(expression, ast.Dict):
        keys, parts = [getattr(key, "value", None) for key in expression.keys], expression.values
    elif isinstance(expression, ast.Call) and not expression.args:
        is_record = is_a(value, dict | types.SimpleNamespace | Namespace)
        if is_record or (type(value).__module__ == "__main__" and dataclasses.is_dataclass(value)):
            keys, parts = (
                [k.arg for k in expression.keywords],
                [k.value for k in expression.keywords],
            )
    return dict(zip(keys, parts, strict=True)) if all(type(key) is str for key in keys) else {}
