"""One rank's output in one cell. It depends on what the rank emitted, and not on timing."""

from collections.abc import Iterable
from dataclasses import replace

from ddpkernel.model.events import Clear, RawWrite, Warned, Write
from ddpkernel.output.clipping import ClippedUnits
from ddpkernel.output.lines import Gatherer
from ddpkernel.output.units import Notice, Rich, Text, Unit

_STREAMS = ("stdout", "stderr")
_MOST_HELD = 10_000


class Transcript:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.clears = 0
        self._reset()

    def _reset(self) -> None:
        self.record = ClippedUnits(self._limit)
        self._python = {stream: Gatherer(stream) for stream in _STREAMS}
        self._raw = {stream: Gatherer(stream) for stream in _STREAMS}
        self._writing: str | None = None  # the Python stream written last, or "raw"
        # Two pipes can't tell which was written first. So between two Python events, a
        # descriptor's stdout goes first, then its stderr, then C++ warnings.
        self._held: list[Unit] = []
        self._staged: Text | None = None  # may be the first half of print("a\n", "b")
        self._continuing = False
        self._notices: set[Notice] = set()
        self._updates: dict[str, Rich] = {}
        self._clear_next = False

    def add(self, event: Write | RawWrite | Warned | Clear | Rich) -> list[Unit]:
        """Records the event, and returns the units that it completed."""
        if self._clear_next or (type(event) is Clear and not event.wait):
            self._reset()
            self.clears += 1
        if type(event) is Write:
            return self._write(event)
        if isinstance(event, Clear):
            self._clear_next = event.wait
            return []
        if isinstance(event, Rich):
            if event.display_id:
                self._updates.pop(event.display_id, None)
            return self._switch(None) + self._commit([event])
        if isinstance(event, Warned):
            return self._warn(event)
        closed = self._switch("raw")
        lines: list[Unit] = [*self._raw[event.stream].write_lines(event.text)]
        return closed + (self._commit(lines) if event.stream == "stdout" else self._hold(lines))

    def update(self, display_id: str, content: Rich) -> None:
        self._updates[display_id] = content

    def close(self) -> list[Unit]:
        closed = self._switch(None)
        for gatherer in self._python.values():
            closed += self._commit(gatherer.close())
        return closed

    def open_lines(self) -> list[Text]:
        gatherers = (*self._python.items(), *self._raw.items())
        return [Text(stream, gatherer.shown) for stream, gatherer in gatherers if gatherer.open]

    def units(self) -> list[Unit]:
        units = [*self.record.kept(), *([self._staged] if self._staged else []), *self._held]
        return [self._current(unit) for unit in units] if self._updates else units

    def _current(self, unit: Unit) -> Unit:
        if isinstance(unit, Rich) and (new := self._updates.get(unit.display_id or "")):
            return replace(new, kind=unit.kind)
        return unit

    def _write(self, event: Write) -> list[Unit]:
        closed = [] if self._writing == event.stream else self._switch(event.stream)
        gatherer = self._python[event.stream]
        if self._staged and not gatherer.open:
            # print writes its separator and its end on their own.
            self._continuing = event.text in ("\n", " ")
            if not self._continuing:
                self._unstage()
        units = gatherer.write(event.text)
        if units:
            self._commit(units, may_continue=event.text != "\n")
        return [*closed, *units]

    def _warn(self, event: Warned) -> list[Unit]:
        notice = Notice(event.category, event.message, event.location)
        if notice in self._notices:
            return []
        self._notices.add(notice)
        if event.native:
            return self._switch("raw") + self._hold([notice])
        return self._switch(None) + self._commit([notice])

    def _switch(self, writing: str | None) -> list[Unit]:
        """Ends whatever was being written, except for a progress bar."""
        closed: list[Unit] = []
        if self._writing == writing:
            return closed
        if self._writing == "raw":
            closed += self._commit(self._raw["stdout"].close())
            closed += self._hold([*self._raw["stderr"].close()])
            self._release()
        elif self._writing and not self._python[self._writing].redrawn:
            closed += self._commit(self._python[self._writing].close())
        self._unstage()
        self._writing = writing
        return closed

    def _hold(self, units: list[Unit]) -> list[Unit]:
        self._held += units
        if len(self._held) > _MOST_HELD or any(_is_bulky(unit) for unit in units):
            self._release()
        return units

    def _release(self) -> None:
        self._commit(sorted(self._held, key=lambda unit: isinstance(unit, Notice)))
        self._held = []

    def _commit(self, units: Iterable[Unit], may_continue: bool = False) -> list[Unit]:
        units = list(units)
        for unit in units:
            if self._staged and self._continuing and type(unit) is Text:
                unit, self._staged = Text(unit.stream, self._staged.text + unit.text), None
            self._unstage()
            if may_continue and type(unit) is Text and not _is_bulky(unit):
                self._staged = unit
            else:
                self.record.append(unit)
        return units

    def _unstage(self) -> None:
        if self._staged:
            self.record.append(self._staged)
        self._staged, self._continuing = None, False


def _is_bulky(unit: Unit) -> bool:
    return type(unit) is Text and len(unit.text) > 1 << 15
