"""One rank's output in one cell. It depends on what the rank emitted, and not on timing."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

from ddpkernel.output.clipping import ClippedUnits
from ddpkernel.output.lines import Gatherer
from ddpkernel.output.units import Lines, LogLine, Notice, Rich, Text, Unit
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
        self.returns_every_line = True  # or else only the last of many, which spares a flood
        self._reset()

    @property
    def bars(self) -> int:
        """It changes when a progress bar ends."""
        return sum(gatherer.bars for gatherer in (*self._python.values(), *self._raw.values()))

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
        self._displays = self._display_bytes = 0

    def add(self, event: Write | Printed | Logged | RawWrite | Warned | Clear | Rich) -> list[Unit]:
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

    def _add_lines(self, lines: Lines) -> list[Unit]:
        self.record.add_lines(lines)
        return [*lines.units()] if self.returns_every_line else [lines.last()]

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

    def parts(self, ends: int = 0) -> list[Unit | Lines]:
        """Its units, with each run of plain lines as one part.

        With `ends`, text that is further than so many lines from either end may be left out.
        """
        parts: list[Unit | Lines] = []
        kept = (*self.record.parts(), *([self._staged] if self._staged else []), *self._held)
        if 0 < 2 * ends < len(kept):
            middle = (part for part in kept[ends:-ends] if type(part) not in (Text, Lines))
            kept = (*kept[:ends], *middle, *kept[-ends:])
        for stream, run in groupby(kept, _stream_of_plain_lines):
            if stream:
                text = "".join([part.text for part in run])  # type: ignore[union-attr]
                parts.append(Lines(stream, _ends_of(text, ends) if ends else text))
            else:
                parts += map(self._current, run)
        return parts

    def units(self) -> list[Unit]:
        return units_of(self.parts())

    def _current(self, unit: Unit | Lines) -> Unit | Lines:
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


def units_of(parts: list[Unit | Lines]) -> list[Unit]:
    units: list[Unit] = []
    for part in parts:
        units += part.units() if isinstance(part, Lines) else [part]
    return units


def _ends_of(text: str, lines: int) -> str:
    if text.count("\n") <= 2 * lines:
        return text
    *head, rest = text.split("\n", lines)
    return "\n".join([*head, *rest.rsplit("\n", lines + 1)[1:]])


def _stream_of_plain_lines(part: Unit | Lines) -> str | None:
    if type(part) is Text:
        one_line = type(part.text) is str and part.text.find("\n") == len(part.text) - 1
        return part.stream if one_line else None
    return part.stream if isinstance(part, Lines) else None


def _is_bulky(unit: Unit) -> bool:
    return type(unit) is Text and len(unit.text) > 1 << 15
