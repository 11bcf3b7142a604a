"""One rank's output in one cell. It depends on what the rank emitted, and not on timing."""

from collections.abc import Iterable
from dataclasses import replace

from ddpkernel.output.bars import Screen
from ddpkernel.output.clipping import ClippedUnits
from ddpkernel.output.lines import Gatherer
from ddpkernel.output.units import (
    EndedBar,
    Lines,
    LogLine,
    Notice,
    Part,
    Rich,
    Text,
    Unit,
    units_of,
)
from ddpkernel.protocol.events import Clear, Logged, Printed, RawWrite, Warned, Write

_STREAMS = ("stdout", "stderr")
_MOST_HELD = 10_000
# So that a loop which displays or warns for ever can't fill the kernel's memory.
_MOST_DISPLAYS, _MOST_DISPLAY_BYTES, _MOST_NOTICES = 5000, 250_000_000, 1000
_TOO_MANY_DISPLAYS = Warned(
    "UserWarning", "A cell keeps 5,000 displays or 250 MB from a rank. The rest are left out."
)
_TOO_MANY_NOTICES = Warned(
    "UserWarning", "A cell shows 1,000 warnings from a rank. `%ddp warnings` has the latest."
)


class Transcript:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.clears = 0
        self._reset()

    def _reset(self) -> None:
        self.record = ClippedUnits(self._limit)
        self._python = {stream: Gatherer(stream) for stream in _STREAMS}
        self._screens = {stream: Screen(stream) for stream in _STREAMS}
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
        self._displays = self._display_bytes = 0

    def add(self, event: Write | Printed | Logged | RawWrite | Warned | Clear | Rich) -> list[Part]:
        """Records the event, and returns the units that it completed."""
        if self._clear_next or (type(event) is Clear and not event.wait):
            self._reset()
            self.clears += 1
        if type(event) is Write:
            return self._write(event)
        if isinstance(event, Printed):
            return self._switch(event.stream) + self._add_lines(Lines(event.stream, event.text))
        if isinstance(event, Logged):
            return self._switch(None) + self._commit([Text(event.stream, LogLine(event.text))])
        if isinstance(event, Clear):
            self._clear_next = event.wait
            return []
        if isinstance(event, Rich):
            full = self._displays >= _MOST_DISPLAYS or self._display_bytes >= _MOST_DISPLAY_BYTES
            if full and event.kind != "execute_result":
                return self._warn(_TOO_MANY_DISPLAYS)
            self._displays += 1
            self._display_bytes += event.size
            if event.display_id:
                self._updates.pop(event.display_id, None)
            return self._switch(None) + self._commit([event])
        if isinstance(event, Warned):
            return self._warn(event if len(self._notices) < _MOST_NOTICES else _TOO_MANY_NOTICES)
        closed = self._switch("raw")
        for part in self._raw[event.stream].write_lines(event.text):
            if event.stream == "stderr":
                closed += self._hold([*part.units()] if isinstance(part, Lines) else [part])
            elif isinstance(part, Lines):
                closed += self._add_lines(part)
            else:
                self.record.append(part)
                closed.append(part)
        return closed

    def _add_lines(self, lines: Lines) -> list[Part]:
        self.record.add_lines(lines)
        return [lines]

    def update(self, display_id: str, content: Rich) -> None:
        self._updates[display_id] = content

    def close(self) -> list[Part]:
        closed = self._switch(None)
        for gatherer in self._python.values():
            closed += self._commit(gatherer.close())
        for screen in self._screens.values():
            closed += self._commit(screen.close())
        return closed

    def open_lines(self) -> list[Text]:
        gatherers = (*self._python.items(), *self._raw.items())
        return [Text(stream, gatherer.shown) for stream, gatherer in gatherers if gatherer.open]

    def running_bars(self) -> list[tuple[int, EndedBar]]:
        """Each with its row."""
        screens = self._screens.values()
        return [(row, one.as_if_ended(text)) for one in screens for row, text in one.rows.items()]

    def parts(self) -> list[Part]:
        kept = [*self.record.parts(), *([self._staged] if self._staged else []), *self._held]
        return list(map(self._current, kept)) if self._updates else kept

    def units(self) -> list[Unit]:
        return units_of(self.parts())

    def _current(self, unit: Part) -> Part:
        if isinstance(unit, Rich) and (new := self._updates.get(unit.display_id or "")):
            return replace(new, kind=unit.kind)
        return unit

    def _write(self, event: Write) -> list[Part]:
        if (ended := self._screens[event.stream].write(event.text)) is not None:
            return self._switch(None) + self._commit(ended) if ended else []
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

    def _warn(self, event: Warned) -> list[Part]:
        notice = Notice(event.category, event.message, event.location)
        if notice in self._notices:
            return []
        self._notices.add(notice)
        if event.native:
            return self._switch("raw") + self._hold([notice])
        return self._switch(None) + self._commit([notice])

    def _switch(self, writing: str | None) -> list[Part]:
        """Ends whatever was being written, except for a progress bar."""
        closed: list[Part] = []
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

    def _hold(self, units: list[Unit]) -> list[Part]:
        self._held += units
        if len(self._held) > _MOST_HELD or any(_is_bulky(unit) for unit in units):
            self._release()
        return [*units]

    def _release(self) -> None:
        self._commit(sorted(self._held, key=lambda unit: isinstance(unit, Notice)))
        self._held = []

    def _commit(self, units: Iterable[Unit], may_continue: bool = False) -> list[Part]:
        units = list(units)
        for unit in units:
            if self._staged and self._continuing and type(unit) is Text:
                unit, self._staged = Text(unit.stream, self._staged.text + unit.text), None
            self._unstage()
            if may_continue and type(unit) is Text and not _is_bulky(unit):
                self._staged = unit
            else:
                self.record.append(unit)
        return [*units]

    def _unstage(self) -> None:
        if self._staged:
            self.record.append(self._staged)
        self._staged, self._continuing = None, False


def _is_bulky(unit: Unit) -> bool:
    return type(unit) is Text and len(unit.text) > 1 << 15
