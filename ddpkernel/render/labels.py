"""Rank labels, and the small pieces of grammar that go with them."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

from ddpkernel.protocol.ranksets import Ranks, name_ranks

T = TypeVar("T")


def label(ranks: Iterable[int]) -> str:
    return f"[{name_ranks(ranks)}]"


def label_lines(prefix: str, text: str) -> str:
    """The text with the prefix on each line, and a newline at its end."""
    body = text.removesuffix("\n").replace("\n", f"\n{prefix} ")
    return f"{prefix} {body}\n"


def agree(ranks: Ranks, one: str, many: str) -> str:
    """The verb that agrees with 'rank 1' or 'ranks 1-2'."""
    return one if len(ranks) == 1 else many


def quoted(names: Iterable[str]) -> str:
    """The variables that have a name, in order: `a`, `b`."""
    return ", ".join(f"`{name}`" for name in sorted(names) if name)


def alike(
    by_rank: Mapping[int, T], key: Callable[[T], Hashable] = lambda value: value
) -> list[tuple[Ranks, T]]:
    """Each distinct value once with its ranks, in rank order."""
    groups: dict[Hashable, list[int]] = {}
    for rank in sorted(by_rank):
        groups.setdefault(key(by_rank[rank]), []).append(rank)
    return [(tuple(ranks), by_rank[ranks[0]]) for ranks in groups.values()]


def warning_text(ranks: Ranks, category: str, message: str, location: str) -> str:
    text = f"{category}: {message.rstrip()}" + (f"\n  at {location}" if location else "")
    return label_lines(label(ranks), text)


def at_most(lines: list[str], most: int = 16) -> list[str]:
    """Keeps a report readable when every one of many ranks has a line of its own."""
    return lines if len(lines) <= most else [*lines[:most], f"... and {len(lines) - most} more"]
