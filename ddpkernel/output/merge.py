"""Merges the ranks' sequences into one, from which each can be read back whole and in order."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, repeat, zip_longest
from typing import NamedTuple

from ddpkernel.output.units import Unit
from ddpkernel.protocol.ranksets import Ranks


class Entry(NamedTuple):
    ranks: Ranks
    unit: Unit


class _Cursor:
    """Walks the sequence that some ranks have in common."""

    def __init__(self, ranks: Ranks, units: Sequence[Unit]) -> None:
        self.ranks = ranks
        self.units = units
        self.position = 0
        self.remaining = Counter(units)


def merge(by_rank: Mapping[int, Sequence[Unit]]) -> Iterator[Entry]:
    """Takes one unit from each rank in turn, holding a rank back while others can catch up."""
    sharing: dict[tuple[Unit, ...], list[int]] = {}
    speaking = tuple(rank for rank in sorted(by_rank) if by_rank[rank])
    first = by_rank[speaking[0]] if speaking else ()
    if all(by_rank[rank] == first for rank in speaking[1:]):
        return map(tuple.__new__, repeat(Entry), zip(repeat(speaking), first))  # in C, for floods
    for rank in speaking:
        sharing.setdefault(tuple(by_rank[rank]), []).append(rank)
    return _interleave([_Cursor(tuple(ranks), units) for units, ranks in sharing.items()])


def _interleave(cursors: list[_Cursor]) -> Iterator[Entry]:
    if len(set().union(*(cursor.remaining for cursor in cursors))) == sum(
        len(cursor.remaining) for cursor in cursors
    ):  # no two have anything in common, so none is ever held back
        turns = zip_longest(*(zip(repeat(cursor.ranks), cursor.units) for cursor in cursors))
        yield from map(tuple.__new__, repeat(Entry), filter(None, chain.from_iterable(turns)))
        return
    remaining = Counter(chain.from_iterable(cursor.units for cursor in cursors))
    while cursors:
        heads: dict[Unit, list[_Cursor]] = {}
        for cursor in cursors:
            heads.setdefault(cursor.units[cursor.position], []).append(cursor)
        ready = [unit for unit, at in heads.items() if _ready(unit, at, cursors, remaining[unit])]
        # If ranks put units in opposite orders, none is ready, and the lowest rank goes first.
        for unit in ready or [next(iter(heads))]:
            at = heads[unit]
            remaining[unit] -= len(at)
            for cursor in at:
                cursor.remaining[unit] -= 1
                cursor.position += 1
            ranks = at[0].ranks if len(at) == 1 else tuple(sorted(r for c in at for r in c.ranks))
            yield Entry(ranks, unit)
        cursors = [cursor for cursor in cursors if cursor.position < len(cursor.units)]


def _ready(unit: Unit, at: list[_Cursor], cursors: list[_Cursor], remaining: int) -> bool:
    """Whether no other rank has this very occurrence of the unit still to come."""
    counts = [cursor.remaining[unit] for cursor in at]
    if remaining - sum(counts) < max(counts):
        return True
    most, here = max(counts), set(at)
    return all(cursor in here or cursor.remaining[unit] < most for cursor in cursors)
