"""One cell's output: takes the ranks' events and the clock, and says what to publish."""

from collections.abc import Callable, Iterable

from ddpkernel.output.areas import Area, Bars, RankLines, clipped
from ddpkernel.output.displays import Displays
from ddpkernel.output.live import HOLD, Appender
from ddpkernel.output.page import Page, at_most_outputs
from ddpkernel.output.settled import Settled, settle
from ddpkernel.output.transcript import Transcript
from ddpkernel.output.units import Bar, Message, Text, Unit, is_bar, wire_size
from ddpkernel.protocol.events import Display, Output, Printed, RawWrite
from ddpkernel.protocol.ranksets import Ranks

_REDRAWN_BYTES_PER_SECOND = 400_000
_NOTE_SECONDS = 0.15
_FLOOD_LINES = 500  # in one piece from one rank
_AFTER_A_FLOOD = 1.0  # seconds until the page is redrawn


class CellOutput:
    """A cell is a series of sections: runs of code on some ranks, and the kernel's own output."""

    def __init__(self, name: str, count: int, limit: int, live: bool, displays: Displays) -> None:
        self._count, self.limit, self.live, self._displays = count, limit, live, displays
        self._name, self._section = name, 0
        self._sections: list[Message] = []  # the settled form of those that have ended
        self._sections_due = False
        self._shown: list[Message] = []  # what is on the page
        self._open_lines = Area(f"{name}-lines")
        self._note = Area(f"{name}-note")
        self.note = ""  # shown while the cell runs, and gone when it ends
        self._redraw_at: float | None = None
        self._next_redraw = 0.0
        self._finished = self._cleared = self._has_foreign = False
        self._note_since: float | None = None
        self.begin(())

    def begin(self, selected: Ranks) -> None:
        """Starts a section of code."""
        self._page = Page(selected, self._count, self._displays)
        self.transcripts: dict[int, Transcript] = {}
        self._appender = Appender(self._page, self.limit // 2)
        self._calm_at = 0.0  # when a flood will count as over
        self._section += 1
        self._bars, self._rank_lines = Bars(f"{self._name}-bar-{self._section}"), RankLines()
        self._open_since: dict[int, float] = {}  # for the ranks with an unfinished line

    def add(self, rank: int, events: Iterable[Output], now: float, live: bool = True) -> None:
        if rank not in self.transcripts:
            self.transcripts[rank] = Transcript(self.limit)
        transcript = self.transcripts[rank]
        clears, bars, events = transcript.clears, transcript.bars, list(events)
        floods = self.live and not self._finished and _is_flood(events)
        if floods and (self._calm_at or not self._appender.full):
            # Merging it as it comes would cost more than all else. Only its latest lines show.
            self._appender.overflow(now)
            self._calm_at = max(now + _AFTER_A_FLOOD, self._next_redraw)
        transcript.returns_every_line = self.live and not (self._appender.full or self._redraw_at)
        units = [unit for event in events for unit in self._record(rank, event)]
        if transcript.clears != clears and not self._finished:
            self._sections, self._cleared = [], self.live
            self._redraw_at = self._redraw_at or max(now + HOLD, self._next_redraw)
        if units or rank not in self._open_since:
            self._open_since[rank] = now
        if transcript.bars != bars:
            units = [unit for unit in units if not self._stays_in_place(rank, unit)]
        if self.live and live and units and self._redraw_at is None:  # a redraw shows them all
            self._appender.add(rank, units, now)

    def _stays_in_place(self, rank: int, unit: Unit) -> bool:
        return type(unit) is Text and type(unit.text) is Bar and self._bars.end(rank, unit)

    def _record(self, rank: int, event: Output) -> list[Unit]:
        transcript = self.transcripts[rank]
        if not isinstance(event, Display):
            return transcript.add(event)
        unit = self._displays.unit(rank, event)
        if event.kind != "update_display_data":
            return transcript.add(unit)
        transcript.update(unit.display_id or "", unit)
        return []

    def end(self, explain_gap: Callable[[], str]) -> None:
        """Ends a section of code. explain_gap is called only if text has to be left out."""
        for transcript in self.transcripts.values():
            transcript.close()
        self._sections += self._lay_out(self._settle(), explain_gap)
        self._sections_due = True
        self.begin(self._page.selected)

    def show(self, message: Message) -> None:
        """Adds a section of the kernel's own."""
        self._sections.append(message)
        self._sections_due = True

    def clear_at_the_end(self) -> None:
        """The front end has added something of its own, which the settled form has too."""
        self._has_foreign = True  # not now: the clearing could overtake a prompt, and remove it

    @property
    def waiting(self) -> bool:
        """Whether a later tick has something to publish."""
        timed = self._redraw_at is not None or self.note != self._note.text
        timed |= (
            bool(self._calm_at)
            or self._bars.waiting
            or bool(self._open_since and not self._open_lines.text)
        )
        return self._appender.waiting or (self.live and timed)

    def tick(self, now: float) -> list[Message]:
        if not self.live:
            return []
        if 0 < self._calm_at <= now:
            self._calm_at, self._redraw_at = 0.0, self._redraw_at or now
        if self._redraw_at is not None:
            if now < self._redraw_at:
                return []
            messages = self._redraw(now)
        else:
            messages = self._replace(self._sections) if self._sections_due else []
            messages += self._track(self._appender.take_due(now))
        self._sections_due = False
        messages += self._track(self._show_open_lines(now))
        messages += self._track(self._note.show(self._note_due(now)))
        return messages + self._displays.take_updates()

    def finish(self) -> list[Message]:
        """Puts the settled form on the page. Later output, from threads, is only appended."""
        self._cleared |= self._has_foreign
        messages = self._replace(self._sections) + self._displays.take_updates()
        self._finished = self.live = True
        self._sections, self._shown, self._sections_due = [], [], False
        self.note, self._redraw_at = "", None
        return messages

    def _note_due(self, now: float) -> str:
        """One that would be gone in a moment is never shown."""
        self._note_since = (
            (now if self._note_since is None else self._note_since) if self.note else None
        )
        return (
            self.note
            if self._note_since is not None and now - self._note_since >= _NOTE_SECONDS
            else ""
        )

    def _settle(self) -> Settled:
        used = sum(wire_size(m.content["text"]) for m in self._sections if m.type == "stream")
        return settle(self.transcripts, self._page, max(self.limit - used, 0))

    def _lay_out(self, settled: Settled, explain_gap: Callable[[], str]) -> list[Message]:
        messages = self._page.messages(settled.head)
        if settled.clipped:
            messages.append(Message("stream", {"name": "stderr", "text": explain_gap()}))
        return at_most_outputs(messages + self._page.messages(settled.tail))

    def _redraw(self, now: float) -> list[Message]:
        wanted = self._sections + self._lay_out(self._settle(), lambda: "[...]\n")
        size = sum(len(message.content.get("text", "")) for message in wanted)
        self._next_redraw = now + size / _REDRAWN_BYTES_PER_SECOND + len(wanted) / 500
        self._redraw_at = None
        self._appender = Appender(self._page, max(self.limit // 2 - size, 0))
        return self._replace(wanted)

    def _replace(self, wanted: list[Message]) -> list[Message]:
        # Messages are compared, not their text: runners save each as an output of its own.
        cleared, self._cleared = self._cleared, False
        if wanted[: len(self._shown)] == self._shown and not cleared:
            messages = wanted[len(self._shown) :]
        else:
            messages = [Message("clear_output", {"wait": bool(wanted)}), *wanted]
            self._open_lines.forget()
            self._bars.forget()
            self._note.forget()
        self._shown = list(wanted)
        return messages

    def _track(self, messages: list[Message]) -> list[Message]:
        if not self._finished:
            self._shown += [m for m in messages if m.type != "update_display_data"]
        return messages

    def _show_open_lines(self, now: float) -> list[Message]:
        bars: dict[int, Text] = {}
        texts: dict[int, str] = {}
        for rank, transcript in self.transcripts.items():
            lines = [line for line in transcript.open_lines() if line.text.strip()]
            if bar := next((line for line in lines if is_bar(line.text)), None):
                bars[rank] = bar
                lines.remove(bar)
            if not lines:
                self._open_since.pop(rank, None)
            elif now - self._open_since.setdefault(rank, now) < HOLD and not self._open_lines.text:
                lines = []  # most likely half of a print
            if last := self._appender.last_text.get(rank):
                lines.insert(0, last)
            if lines:
                texts[rank] = "\n".join(map(clipped, lines))
        if not texts:
            self._rank_lines = RankLines()
        text = self._rank_lines.text(texts, self._page)
        heading = "[...] The latest output:\n" * self._appender.full
        return self._bars.show(bars, self._page, now) + self._open_lines.show(heading + text)


def _is_flood(events: list[Output]) -> bool:
    texts = (event.text for event in events if isinstance(event, Printed | RawWrite))
    return len(events) > _FLOOD_LINES or sum(text.count("\n") for text in texts) > _FLOOD_LINES
