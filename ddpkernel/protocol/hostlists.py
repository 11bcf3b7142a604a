"""Lists of hosts as people write them, and how ranks are shared among them."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ddpkernel.protocol.errors import UsageError

MAX_HOSTS = 256
# Nothing that a shell, or ssh's own options, would take for more than a name.
_NAME = r"(?:\w[\w.@-]*@)?\w[\w.-]*"
_ENTRY = re.compile(rf"({_NAME})(?::([0-9]{{1,9}}))?", re.ASCII)
_SLOTS = re.compile(r"(slots|count|cpu|max[_-]slots)=([0-9]{1,9})")


class Slots(NamedTuple):
    host: str
    count_given: int | None = None


def parse_hosts(text: str) -> tuple[Slots, ...]:
    """Reads `a:4,b:4`. Raises ValueError with what it should have been."""
    return _merged(_entry(word) for word in re.split(r"[,\s]+", text) if word)


def parse_hostfile(text: str) -> tuple[Slots, ...]:
    """Reads Open MPI's and DeepSpeed's `a slots=4`, and MPICH's `a:4`."""
    entries = []
    for number, line in enumerate(text.splitlines(), 1):
        if words := re.sub(r"\s*=\s*", "=", line.partition("#")[0]).split():
            try:
                entries.append(_line(words))
            except ValueError:
                raise ValueError(
                    f"lines such as `name slots=4`, and line {number} is {line.strip()[:80]!r}"
                ) from None
    return _merged(entries)


def _line(words: list[str]) -> Slots:
    host, count = _entry(words[0])
    most = None
    for word in words[1:]:
        if not (match := _SLOTS.fullmatch(word.lower())):
            raise ValueError
        if match[1].startswith("max"):
            most = int(match[2])
        else:
            count = int(match[2])
    return Slots(host, most if count is None else count)


def _entry(word: str) -> Slots:
    if not (match := _ENTRY.fullmatch(word)):
        raise ValueError(
            "host names or IPv4 addresses, such as a:4,user@b:4. Ports go in ~/.ssh/config"
        )
    return Slots(match[1], None if match[2] is None else int(match[2]))


def _merged(entries: Iterable[Slots]) -> tuple[Slots, ...]:
    # As in Open MPI, naming a host again adds to its slots.
    counts: dict[str, int | None] = {}
    for host, count in entries:
        if host in counts:
            count = sum(1 if part is None else part for part in (counts[host], count))
        counts[host] = count
    merged = tuple(Slots(host, count) for host, count in counts.items() if count != 0)
    if not 0 < len(merged) <= MAX_HOSTS:
        raise ValueError(f"from 1 to {MAX_HOSTS} hosts with slots, not {len(merged)}")
    return merged


def share(slots: Sequence[int | None], ranks: int | None) -> list[int | None]:
    """How many ranks each host gets. None leaves it to the host's GPUs."""
    if ranks is None:
        return list(slots)
    counts, left = [], ranks
    for count in slots:
        counts.append(min(count or 0, left))
        left -= counts[-1]
    unlimited = [at for at, count in enumerate(slots) if count is None]
    if left and not unlimited:
        raise UsageError(f"{ranks} ranks were asked for, and the hosts have {ranks - left} slots.")
    for order, at in enumerate(unlimited):
        counts[at] = left // len(unlimited) + (order < left % len(unlimited))
    return [*counts]
