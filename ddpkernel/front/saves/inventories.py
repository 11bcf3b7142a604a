"""Decides which ranks hold a whole training state, and who writes which part of it."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from ddpkernel.protocol.errors import SaveError
from ddpkernel.protocol.ranksets import Ranks, name_ranks
from ddpkernel.protocol.saves import Contents, Inventory, Item, Manifest, variant_key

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
    for rank, found in inventories.items():
        for name in found.spoiled:
            raise SaveError(
                f"`{name}` may have been updated with unreduced gradients on rank {rank}. "
                "`%ddp resume` goes back to a save."
            )
    ranks -= {r for r in ranks & set(replacements) if _is_unfilled(r, inventories, replacements)}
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


def _is_unfilled(rank: int, inventories: Inventories, replacements: Collection[int]) -> bool:
    """Whether a rank that took a dead one's place has yet to get what the others have."""
    own, others = (
        inventories[rank],
        [one for r, one in inventories.items() if r not in replacements],
    )
    if any(one.models for one in inventories.values()):
        return not own.models
    shared = set.intersection(*(set(one.variables) for one in others)) if others else set()
    return not own.variables or not shared.issubset(own.variables)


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


class Checkpoint(NamedTuple):
    items: tuple[Item, ...]
    variants: dict[str, list[Ranks]]
    by_rank: tuple[str, ...]  # the parameters among those, and those that only some ranks have


def checkpoint_of(inventories: Inventories) -> Checkpoint:
    """Each distinct value is in it once."""
    items, variants, by_rank = list[Item](), {}, []
    models = {name for found in inventories.values() for name in found.models}
    everywhere = tuple(f"{n}." for n in models if all(n in f.models for f in inventories.values()))
    for key, copies in _copies(inventories).items():
        distinct: dict[object, _Copy] = {}
        for copy in copies:
            contents = frozenset((i.shape, i.boxes, i.pieces) for i in copy.values())
            distinct.setdefault(contents, {}).update(copy)
        if len(distinct) > 1:
            variants[key] = [tuple(copy) for copy in distinct.values()]
        partial = sum(map(len, copies)) < len(inventories) and key.startswith(everywhere)
        if next(iter(copies[0].values())).is_parameter and (key in variants or partial):
            by_rank.append(key)
        for index, copy in enumerate(distinct.values()):
            stored = variant_key(key, tuple(copy), index)
            for item in {item.boxes: item for item in reversed(copy.values())}.values():
                items.append(replace(item, key=stored, nesting=(stored,)) if index else item)
    return Checkpoint(tuple(items), variants, tuple(by_rank))


def share_out(inventories: Inventories, stored: Collection[str]) -> dict[int, tuple[str, ...]]:
    """Each new piece is written once, by whoever has it and has the least to write."""
    holders: dict[str, list[int]] = {}
    for rank, found in inventories.items():
        for piece in (piece for piece in found.pieces if piece not in stored):
            holders.setdefault(piece, []).append(rank)
    shares, load = {rank: list[str]() for rank in inventories}, Counter[int]()
    for piece, ranks in sorted(holders.items(), key=lambda one: len(one[1])):
        writer = min(ranks, key=load.__getitem__)
        load[writer] += inventories[writer].pieces[piece]
        shares[writer].append(piece)
    return {rank: tuple(pieces) for rank, pieces in shares.items()}


def contents_of(inventories: Inventories) -> Contents:
    """Of all the ranks together. Where they differ, the lowest has its way."""
    parts = [inventories[rank].contents for rank in sorted(inventories, reverse=True)]
    merged: dict[str, Any] = {}
    for field in Contents.__struct_fields__:
        values = [getattr(part, field) for part in parts]
        if isinstance(values[0], dict):
            merged[field] = {key: value for one in values for key, value in one.items()}
        else:
            merged[field] = tuple(dict.fromkeys(name for one in values for name in one))
    return Contents(**merged)


def lacking_ranks(inventories: Inventories) -> dict[str, Ranks]:
    had = {rank: set(found.variables) for rank, found in inventories.items()}
    names = sorted(set().union(*had.values()))
    return {name: tuple(rank for rank in had if name not in had[rank]) for name in names}


def own_values(inventories: Inventories, remade: Collection[str]) -> dict[int, tuple[str, ...]]:
    """For each rank, what it would lose if it died and got another's values."""
    own = {}
    for rank, found in inventories.items():
        donor = inventories[max((other for other in inventories if other != rank), default=rank)]
        differing = (name for name, one in found.lasting.items() if donor.lasting.get(name) != one)
        if names := tuple(name for name in differing if name not in remade):
            own[rank] = names
    return own


def refuse_other_size(name: str, manifest: Manifest, size: int) -> None:
    if manifest.by_rank and size != manifest.world_size:
        raise SaveError(
            f"In `{name}`, the ranks have different weights, such as `{manifest.by_rank[0]}`. "
            f"That is so in a pipeline or an ensemble, and it needs -n {manifest.world_size}."
        )
