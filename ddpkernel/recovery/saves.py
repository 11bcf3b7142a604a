"""Decides which ranks hold a whole training state, and who writes which part of it."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ddpkernel.protocol.errors import SaveError
from ddpkernel.protocol.ranksets import Ranks, name_ranks
from ddpkernel.protocol.saves import Box, Inventory, Item, variant_key

Inventories = Mapping[int, Inventory]
_Copy = dict[int, Item]  # one value of a key, by the ranks that have a part of it


def whole_ranks(
    inventories: Inventories, world_size: int, replacements: Collection[int], replicated: bool
) -> Ranks:
    """Those to save from. Raises SaveError if the others held something that these lack.

    `replicated` says that the ranks were seen to train alike, whatever kind the model is.
    """
    ranks = set(inventories)
    steppings = [(n, one) for found in inventories.values() for n, one in found.optimizers.items()]
    trained = [(name, one) for name, one in steppings if one.steps or one.torn]
    for name in {name for name, _ in trained}:
        parts = {
            r: found.optimizers[name]
            for r, found in inventories.items()
            if name in found.optimizers
        }
        if spoiled := [rank for rank, one in parts.items() if one.spoiled]:
            raise SaveError(
                f"a step of `{name}` may have run on unreduced gradients on {name_ranks(spoiled)}. "
                "`%ddp resume` goes back to a save."
            )
        furthest = max((one.steps for one in parts.values() if not one.torn), default=0)
        shared = replicated or any(one.spans_world for one in parts.values())
        ranks -= {r for r, one in parts.items() if one.torn or (shared and one.steps < furthest)}
        ranks -= set(replacements) - parts.keys()
    models = {name for found in inventories.values() for name in found.models}
    ranks -= {r for r in replacements if r in inventories and models and not inventories[r].models}
    if missing := [rank for rank in range(world_size) if rank not in ranks]:
        lacks = f"{name_ranks(missing)} died, or did not finish the last step"
        if not ranks:
            raise SaveError("no rank holds a whole step.")
        for name, one in trained:
            if one.partitioned or not (one.spans_world or replicated):
                raise SaveError(f"{lacks}, and no other rank has the same part of `{name}`.")
        for key, copies in _copies({rank: inventories[rank] for rank in ranks}).items():
            if not all(map(_is_complete, copies)):
                raise SaveError(f"{lacks}, and no other rank has the same shard of `{key}`.")
    return tuple(sorted(ranks))


def _copies(inventories: Inventories) -> dict[str, list[_Copy]]:
    by_owners: dict[str, dict[Ranks, _Copy]] = {}
    for rank in sorted(inventories):
        for item in inventories[rank].items:
            by_owners.setdefault(item.key, {}).setdefault(item.owners, {})[rank] = item
    return {key: list(copies.values()) for key, copies in by_owners.items()}


def _is_complete(copy: _Copy) -> bool:
    boxes = {box for item in copy.values() for box in item.boxes}
    shape = next(iter(copy.values())).shape
    return sum(math.prod(size) for _, size in boxes) == math.prod(shape)


class Shares(NamedTuple):
    keys: dict[int, dict[str, str]]  # what each rank writes, and under which key
    variants: dict[str, list[Ranks]]
    by_rank: tuple[str, ...]  # the parameters among those, and those that only some ranks have


def share_out(inventories: Inventories) -> Shares:
    """Each distinct value is written once, by whoever has it and has the least to write."""
    keys: dict[int, dict[str, str]] = {rank: {} for rank in inventories}
    variants, by_rank, load = {}, [], Counter[int]()
    models = {name for found in inventories.values() for name in found.models}
    everywhere = tuple(f"{n}." for n in models if all(n in f.models for f in inventories.values()))
    for key, copies in _copies(inventories).items():
        distinct: dict[object, _Copy] = {}
        for copy in copies:
            contents = frozenset((i.shape, i.boxes, i.digest) for i in copy.values())
            distinct.setdefault(contents, {}).update(copy)
        if len(distinct) > 1:
            variants[key] = [tuple(copy) for copy in distinct.values()]
        partial = sum(map(len, copies)) < len(inventories) and key.startswith(everywhere)
        if next(iter(copies[0].values())).is_parameter and (key in variants or partial):
            by_rank.append(key)
        for index, copy in enumerate(distinct.values()):
            holders: dict[tuple[Box, ...], list[int]] = {}
            for rank, item in copy.items():
                holders.setdefault(item.boxes, []).append(rank)
            for ranks in holders.values():
                writer = min(ranks, key=load.__getitem__)
                load[writer] += copy[writer].size
                keys[writer][key] = variant_key(key, tuple(copy), index)
    return Shares(keys, variants, tuple(by_rank))
