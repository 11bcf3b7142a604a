"""The settled form of a cell's output, within the size limit."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import NamedTuple

from ddpkernel.output.merge import Entry, merge
from ddpkernel.output.page import Page
from ddpkernel.output.transcript import Transcript
from ddpkernel.output.units import Notice, Text, Unit, wire_size

_BATCH = 64


class Settled(NamedTuple):
    head: list[Entry]
    tail: list[Entry]  # what follows the text that was left out
    clipped: bool


def settle(transcripts: Mapping[int, Transcript], page: Page, limit: int) -> Settled:
    units = {rank: transcript.units() for rank, transcript in transcripts.items()}
    entries, over = take(merge(units), page, limit)
    if over is None and not any(t.record.dropped for t in transcripts.values()):
        return Settled(*_warn_once(entries, []), clipped=False)
    # Working inwards from both ends costs the limit, however much the ranks printed.
    head, head_cut = take([*entries, *filter(None, [over])], page, limit // 2)
    backwards = {rank: rest[::-1] for rank, rest in _after(units, head).items()}
    tail, tail_cut = take(merge(backwards), page, limit // 2)
    middle = {
        rank: [unit for unit in reversed(rest) if type(unit) is not Text]
        for rank, rest in _after(backwards, tail).items()
    }
    head += _part_of(head_cut, page, limit // 2 - size_of(head, page), from_end=False)
    tail += _part_of(tail_cut, page, limit // 2 - size_of(tail, page), from_end=True)
    return Settled(*_warn_once(head, [*merge(middle), *_in_rank_order(tail)]), clipped=True)


def take(entries: Iterable[Entry], page: Page, budget: int) -> tuple[list[Entry], Entry | None]:
    """The entries that fit in so many bytes of text, and the first that does not."""
    taken: list[Entry] = []
    rest = iter(entries)
    # In batches, since measuring many short texts together is far quicker.
    while batch := list(islice(rest, _BATCH)):
        if (size := size_of(batch, page)) > budget:
            for entry in batch:
                budget -= size_of([entry], page)
                if budget < 0 and type(entry.unit) is Text:
                    return taken, entry
                taken.append(entry)
        else:
            taken += batch
            budget -= size
    return taken, None


def size_of(entries: list[Entry], page: Page) -> int:
    return wire_size("".join([page.text(e) for e in entries if type(e.unit) is Text]))


def _after(units: Mapping[int, list[Unit]], entries: list[Entry]) -> dict[int, list[Unit]]:
    used: Counter[int] = Counter()
    for ranks, times in Counter(entry.ranks for entry in entries).items():
        used.update(dict.fromkeys(ranks, times))
    return {rank: sequence[used[rank] :] for rank, sequence in units.items()}


def _in_rank_order(backwards: list[Entry]) -> list[Entry]:
    """Turns a backward merge round, keeping the ranks of each turn in rising order."""
    turns: list[list[Entry]] = []
    seen: set[int] = set()
    for entry in backwards:
        if not turns or not seen.isdisjoint(entry.ranks):
            turns.append([])
            seen = set()
        turns[-1].append(entry)
        seen.update(entry.ranks)
    return [entry for turn in reversed(turns) for entry in turn]


def _part_of(entry: Entry | None, page: Page, budget: int, from_end: bool) -> list[Entry]:
    # As much of a long unit as fits. A short one is left out whole.
    if entry is None or type(entry.unit) is not Text or len(entry.unit.text) < 200:
        return []
    stream, text = entry.unit
    while (size := wire_size(page.text(entry))) > budget:
        keep = len(text) * budget // size
        if keep <= 0:
            return []
        text = text[-keep:] if from_end else text[:keep]
        entry = Entry(entry.ranks, Text(stream, text))
    return [entry]


def _warn_once(head: list[Entry], tail: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Shows a warning once with all its ranks, even if they raised it at different points."""
    ranks: dict[Unit, set[int]] = {}
    for entry in (*head, *tail):
        if type(entry.unit) is Notice:
            ranks.setdefault(entry.unit, set()).update(entry.ranks)

    def fold(entries: list[Entry]) -> list[Entry]:
        kept = []
        for entry in entries:
            if type(entry.unit) is not Notice:
                kept.append(entry)
            elif entry.unit in ranks:
                kept.append(Entry(tuple(sorted(ranks.pop(entry.unit))), entry.unit))
        return kept

    return fold(head), fold(tail)
