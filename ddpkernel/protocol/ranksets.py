"""Sets of ranks: reading a SPEC, and writing one for people."""

import re
from collections.abc import Iterable
from itertools import groupby

from ddpkernel.protocol.errors import UsageError

Ranks = tuple[int, ...]

_FORMS = "Write 0, 0,2, 1-3, -1, ::2, [0, 1] or all."
_NUMBER = r"-?[0-9]{1,9}"
_RANGE = re.compile(rf"({_NUMBER})\s*-\s*({_NUMBER})")
_SLICE = re.compile(rf"({_NUMBER})?\s*:\s*({_NUMBER})?\s*(?::\s*({_NUMBER})?)?")


def parse_ranks(spec: str, world_size: int) -> Ranks:
    """The ranks that SPEC names, in order."""
    items = _items(spec)
    if items == ["all"]:
        return tuple(range(world_size))
    chosen = {rank for item in items for rank in _parse_item(item, spec.strip(), world_size)}
    if not chosen:
        raise UsageError(f"{spec.strip()!r} selects no rank: {_extent(world_size)}.")
    return tuple(sorted(chosen))


def _items(spec: str) -> list[str]:
    text = spec.strip()
    if text[:1] + text[-1:] in ("[]", "()"):
        text = text[1:-1].strip()
    if not text:
        raise UsageError(f"No ranks were given. {_FORMS}")
    return [item.strip().lower() for item in text.removesuffix(",").split(",")]


def condition_for(spec: str) -> str | None:
    """Python that tests `_rank` against SPEC at any `_world_size`. None for all."""

    def position(number: str) -> str:
        return f"_world_size - {-int(number)}" if int(number) < 0 else str(int(number))

    def test(item: str) -> str:
        if re.fullmatch(_NUMBER, item):
            return f"_rank == {position(item)}"
        if match := _RANGE.fullmatch(item):
            return f"{position(match[1])} <= _rank <= {position(match[2])}"
        if match := _SLICE.fullmatch(item):
            bounds = ":".join("" if part is None else str(int(part)) for part in match.groups())
            return f"_rank in range(_world_size)[{bounds.removesuffix(':')}]"
        raise UsageError(f"{spec.strip()!r} is not a set of ranks. {_FORMS}")

    items = _items(spec)
    return None if items == ["all"] else " or ".join(map(test, items))


def _parse_item(item: str, spec: str, world_size: int) -> Iterable[int]:
    if re.fullmatch(_NUMBER, item):
        return [_resolve(int(item), world_size)]
    if match := _RANGE.fullmatch(item):
        first, last = (_resolve(int(end), world_size) for end in match.groups())
        if first > last:
            raise UsageError(f"The range {item!r} runs backwards. Write {last}-{first}.")
        return range(first, last + 1)
    if match := _SLICE.fullmatch(item):
        start, stop, step = (None if part is None else int(part) for part in match.groups())
        if step == 0:
            raise UsageError(f"The step in {item!r} can't be zero.")
        # Python would clip the slice, and quietly run on fewer ranks than were asked for.
        if start is not None:
            _resolve(start, world_size)
        if stop is not None and stop != world_size:
            _resolve(stop, world_size)
        return range(world_size)[start:stop:step]
    raise UsageError(f"{spec!r} is not a set of ranks. {_FORMS}")


def _resolve(rank: int, world_size: int) -> int:
    if not -world_size <= rank < world_size:
        raise UsageError(f"There is no rank {rank}: {_extent(world_size)}.")
    return rank % world_size


def _extent(world_size: int) -> str:
    return f"this kernel has {name_ranks(range(world_size))}"


def format_ranks(ranks: Iterable[int]) -> str:
    """A SPEC such as 0-2,5."""
    parts = []
    for _, run in groupby(enumerate(sorted(set(ranks))), lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in run)
        parts.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(parts)


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 1' or 'ranks 0-2,5'."""
    spec = format_ranks(ranks)
    return f"rank {spec}" if spec.isdigit() else f"ranks {spec}"
