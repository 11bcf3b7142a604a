"""What a running section shows. Nothing that is on the page is taken off it.

Output waits a moment for other ranks to match it. What all ranks agree on is then final. What only
some have emitted may yet be matched, so it goes in the tail, where its labels can change. A client
that can't update displays gets it as final too.

A flood is not merged as it comes, which would cost more than all else. It goes in a backlog, of
which only the latest lines show, until there is a calm or the section ends.
"""

from collections import Counter
from collections.abc import Callable, Mapping

from ddpkernel.output.clipping import ClippedUnits
from ddpkernel.output.merge import Entry, merge
from ddpkernel.output.page import Page, at_most_outputs
from ddpkernel.output.settled import settle, size_of, take, warn_once
from ddpkernel.output.tail import Tail
from ddpkernel.output.transcript import Transcript
from ddpkernel.output.unfinished import HOLD, Unfinished
from ddpkernel.output.units import EndedBar, Lines, Message, Part, Rich, Text, Unit, units_of

_FLOOD_LINES = 500  # from one rank, between two ticks
_CALM_SECONDS = 1.0
_MOST_ENTRIES = 1000  # that wait for a match for any length of time
_PATIENCE_SECONDS = 5.0  # of those before them


class Live:
    def __init__(
        self,
        page: Page,
        transcripts: Mapping[int, Transcript],
        tail: Tail | None,
        limit: int,
        used: int,
    ) -> None:
        """`used` of the `limit` has gone to earlier sections."""
        self._page, self._tail, self._limit, self._used = page, tail, limit, used
        self._unfinished = Unfinished(page, transcripts)
        self._pending: dict[int, list[Unit]] = {}
        self._arrivals: dict[int, list[float]] = {}
        self._fresh: Counter[int] = Counter()  # lines since the last tick
        self._backlog: dict[int, ClippedUnits] = {}
        self._latest: dict[int, str] = {}  # of the text in it
        self._calm_at: float | None = None
        self._is_full = self._has_gap = False
        self._widgets: set[Unit] = set()
        self._body: list[Message] = []  # the pending entries, as the tail shows them
        self._early_bars: list[Entry] = []  # that have ended, while other ranks still run them
        self._is_stale = False
        self.has_committed = False

    @property
    def waiting(self) -> bool:
        return self._is_stale or self._calm_at is not None or self._unfinished.is_holding

    def add(self, rank: int, parts: list[Part], now: float) -> None:
        began = self._unfinished.began(rank, now) if parts else now
        self._unfinished.note(rank, now)
        self._fresh[rank] += sum(p.text.count("\n") if type(p) is Lines else 1 for p in parts)
        if self._fresh[rank] > _FLOOD_LINES and not self._is_full:
            self._calm_at = now + _CALM_SECONDS
            self._shelve_all()
        if self._is_full or self._calm_at is not None:
            shown = [part for part in parts if self._is_full and _shows_past_the_limit(part)]
            self._shelve(rank, [p for p in parts if not (shown and _shows_past_the_limit(p))])
            parts = shown
        # What was on the page while it was unfinished must not vanish for a moment.
        self._queue(rank, parts, began - HOLD * any(type(part) is EndedBar for part in parts))

    def catch_up(self, rank: int, parts: list[Part], has_gap: bool, now: float) -> None:
        """With output that has waited long enough."""
        self._has_gap |= has_gap
        self._unfinished.note(rank, now - HOLD)
        self._queue(rank, parts, now - HOLD)

    def refresh(self) -> None:
        self._is_stale = True

    def _queue(self, rank: int, parts: list[Part], when: float) -> None:
        if units := units_of(parts):
            self._pending.setdefault(rank, []).extend(units)
            self._arrivals.setdefault(rank, []).extend([when] * len(units))
            self._is_stale = True

    def _shelve(self, rank: int, parts: list[Part]) -> None:
        backlog = self._backlog.get(rank) or self._backlog.setdefault(
            rank, ClippedUnits(self._limit)
        )
        for part in parts:
            backlog.add_lines(part) if type(part) is Lines else backlog.append(part)
        backlog.take_spill(final=False)
        if last := next((p for p in reversed(parts) if isinstance(p, Text | Lines)), None):
            self._latest[rank] = last.last().text if isinstance(last, Lines) else last.text

    def _shelve_all(self) -> None:
        pending, self._pending, self._arrivals = self._pending, {}, {}
        for rank, units in pending.items():
            self._shelve(rank, [*units])

    def tick(self, now: float, commits_all: bool = False) -> tuple[list[Message], list[Message]]:
        """What has become final, and all that the tail should then show."""
        self._fresh.clear()
        if self._calm_at is not None and self._calm_at <= now:
            backlog, self._backlog, self._latest, self._calm_at = self._backlog, {}, {}, None
            for rank, record in backlog.items():
                self.catch_up(rank, record.parts(), record.dropped, now)
        if self._calm_at is not None:
            self._is_stale = False
        is_due = any(min(times, default=now) <= now - HOLD for times in self._arrivals.values())
        final = (
            self._advance(now, commits_all) if is_due and (self._is_stale or commits_all) else []
        )
        below = self._unfinished.messages(now, self._latest, self._early_bars)
        return final, self._body + below

    def _advance(self, now: float, commits_all: bool) -> list[Message]:
        room = self._limit // 2 - self._used
        entries, over = take(merge(self._pending), self._page, room)
        due = entries if over else entries[: self._count_older(entries, now - HOLD)]
        running = {bar for _, bar in self._unfinished.running()} if self._tail else set()
        count = len(due) if over or commits_all else self._count_final(due, now)
        self._early_bars = [entry for entry in due[count:] if entry.unit in running]
        self._body = self._messages([entry for entry in due[count:] if entry.unit not in running])
        self._is_stale = len(due) < len(entries)
        final = at_most_outputs(self._messages(due[:count]))
        self._drop(due[:count])
        if over:
            self._is_full = True
            self._shelve_all()
        return final

    def _count_final(self, due: list[Entry], now: float) -> int:
        if self._tail is None:
            return len(due)
        agreed = [entry.ranks == self._page.selected for entry in due]
        if not self._tail.is_open:
            return [*agreed, False].index(False)
        last_agreed = max((at for at, one in enumerate(agreed, 1) if one), default=0)
        given_up = self._count_older(due[:-_MOST_ENTRIES], now - _PATIENCE_SECONDS)
        return max(last_agreed, given_up)

    def _count_older(self, entries: list[Entry], time: float) -> int:
        """Up to the last that some rank had emitted by then."""
        count, seen = 0, Counter[int]()
        for at, entry in enumerate(entries, 1):
            if any(self._arrivals[rank][seen[rank]] <= time for rank in entry.ranks):
                count = at
            seen.update(entry.ranks)
        return count

    def _drop(self, entries: list[Entry]) -> None:
        self.has_committed |= bool(entries)
        self._used += size_of(entries, self._page)
        self._widgets.update(e.unit for e in entries if type(e.unit) is Rich and e.unit.is_widget)
        for rank, count in Counter(rank for entry in entries for rank in entry.ranks).items():
            del self._pending[rank][:count], self._arrivals[rank][:count]

    def _messages(self, entries: list[Entry]) -> list[Message]:
        # A view that ranks share shows one rank's state, so it must not get a latecomer's label.
        fresh = [
            e for e in entries if e.ranks == self._page.selected or e.unit not in self._widgets
        ]
        return self._page.messages(warn_once(fresh, [])[0])

    def finish(self, explain_gap: Callable[[], str]) -> list[Message]:
        """All that is not final yet."""
        rest: dict[int, list[Part]] = {
            rank: [unit for unit in units if unit not in self._widgets]
            for rank, units in self._pending.items()
        }
        for rank, record in self._backlog.items():
            rest.setdefault(rank, []).extend(record.parts())
        is_flood = self._has_gap or any(record.is_flood for record in self._backlog.values())
        left, head = max(self._limit - self._used, 0), max(self._limit // 2 - self._used, 0)
        return settle(rest, self._page, is_flood, left, head, explain_gap)


def _is_result(part: Part) -> bool:
    return type(part) is Rich and part.kind == "execute_result"


def _shows_past_the_limit(part: Part) -> bool:
    return not (isinstance(part, Text | Lines) or _is_result(part))
