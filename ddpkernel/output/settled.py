"""The settled form of a cell's output, within the size limit."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby, islice

from ddpkernel.output.merge import Entry, merge
from ddpkernel.output.page import Page, at_most_outputs
from ddpkernel.output.units import (
    Lines,
    Message,
    Notice,
    Part,
    Text,
    Unit,
    text_message,
    units_of,
    wire_size,
)

_BATCH = 256
_MOST_AT_EACH_END = 10_000  # of a flood's lines, since very short ones would take seconds


def settle(
    parts: Mapping[int, list[Part]],
    page: Page,
    flood: bool,
    limit: int,
    head_limit: int,
    explain_gap: Callable[[], str],
) -> list[Message]:
    """If the text passes the limit, its middle is left out."""
    units, most = _units_by_rank(parts, flood), _MOST_AT_EACH_END if flood else None
    entries, over = take(islice(merge(units), most), page, head_limit if flood else limit)
    if over is None and not flood:
        return at_most_outputs(page.messages(warn_once(entries, [])[0]))
    # Working inwards from both ends costs the limit, however much the ranks printed.
    head, head_cut, tail_limit = entries, over, limit - head_limit
    if not flood:
        head, head_cut = take([*entries, *filter(None, [over])], page, head_limit)
    backwards = {rank: rest[::-1] for rank, rest in _after(units, head).items()}
    tail, tail_cut = take(islice(merge(backwards), most), page, tail_limit)
    middle = {
        rank: [unit for unit in reversed(rest) if type(unit) is not Text]
        for rank, rest in _after(backwards, tail).items()
    }
    head += _part_of(head_cut, page, head_limit - size_of(head, page), from_end=False)
    tail += _part_of(tail_cut, page, tail_limit - size_of(tail, page), from_end=True)
    head, tail = warn_once(head, [*merge(middle), *_in_rank_order(tail)])
    gap = text_message("stderr", explain_gap())
    return at_most_outputs([*page.messages(head), gap, *page.messages(tail)])


def _units_by_rank(by_rank: Mapping[int, list[Part]], flood: bool) -> dict[int, list[Unit]]:
    """Ranks that printed nothing but the same lines share one list, which is made once."""
    shared: dict[object, list[Unit]] = {}
    units = {}
    for rank, kept in by_rank.items():
        parts = _in_runs(kept, _MOST_AT_EACH_END * flood)
        key = tuple(parts) if all(type(part) is Lines for part in parts) else rank
        units[rank] = shared[key] = shared.get(key) or units_of(parts)
    return units


def _in_runs(kept: list[Part], ends: int) -> list[Part]:
    """With each run of plain lines as one part.

    With `ends`, text that is further than so many lines from either end may be left out.
    """
    if 0 < 2 * ends < len(kept):
        middle = (part for part in kept[ends:-ends] if type(part) not in (Text, Lines))
        kept = [*kept[:ends], *middle, *kept[-ends:]]
    parts: list[Part] = []
    for stream, run in groupby(kept, _stream_of_plain_lines):
        if stream:
            text = "".join([part.text for part in run])  # type: ignore[union-attr]
            parts.append(Lines(stream, _ends_of(text, ends) if ends else text))
        else:
            parts += run
    return parts


def _ends_of(text: str, lines: int) -> str:
    if text.count("\n") <= 2 * lines:
        return text
    *head, rest = text.split("\n", lines)
    return "\n".join([*head, *rest.rsplit("\n", lines + 1)[1:]])


def _stream_of_plain_lines(part: Part) -> str | None:
    if type(part) is Text:
        one_line = type(part.text) is str and part.text.find("\n") == len(part.text) - 1
        return part.stream if one_line else None
    return part.stream if isinstance(part, Lines) else None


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
    texts = [
        entry.unit.text if entry.ranks == page.selected else page.text(entry)
        for entry in entries
        if type(entry.unit) is Text
    ]
    return wire_size("".join(texts))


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


def warn_once(head: list[Entry], tail: list[Entry]) -> tuple[list[Entry], list[Entry]]:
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
