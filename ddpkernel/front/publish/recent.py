"""The output and outcome of recent cells, which a page that was closed has missed."""

import time
from dataclasses import dataclass, field

from ddpkernel.output.cell import CellOutput
from ddpkernel.output.page import display_message
from ddpkernel.output.units import Message, text_message
from ddpkernel.protocol.errors import UsageError
from ddpkernel.protocol.events import SUMMARY_STREAM, pack
from ddpkernel.render.labels import at_most
from ddpkernel.render.report import Error
from ddpkernel.render.tables import duration_text

_MOST_CELLS, _MOST_BYTES = 100, 50_000_000


@dataclass
class _Cell:
    count: int
    first_line: str
    client: str
    running: CellOutput | None
    began: float = field(default_factory=time.monotonic)
    ended: float = 0.0
    error: Error | None = None
    outputs: list[Message] = field(default_factory=list)
    size: int = 0

    @property
    def outcome(self) -> str:
        now = time.monotonic()
        if self.running:
            return f"Cell {self.count} has been running for {duration_text(now - self.began)}."
        when = (
            f"after {duration_text(self.ended - self.began)}, {duration_text(now - self.ended)} ago"
        )
        if self.error is None:
            return f"Cell {self.count} finished {when}."
        if self.error.ename == "KeyboardInterrupt":
            return f"Cell {self.count} was stopped {when}."
        cause = f"{self.error.ename}: {self.error.evalue}".partition("\n")[0][:200]
        return f"Cell {self.count} failed {when}: {cause.rstrip(': .')}."


class RecentCells:
    def __init__(self) -> None:
        self._cells: list[_Cell] = []
        self._unseen: _Cell | None = None  # it failed, and its client may have been gone

    def begin(self, count: int, code: str, client: str, output: CellOutput) -> None:
        self._cells.append(_Cell(count, code.strip().partition("\n")[0][:60], client, output))

    def end(self, error: Error | None) -> None:
        cell = self._cells[-1]
        outputs, cell.running = (
            cell.running.pinned + cell.running.settled if cell.running else [],
            None,
        )
        cell.error, cell.ended = error, time.monotonic()
        cell.outputs, cell.size = _within_the_limit(outputs)
        self._unseen = cell if error else None
        del self._cells[:-_MOST_CELLS]
        while sum(one.size for one in self._cells) > _MOST_BYTES:
            del self._cells[0]

    def note_seen(self, count: int) -> None:
        if self._unseen and self._unseen.count == count:
            self._unseen = None

    def take_news(self, client: str) -> str:
        """Of a failure that this client can't have seen."""
        cell, self._unseen = self._unseen, None
        if cell is None or cell.client == client:
            return ""
        return f"{cell.outcome} `%ddp output {cell.count}` shows its output."

    def outcomes(self, but_for: CellOutput | None = None) -> str:
        """Of the cell that runs, and of the last that has ended."""
        cells = [cell for cell in self._cells[-2:] if not (but_for and cell.running is but_for)]
        return "\n".join(
            cell.outcome for cell in cells[-2 if cells and cells[-1].running else -1 :]
        )

    def replay(self, count: int | None, but_for: CellOutput) -> list[Message]:
        cells = [cell for cell in self._cells if cell.running is not but_for]
        cell = next((one for one in reversed(cells) if count in (None, one.count)), None)
        if cell is None:
            kept = at_most([f"  {one.count}: {one.first_line}" for one in reversed(cells)], 10)
            lacks = f"The output of cell {count} is not kept. These are:"
            raise UsageError("\n".join([lacks, *kept]) if kept else "No cell has run yet.")
        outputs = cell.running.so_far(time.monotonic()) if cell.running else cell.outputs
        error = (
            [text_message("stderr", "\n".join(cell.error.traceback) + "\n")] if cell.error else []
        )
        return [text_message(SUMMARY_STREAM, cell.outcome + "\n"), *map(_copy, outputs), *error]


def _copy(message: Message) -> Message:
    """It is no result of this cell's, and no later update is for it."""
    if message.type == "stream":
        return message
    return Message("display_data", {key: message.content[key] for key in ("data", "metadata")})


def _within_the_limit(outputs: list[Message]) -> tuple[list[Message], int]:
    """The text has a limit of its own. Of the displays, the latest stay."""
    kept, total = [], 0
    for message in reversed(outputs):
        size = len(message.content["text"] if message.type == "stream" else pack(message.content))
        if message.type != "stream" and total + size > _MOST_BYTES // 2:
            message, size = (
                display_message({"text/plain": "[This display was too large to keep.]"}),
                0,
            )
        kept.append(message)
        total += size
    return kept[::-1], min(total, _MOST_BYTES)
