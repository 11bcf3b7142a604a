"""Chooses a place on each rank from which all can go on together."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence

from ddpkernel.protocol.continuing import NO_FIT, PlaceSummary, Standing
from ddpkernel.protocol.saves import Contents

Places = Mapping[int, Sequence[PlaceSummary]]


def choose(places: Places, issued_before: Mapping[int, int]) -> dict[int, int] | None:
    """The latest with no collective that one rank has behind it and another ahead. By serial.

    `issued_before` has each rank's count of operations as the cell began.
    """
    if not all(places.values()):
        return None
    exact = {rank: [one for one in own if one.is_exact] for rank, own in places.items()}
    latest = {rank: own[-1] for rank, own in exact.items() if own}
    tops = {(place.steps, place.top) for place in latest.values()}
    if len(latest) == len(places) and len(tops) == 1 and all(top for _, top in tops):
        return {rank: place.serial for rank, place in latest.items()}  # whatever they have issued
    return (
        _common(exact, lambda _, place: (place.since_step, place.steps))
        or _common(exact, lambda rank, place: place.issued - issued_before[rank])
        or _common(places, lambda _, place: (place.steps, place.top) if place.top else None)
    )


def _common(places: Places, key: Callable[[int, PlaceSummary], Hashable]) -> dict[int, int] | None:
    by_key = {rank: {key(rank, one): one.serial for one in own} for rank, own in places.items()}
    for found in reversed(next(iter(by_key.values()))):
        if found is not None and all(found in own for own in by_key.values()):
            return {rank: own[found] for rank, own in by_key.items()}
    return None


def obstacle_in(standings: Iterable[Standing]) -> str:
    obstacles = (one.obstacle for one in standings if one.obstacle)
    return min(obstacles, key=NO_FIT.__eq__, default="")  # a rank's own reason says more


def leading(standings: Iterable[Standing]) -> Standing | None:
    """The one to tell the user of: of the rank that raised, or else of one that has work left."""
    held = [one for one in standings if one.cell]
    return min(held, key=lambda one: (not one.has_raised, one.is_at_end), default=None)


def obstacle_of(contents: Contents) -> str:
    """Why a run can't go on from a save that it was in."""
    needed: Collection[str] = {name for one in contents.unfinished for name in one.reads}
    for name in (name for name in contents.lacks if name in needed):
        return f"it needs `{name.rpartition('.')[2]}`, and {contents.lacks[name]}"
    return obstacle_in(contents.unfinished)


def can_go_on_from(contents: Contents) -> bool:
    return leading(contents.unfinished) is not None and not obstacle_of(contents)


def has_lost_random_states(live: Contents, saved: Contents) -> bool:
    """Whether a dead rank drew random numbers of its own, as far as a save can tell."""
    drawn = {name for one in live.unfinished for name in one.drawn}
    states = {pair for one in saved.unfinished for pair in one.random if pair[0] in drawn}
    return len(states) > len(drawn)
