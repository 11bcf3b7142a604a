"""Finds where ranks' values differ, from their digests alone."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ddpkernel.protocol.insights import Leaf, Leaves
from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.render.labels import alike

ByRank = Mapping[int, Mapping[str, Leaf]]


class Suspect(NamedTuple):
    """Ranks that agree with each other about a leaf, and not with the majority."""

    path: str
    ranks: Ranks
    leaf: Leaf | None
    majority: Ranks
    reference: Leaf | None

    @property
    def measurable(self) -> bool:
        ours, theirs = self.leaf, self.reference
        return bool(
            ours
            and theirs
            and ours.pieces
            and (ours.form, ours.layout) == (theirs.form, theirs.layout)
        )


def with_unequal_classes(replies: Mapping[int, Leaves]) -> ByRank:
    """Each rank's leaves. A class, or a module's mode, counts as one only where it differs."""
    values: dict[str, set[Leaf]] = {}
    for reply in replies.values():
        for path, leaf in reply.traits.items():
            values.setdefault(path, set()).add(leaf)
    unequal = [path for path in values if len(values[path]) > 1]
    return {
        rank: reply.leaves | {path: reply.traits[path] for path in unequal if path in reply.traits}
        for rank, reply in replies.items()
    }


def paths_of(leaves: ByRank) -> list[str]:
    return list(dict.fromkeys(path for rank in sorted(leaves) for path in leaves[rank]))


def find_suspects(leaves: ByRank) -> Iterator[Suspect]:
    for path in paths_of(leaves):
        found = {rank: own.get(path) for rank, own in leaves.items()}
        layouts = {leaf and leaf.layout for leaf in found.values()}
        if len(layouts) > 1 and any(layouts):  # shards can't be lined up
            yield from _apart(path, found, by_value=False)
            continue
        for replicas, _ in alike(found, lambda leaf: leaf.shard if leaf else ""):
            yield from _apart(path, {rank: found[rank] for rank in replicas}, by_value=True)


def _apart(path: str, found: Mapping[int, Leaf | None], by_value: bool) -> Iterator[Suspect]:
    groups = alike(
        found, lambda leaf: leaf and ((leaf.form, leaf.digest) if by_value else leaf.layout)
    )
    # In a tie, a sound value is the better reference, and then the lowest rank's.
    majority, reference = max(groups, key=lambda g: (len(g[0]), bool(g[1] and not g[1].flaws)))
    for ranks, leaf in groups:
        if ranks != majority:
            yield Suspect(path, ranks, leaf, majority, reference)


def unreplicated(leaves: ByRank) -> list[str]:
    """The leaves of which every rank holds a different part, so nothing was compared."""
    return [
        path
        for path in paths_of(leaves)
        if len(leaves) > 1
        and len({own[path].shard if path in own else "" for own in leaves.values()}) == len(leaves)
    ]
