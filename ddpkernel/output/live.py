"""The live form: appends output as it comes, after a short wait for other ranks to match it."""

from ddpkernel.output.merge import Entry, merge
from ddpkernel.output.page import Page
from ddpkernel.output.settled import size_of, take
from ddpkernel.output.units import Message, Notice, Text, Unit

HOLD = 0.1
# Jupyter's server drops output past 1,000 messages a second.
_MOST_MESSAGES = 25


class Appender:
    def __init__(self, page: Page, budget: int) -> None:
        self._page = page
        self._budget = budget
        self._pending: dict[int, list[Unit]] = {}
        self._arrivals: dict[int, list[float]] = {}
        self._warned: set[Unit] = set()
        self._backlog: list[Message] = []
        self.full = False
        self.last_text: dict[int, Text] = {}  # once full, shown in place of more lines

    @property
    def waiting(self) -> bool:
        return bool(self._backlog) or any(self._pending.values())

    def add(self, rank: int, units: list[Unit], now: float) -> None:
        if self.full:
            self._keep_last_text(rank, units)
            units = [unit for unit in units if type(unit) is not Text]
        self._pending.setdefault(rank, []).extend(units)
        self._arrivals.setdefault(rank, []).extend([now] * len(units))

    def take_due(self, now: float) -> list[Message]:
        if not self._backlog:
            self._backlog = self._page.messages(self._due_entries(now))
        due, self._backlog = self._backlog[:_MOST_MESSAGES], self._backlog[_MOST_MESSAGES:]
        return due

    def _due_entries(self, now: float) -> list[Entry]:
        if not any(times and times[0] <= now - HOLD for times in self._arrivals.values()):
            return []
        entries, over = take(merge(self._pending), self._page, self._budget)
        used = dict.fromkeys(self._pending, 0)
        due = 0
        for index, entry in enumerate(entries):
            for rank in entry.ranks:
                if over or self._arrivals[rank][used[rank]] <= now - HOLD:
                    due = index + 1
                used[rank] += 1
        for entry in entries[due:]:
            for rank in entry.ranks:
                used[rank] -= 1
        for rank, count in used.items():
            del self._pending[rank][:count], self._arrivals[rank][:count]
        self._budget -= size_of(entries[:due], self._page)
        if over:
            self.overflow(now)
        return [entry for entry in entries[:due] if self._is_news(entry.unit)]

    def overflow(self, now: float) -> None:
        """From now on, text is not appended."""
        self.full = True
        pending, self._pending, self._arrivals = self._pending, {}, {}
        for rank, units in pending.items():
            self.add(rank, units, now - HOLD)

    def _keep_last_text(self, rank: int, units: list[Unit]) -> None:
        if last := next((unit for unit in reversed(units) if type(unit) is Text), None):
            self.last_text[rank] = last

    def _is_news(self, unit: Unit) -> bool:
        if type(unit) is not Notice:
            return True
        known = unit in self._warned
        self._warned.add(unit)
        return not known
