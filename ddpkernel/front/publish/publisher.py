"""Publishes cells' output on time. What comes between cells goes to the last one."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ddpkernel.config import Settings
from ddpkernel.front.publish.overflow_files import OverflowFiles
from ddpkernel.front.publish.warning_log import WarningLog
from ddpkernel.output.cell import CellOutput
from ddpkernel.output.displays import Displays
from ddpkernel.output.pacing import Pacer
from ddpkernel.output.page import display_message
from ddpkernel.output.units import Message, text_message
from ddpkernel.protocol.events import Bundle, Output, Prompt, RankEvent, Relay, Warned, Write
from ddpkernel.protocol.ranksets import Ranks

_TICK = 0.05
_names = itertools.count()  # no two publishers may give a display the same id

Send = Callable[[Message, Any], None]


class Publisher:
    def __init__(
        self,
        send: Send,
        relay: Callable[[int, Relay | Prompt], None],
        warnings: WarningLog | None = None,
    ) -> None:
        self._send, self._relay = send, relay
        self.warnings = warnings or WarningLog()
        self._displays = Displays(f"{next(_names)}-")
        self.logs_warnings = True
        self._timer: asyncio.TimerHandle | None = None
        self._start(None, 0, Settings(), True, False)

    def open(
        self, parent: Any, count: int, settings: Settings, numbered: bool, in_place: bool
    ) -> None:
        """A cell that is not `numbered` shows its result under the number before `count`."""
        self._flush()  # what a thread has just added to the last cell
        for message in self._pacer.take_all():
            self._send(message, self._parent)
        self._start(parent, count, settings, numbered, in_place)

    def _start(
        self, parent: Any, count: int, settings: Settings, numbered: bool, in_place: bool
    ) -> None:
        self._parent, self._count, self._running = parent, count, True
        self._displays.next_cell()
        self._echoed: int | None = None
        name = f"ddpkernel-{count}-{next(_names)}"
        shown = count if numbered else count - 1
        self._cell = CellOutput(
            name, shown, settings.output_limit, settings.live, self._displays, in_place
        )
        self._spill, self._pacer = OverflowFiles(count, settings.output_limit), Pacer()
        self.apply(settings)

    @property
    def cell(self) -> CellOutput:
        return self._cell

    @contextlib.contextmanager
    def off_the_page(self) -> Iterator[None]:
        # For a request that is no cell of the user's. Afterwards, output goes where it did.
        before = self._cell, self._parent, self._count, self._spill, self._pacer
        try:
            yield
        finally:
            self._cell, self._parent, self._count, self._spill, self._pacer = before

    def apply(self, settings: Settings) -> None:
        # For the rest of this cell.
        self._cell.limit, self._cell.live = settings.output_limit, settings.live
        self._spill.limit = settings.output_limit
        # Whoever raises our limit has no server, or has raised that one's too.
        self._pacer.count_bytes = settings.output_limit <= Settings.output_limit

    def begin(self, selected: Ranks) -> None:
        if self._cell.transcripts:  # a thread wrote while the cell was being prepared
            self.end()
        self._cell.begin(selected)

    def add(self, rank: int, events: list[RankEvent]) -> None:
        outputs: list[Output] = []
        for kind, group in itertools.groupby(events, type):
            run: list[Any] = list(group)
            if kind is Relay or kind is Prompt:
                for event in run:
                    self._relay(rank, event)
                continue
            for warning in run if kind is Warned and self.logs_warnings else ():
                self.warnings.add(rank, warning, self._count)
            outputs += run
        if outputs:
            self._cell.add(rank, outputs, time.monotonic())
            transcript = self._cell.transcripts[rank]
            if self._running:
                self._spill.save(rank, transcript)
            else:
                transcript.record.take_spill(final=False)
            self._schedule()

    def end(self) -> None:
        self._cell.end(partial(self._spill.explain, self._cell.transcripts))
        self._schedule()

    def show(self, data: Bundle) -> None:
        self.append(display_message(data))

    def print(self, text: str, stream: str = "stdout") -> None:
        self.append(text_message(stream, text + "\n"))

    def append(self, message: Message) -> None:
        self._cell.show(message)
        self._schedule()

    def pin(self, data: Bundle, metadata: Bundle) -> None:
        self._cell.pin(data, metadata)
        self._schedule()

    def note(self, text: str) -> None:
        if text != self._cell.note:
            self._cell.set_note(text)
            self._schedule()

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """Shows all that has come, and then clears nothing until the prompt is answered."""
        self._flush()
        self._cell.is_asking = True
        try:
            yield
        finally:
            self._cell.is_asking = False
            self._schedule()
        self._publish(self._cell.answered(time.monotonic()))

    def echo(self, rank: int, text: str) -> None:
        # For the settled form. While the cell runs, the front end shows its own echo.
        if self._cell.in_place:
            return
        if rank != self._echoed:
            self.end()  # a conversation reads in the order that it took place
        self._echoed = rank
        self._cell.echo(rank, [Write("stdout", text)], time.monotonic())

    async def close(self) -> None:
        self.end()
        self._running = False
        self._publish(self._cell.finish())
        while self._pacer.waiting:
            await asyncio.sleep(_TICK)
            self._publish([])
        if self._cell.waiting:
            self._schedule()

    def _schedule(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self._publish([])
        # While the cell's output waits, its newer updates replace the older ones.
        behind = self._pacer.waiting or self._pacer.strained
        if not behind:
            self._publish(self._cell.tick(time.monotonic()))
        if behind or self._cell.waiting or self._pacer.waiting:
            self._schedule()

    def _flush(self) -> None:
        self._publish(self._cell.tick(time.monotonic(), at_once=True))

    def _publish(self, messages: list[Message]) -> None:
        self._pacer.add(messages)
        for message in self._pacer.take(time.monotonic()):
            self._send(message, self._parent)
