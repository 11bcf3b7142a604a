"""Turns the bytes that come from one rank into events, and follows the marks among them."""

import asyncio
import codecs
from collections.abc import Callable

from ddpkernel.protocol.event_buffer import EventReader
from ddpkernel.protocol.events import (
    Logged,
    Mark,
    Observed,
    Printed,
    Ran,
    RankEvent,
    RawWrite,
    Relay,
    Sampled,
    SubshellEnded,
    SubshellOutput,
    Write,
)
from ddpkernel.protocol.evidence import Observation
from ddpkernel.protocol.hosts import Emitted
from ddpkernel.protocol.progress import Sample

_LAST_WORDS = 4000
_NOT_OUTPUT = frozenset([Mark, Ran, Observed, Sampled, SubshellOutput, SubshellEnded])
_Decoder = codecs.getincrementaldecoder("utf-8")


class Feed:
    def __init__(self, notify: Callable[[], None]) -> None:
        self._notify = notify
        self.ended = ""  # the token of the last request whose output has all arrived
        self.announced = asyncio.Event()
        self.last_words = ""
        self.statements: list[Ran] = []  # of the last request
        self.on_observation: Callable[[Observation], None] = lambda _: None
        self.on_sample: Callable[[Sample], None] = lambda _: None
        self.subshell_requests: dict[
            str, Callable[[SubshellOutput | SubshellEnded], None]
        ] = {}  # by token
        self.staged = ""  # the label of the automatic save that it holds
        self._muted = True  # start-up and repairs show only if the rank dies in them
        self._events = EventReader()
        self._decoders = {name: _Decoder("replace") for name in ("stdout", "stderr")}

    def read(self, emitted: Emitted) -> list[RankEvent]:
        """The events to show, from a piece of its output."""
        events = self._events.feed(emitted.events)
        for stream, data in (("stdout", emitted.stdout), ("stderr", emitted.stderr)):
            if data:
                events.append(RawWrite(stream, self._decoders[stream].decode(data)))
        shown: list[RankEvent] = []
        start = 0
        for at in [at for at, event in enumerate(events) if type(event) in _NOT_OUTPUT]:
            shown += self._audible(events[start:at]) + self._passed(events[at])  # type: ignore[arg-type]
            start = at + 1
        return shown + self._audible(events[start:])

    def _audible(self, events: list[RankEvent]) -> list[RankEvent]:
        texts = (
            event.text
            for event in events[-64:]
            if isinstance(event, Write | Printed | Logged | RawWrite)
        )
        self.last_words = (self.last_words + "".join(texts))[-_LAST_WORDS:]
        return [event for event in events if type(event) is Relay] if self._muted else events

    def _passed(
        self, mark: Mark | Ran | Observed | Sampled | SubshellOutput | SubshellEnded
    ) -> list[RankEvent]:
        if isinstance(mark, SubshellOutput | SubshellEnded):
            self.subshell_requests.get(mark.token, lambda _: None)(mark)
            return []
        if isinstance(mark, Observed):
            self.on_observation(mark.observation)
            return []
        if isinstance(mark, Sampled):
            self.on_sample(mark.sample)
            return []
        if isinstance(mark, Ran):
            self.statements.append(mark)
            return []
        if mark.name == "staged":
            self.staged = mark.token
            return []
        if mark.name == "ready":
            self.announced.set()
        elif mark.name == "begin":
            self.last_words = ""
        elif mark.name == "end":
            self.ended = mark.token
            self._notify()
        self._muted = mark.name in ("ready", "mute")
        halves = (
            (name, decoder.decode(b"", final=True)) for name, decoder in self._decoders.items()
        )
        return [RawWrite(name, text) for name, text in halves if text]
