"""Publishes cells' output on time. What comes between cells goes to the last one."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from ddpkernel.config import Settings
from ddpkernel.front.spill import Spill
from ddpkernel.front.warning_log import WarningLog
from ddpkernel.model.events import Bundle, Event, Output, Prompt, Relay, Warned, Write
from ddpkernel.model.ranksets import Ranks
from ddpkernel.output.cell import CellOutput
from ddpkernel.output.displays import Displays
from ddpkernel.output.live import HOLD
from ddpkernel.output.page import display_message
from ddpkernel.output.units import Message

_TICK = 0.05
# Jupyter's server drops output past 3,000 messages in 3 s.
_BURST, _MESSAGES_A_SECOND = 1000, 500

Send = Callable[[Message, Any], None]


class Screen:
    def __init__(self, send: Send, relay: Callable[[int, Relay | Prompt], None]) -> None:
        self._send, self._relay = send, relay
        self.warnings = WarningLog()
        self._displays = Displays()
        self._names = itertools.count()
        self._held = False
        self._timer: asyncio.TimerHandle | None = None
        self._start(None, 0, Settings())

    def open(self, parent: Any, count: int, settings: Settings) -> None:
        self._publish(time.monotonic() + HOLD)  # what a thread has just added to the last cell
        self._start(parent, count, settings)

    def _start(self, parent: Any, count: int, settings: Settings) -> None:
        self._parent, self._count, self._running = parent, count, True
        self._displays.next_cell()
        self._echoed: int | None = None
        name = f"ddpkernel-{count}-{next(self._names)}"
        self._cell = CellOutput(name, count, settings.output_limit, settings.live, self._displays)
        self._spill = Spill(count, settings.output_limit)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For a request that is no cell of the user's. Afterwards, output goes where it did."""
        before = self._cell, self._parent, self._count, self._spill
        try:
            yield
        finally:
            self._cell, self._parent, self._count, self._spill = before

    def apply(self, settings: Settings) -> None:
        """For the rest of this cell."""
        self._cell.limit, self._cell.live = settings.output_limit, settings.live
        self._spill.limit = settings.output_limit

    def begin(self, selected: Ranks) -> None:
        if self._cell.transcripts:  # a thread wrote while the cell was being prepared
            self.end()
        self._cell.begin(selected)

    def add(self, rank: int, events: list[Event]) -> None:
        outputs: list[Output] = []
        for event in events:
            if type(event) is Relay or type(event) is Prompt:
                self._relay(rank, event)
                continue
            if type(event) is Warned:
                self.warnings.add(rank, event, self._count)
            outputs.append(event)  # type: ignore[arg-type]
        if outputs:
            self._cell.add(rank, outputs, time.monotonic())
            transcript = self._cell.transcripts[rank]
            if self._running:
                self._spill.save(rank, transcript)
            else:
                transcript.record.take_spill(final=False)
            self._schedule()

    def end(self) -> None:
        self._cell.end(lambda: self._spill.explain(self._cell.transcripts))
        self._schedule()

    def show(self, data: Bundle) -> None:
        self._cell.show(display_message(data))
        self._schedule()

    def print(self, text: str) -> None:
        self._cell.show(Message("stream", {"name": "stdout", "text": text + "\n"}))
        self._schedule()

    def note(self, text: str) -> None:
        if text != self._cell.note:
            self._cell.note = text
            self._schedule()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Shows all that has come, then nothing more: a redraw would take a prompt off the page."""
        self._publish(time.monotonic() + HOLD)
        self._held = True
        try:
            yield
        finally:
            self._held = False
            self._schedule()

    def echo(self, rank: int, text: str) -> None:
        """For the settled form. While the cell runs, the front end shows its own echo."""
        if rank != self._echoed:
            self.end()  # a conversation reads in the order that it took place
        self._echoed = rank
        self._cell.add(rank, [Write("stdout", text)], time.monotonic(), live=False)

    async def close(self) -> None:
        self.end()
        self._running = False
        for index, message in enumerate(self._cell.finish()):
            if index > _BURST and index % 50 == 0:
                await asyncio.sleep(50 / _MESSAGES_A_SECOND)
            self._send(message, self._parent)

    def _schedule(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick)

    def _tick(self) -> None:
        self._timer = None
        if not self._held:
            self._publish(time.monotonic())
            if self._cell.waiting:
                self._schedule()

    def _publish(self, now: float) -> None:
        for message in self._cell.tick(now):
            self._send(message, self._parent)
