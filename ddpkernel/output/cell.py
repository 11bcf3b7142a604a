"""One cell's output: takes the ranks' events and the clock, and says what to publish.

A page that updates displays `in_place` keeps what it was shown while the cell ran. Any other client
ends with the settled form, which depends only on what each rank emitted.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial

from ddpkernel.output.displays import Displays
from ddpkernel.output.live import Live
from ddpkernel.output.page import Page, joined
from ddpkernel.output.settled import settle
from ddpkernel.output.tail import Tail
from ddpkernel.output.transcript import Transcript
from ddpkernel.output.unfinished import HOLD, Unfinished
from ddpkernel.output.units import EndedBar, Message, Part, Rich, text_message, wire_size
from ddpkernel.protocol.events import Bundle, Display, Output
from ddpkernel.protocol.ranksets import Ranks

_RESENT_BYTES_PER_SECOND = 400_000
_NOTE_SECONDS = 0.15
_PLOT_SECONDS = 1.0
_NO_OUTPUTS = ("update_display_data", "clear_output")


class CellOutput:
    """A cell is a series of sections: runs of code on some ranks, and the kernel's own output."""

    def __init__(
        self,
        name: str,
        count: int,
        limit: int,
        live: bool,
        displays: Displays,
        in_place: bool = False,
    ) -> None:
        self._count, self.limit, self.live, self._displays = count, limit, live, displays
        self.in_place = in_place
        self._name, self._tail = name, Tail(name, displays, in_place)
        self.settled: list[Message] = []  # of the sections that have ended
        self._ended: list[Callable[[], list[Message]]] = []  # what each has yet to show
        self._sent: list[Message] = []
        self.note = ""  # shown while the cell runs, and gone when it ends
        self._note_since: float | None = None
        self._clear_at: float | None = None  # the user has asked for it
        self._must_clear = self._has_echo = self._finished = self._is_stale = False
        self._has_displays = False
        self._pinned: Message | None = None
        self._pin_is_due = self._pin_is_shown = False
        self._next_tick = 0.0
        self.is_asking = False  # clearing would take the prompt off the page
        self.begin(())

    def begin(self, selected: Ranks) -> None:
        """Starts a section of code."""
        self._page = Page(selected, self._count, self._displays, self.in_place)
        self.transcripts: dict[int, Transcript] = {}
        self._live = self._new_live()

    def _new_live(self) -> Live:
        tail = self._tail if self.in_place else None
        return Live(self._page, self.transcripts, tail, self.limit, self._used)

    @property
    def _used(self) -> int:
        return sum(wire_size(m.content["text"]) for m in self.settled if m.type == "stream")

    def add(self, rank: int, events: Iterable[Output], now: float, live: bool = True) -> None:
        if rank not in self.transcripts:
            self.transcripts[rank] = Transcript(self.limit)
        clears, self._is_stale = self.transcripts[rank].clears, True
        parts = [part for event in events for part in self._record(rank, event)]
        self._note_bars(rank, parts)
        if self.transcripts[rank].clears != clears and not self._finished:
            self.settled, self._ended, self._must_clear = [], [], self.live
            # A plot takes a while to draw, and the page would be short until then.
            wait, self._has_displays = _PLOT_SECONDS if self._has_displays else HOLD, False
            self._clear_at = self._clear_at or now + wait
        if any(type(part) is Rich for part in parts):
            self._has_displays = True
            self._clear_at = self._clear_at and min(self._clear_at, now + HOLD)
        if self.live and live and self._clear_at is None:
            self._live.add(rank, parts, now)

    def _record(self, rank: int, event: Output) -> list[Part]:
        transcript = self.transcripts[rank]
        if not isinstance(event, Display):
            return transcript.add(event)
        unit = self._displays.unit(rank, event)
        if event.kind != "update_display_data":
            return transcript.add(unit)
        transcript.update(unit.display_id or "", unit)
        self._live.refresh()
        return []

    def _note_bars(self, rank: int, parts: list[Part]) -> None:
        self._page.bars.update(((rank, p), p.text) for p in parts if type(p) is EndedBar)

    def end(self, explain_gap: Callable[[], str]) -> None:
        """Ends a section of code. explain_gap is called only if text has to be left out."""
        is_begun = self._live.has_committed and self._clear_at is None
        for rank, transcript in self.transcripts.items():
            self._note_bars(rank, parts := transcript.close())
            if is_begun:
                self._live.add(rank, parts, 0.0)
        settled = self._settle(explain_gap := cache(explain_gap))
        self.settled += settled
        self._ended.append(partial(self._live.finish, explain_gap) if is_begun else lambda: settled)
        self._clear_at, self._is_stale = None, True
        self.begin(self._page.selected)

    def show(self, message: Message) -> None:
        """Adds a section of the kernel's own."""
        self.settled.append(message)
        self._ended.append(lambda: [message])
        self._is_stale = True

    def set_note(self, text: str) -> None:
        self.note, self._is_stale = text, True

    def echo(self, rank: int, events: Iterable[Output], now: float) -> None:
        """Adds to the settled form what the front end has shown by itself."""
        self.add(rank, events, now, live=False)
        self._has_echo = True

    def pin(self, data: Bundle, metadata: Bundle) -> None:
        """Shows or updates a display that keeps its place, and is no part of the settled form."""
        transient = {"display_id": f"{self._name}-pinned"}
        self._pinned = Message(
            "display_data", {"data": data, "metadata": metadata, "transient": transient}
        )
        self._pin_is_due = self._is_stale = True

    @property
    def pinned(self) -> list[Message]:
        return [self._pinned] if self._pinned else []

    def _show_pinned(self, now: float) -> list[Message]:
        is_due, self._pin_is_due = self._pin_is_due, False
        if not (self._pinned and (is_due or not self._pin_is_shown)):
            return []
        if self._pin_is_shown:
            return [self._pinned._replace(type="update_display_data")]
        self._pin_is_shown = True
        return self._cut(now) + self.pinned

    def _cut(self, now: float) -> list[Message]:
        return self._tick(now, commits_all=True) + self._tail.cut()

    def answered(self, now: float) -> list[Message]:
        """The front end has added an answer to the page, and what follows belongs below it."""
        if not self.live or self._must_clear:
            return []
        messages, self._is_stale = self._cut(now), True
        return self._track(messages)

    def so_far(self, now: float) -> list[Message]:
        """The settled form of a cell that still runs."""
        unfinished = Unfinished(self._page, self.transcripts)
        for rank in self.transcripts:
            unfinished.note(rank, now - HOLD)
        note = [text_message("stdout", self.note + "\n")] * bool(self.note)
        body = self._settle(lambda: "[...]\n")
        return self.pinned + self.settled + body + joined(unfinished.messages(now, {}, []) + note)

    @property
    def waiting(self) -> bool:
        """Whether a later tick has something to publish."""
        has_note_to_show = bool(self.note) and self._note_since != float("-inf")
        return self.live and (self._is_stale or self._live.waiting or has_note_to_show)

    def tick(self, now: float, at_once: bool = False) -> list[Message]:
        is_early = now < max(self._next_tick, self._clear_at or 0.0) and not at_once
        if not self.live or is_early or (self._must_clear and self.is_asking):
            return []
        if self._clear_at is not None:
            self._clear_at, self._live = None, self._new_live()
            for rank, transcript in self.transcripts.items():
                self._live.catch_up(rank, transcript.parts(), transcript.record.is_flood, now)
        if clears := self._must_clear:
            self._tail.forget()
        # After a clearing it goes first, where it stays put.
        messages = self.pinned if clears else self._show_pinned(now)
        self._pin_is_shown |= clears and bool(messages)
        messages += self._tick(now + HOLD * at_once)
        # Those send again what has been sent, so they are paced.
        resent = [m for m in messages if clears or m.type == "update_display_data"]
        self._next_tick = now + sum(map(_size, resent)) / _RESENT_BYTES_PER_SECOND
        return self._track(self._cleared(messages))

    def _tick(self, now: float, commits_all: bool = False) -> list[Message]:
        ended, self._ended, self._is_stale = self._ended, [], False
        final, open_end = self._live.tick(now + HOLD * commits_all, commits_all)
        final = [message for rest in ended for message in rest()] + final
        messages = self._tail.commit(final) if self.in_place else final
        if not commits_all:
            messages += self._tail.show(open_end, self._note_due(now))
        # The page grows first, so that it is never shorter in between.
        messages.sort(key=lambda message: message.type == "update_display_data")
        return messages + [m for m in self._displays.take_updates() if not self._tail.holds(m)]

    def _cleared(self, messages: list[Message]) -> list[Message]:
        if not self._must_clear:
            return messages
        self._must_clear, self._sent = False, []
        waits = any(message.type != "update_display_data" for message in messages)
        return [Message("clear_output", {"wait": waits}), *messages]

    def finish(self) -> list[Message]:
        """Later output, from threads, is only appended."""
        self.note, self._finished, self.is_asking = "", True, False
        if self.in_place and self.live:
            messages = self.tick(0.0, at_once=True)
            self._tail.give_up_the_notes_room()  # at the next tick, when any error has filled it
            self._is_stale = self._tail.is_open
        else:
            # Messages are compared, not their text: runners save each as an output of its own.
            self._must_clear |= self._has_echo or self.settled[: len(self._sent)] != self._sent
            rest = self.settled[0 if self._must_clear else len(self._sent) :]
            rest, self._pin_is_due, self._pin_is_shown = rest + self.pinned, False, True
            messages = self._cleared(rest) + self._displays.take_updates()
            self._ended, self._is_stale, self.live = [], False, True
            self._tail.forget()
        return messages

    def _note_due(self, now: float) -> str:
        """One that would be gone in a moment is never shown."""
        if not self.note:
            self._note_since = None
        elif self._note_since is None:
            self._note_since = now
        elif now - self._note_since >= _NOTE_SECONDS:
            self._note_since = float("-inf")
            return self.note
        return ""

    def _settle(self, explain_gap: Callable[[], str]) -> list[Message]:
        parts = {rank: transcript.parts() for rank, transcript in self.transcripts.items()}
        is_flood = any(transcript.record.is_flood for transcript in self.transcripts.values())
        left = max(self.limit - self._used, 0)
        return settle(parts, self._page, is_flood, left, left // 2, explain_gap)

    def _track(self, messages: list[Message]) -> list[Message]:
        if not (self._finished or self.in_place):
            self._sent += [m for m in messages if m.type not in _NO_OUTPUTS]
        return messages


def _size(message: Message) -> int:
    """Of its text, and a little for the message itself."""
    content = message.content
    return 800 + len(content.get("text") or content.get("data", {}).get("text/plain", ""))
