"""What ranks have yet to finish, which shows below the rest: open lines, and running bars."""

import re
from collections.abc import Mapping

from ddpkernel.output.merge import Entry
from ddpkernel.output.page import ANY_STREAM, MOST_VARIANTS, Page
from ddpkernel.output.transcript import Transcript
from ddpkernel.output.units import EndedBar, Message, Text, text_message
from ddpkernel.render.labels import alike

HOLD = 0.1  # seconds that output waits for other ranks to match it
_LONGEST_LINE = 2000
_PROGRESS = re.compile(r" *\d+%\|[^|]*\| *\S+|[\d.]+\w* (?=\[)|\[\d[^,\]]*, +[^,\]]*| +$")
_DONE = re.compile(r"([\d.]+)\w*(?:/\S+)? \[\d")


class _RankLines:
    """Each rank's text. Ranks share a line until they first differ, and never again after."""

    def __init__(self, since: float) -> None:
        self.since = since
        self._group: dict[int, int] = {}  # each rank's, by its lowest rank

    def text(self, texts: Mapping[int, str], page: Page) -> str:
        """Bars that differ only in their progress are one, and the slowest is shown."""
        keys = {r: (self._group.get(r), _PROGRESS.sub("", text)) for r, text in texts.items()}
        joinable = {key: group for group, key in keys.values() if group is not None}
        keys = {r: (joinable.get(key) if g is None else g, key) for r, (g, key) in keys.items()}
        groups = [ranks for ranks, _ in alike(keys)]
        self._group.update((rank, ranks[0]) for ranks in groups for rank in ranks)
        shown = [
            page.text(Entry(ranks, Text("", min((texts[r] for r in ranks), key=_done) + "\n")))
            for ranks in groups[:MOST_VARIANTS]
        ]
        hidden = sum(map(len, groups[MOST_VARIANTS:]))
        return "".join(shown) + f"... and {hidden} more ranks\n" * bool(hidden)


def _done(bar: str) -> float:
    found = _DONE.search(bar)
    return float(found[1]) if found and found[1].count(".") < 2 and found[1] != "." else 0.0


def _clipped(text: str) -> str:
    return text[-_LONGEST_LINE:].rstrip()


class Unfinished:
    def __init__(self, page: Page, transcripts: Mapping[int, Transcript]) -> None:
        self._page, self._transcripts = page, transcripts
        self._open_since: dict[int, float] = {}
        self._lines = _RankLines(0)
        self._bars: dict[tuple[int, EndedBar], _RankLines] = {}  # by their row
        self.is_holding = False  # something back, since it may well be finished in a moment

    def began(self, rank: int, now: float) -> float:
        """When the text that the rank has just finished began."""
        return self._open_since.pop(rank, now)

    def note(self, rank: int, now: float) -> None:
        transcript = self._transcripts[rank]
        if transcript.open_lines():
            self._open_since.setdefault(rank, now)
        for row, bar in transcript.running_bars():
            self._bars.setdefault((row, bar), _RankLines(now))

    def running(self) -> dict[tuple[int, EndedBar], dict[int, str]]:
        texts: dict[tuple[int, EndedBar], dict[int, str]] = {}
        for rank, transcript in self._transcripts.items():
            for row, bar in transcript.running_bars():
                texts.setdefault((row, bar), {})[rank] = bar.text
        return dict(sorted(texts.items(), key=lambda item: item[0][0]))

    def messages(self, now: float, latest: Mapping[int, str], ended: list[Entry]) -> list[Message]:
        """`latest` stands for text that is not shown. `ended` are bars that others still run."""
        self.is_holding = False
        heading = "[...] The latest output:\n" * bool(latest)
        messages = [text_message("stdout", heading + self._open_lines(now, latest))]
        running, rows = self.running(), self._bars
        self._bars = {key: rows.get(key) or _RankLines(now - HOLD) for key in running}
        for (row, bar), texts in running.items():
            for entry in (entry for entry in ended if entry.unit == bar and row == 0):
                texts.update((rank, self._page.bars[rank, bar]) for rank in entry.ranks)
            if self._is_due((lines := self._bars[row, bar]).since, now):
                shown = lines.text({r: _clipped(text) for r, text in texts.items()}, self._page)
                messages.append(text_message(ANY_STREAM, shown))
        return [message for message in messages if message.content["text"]]

    def _is_due(self, since: float, now: float) -> bool:
        self.is_holding |= since > now - HOLD
        return since <= now - HOLD

    def _open_lines(self, now: float, latest: Mapping[int, str]) -> str:
        texts = {rank: _clipped(text) for rank, text in latest.items()}
        for rank, since in self._open_since.items():
            lines = [line.text for line in self._transcripts[rank].open_lines()]
            if any(map(str.strip, lines)) and self._is_due(since, now):
                lines = [texts.get(rank, ""), *map(_clipped, lines)]
                texts[rank] = "\n".join(filter(None, lines))
        if not texts:
            self._lines = _RankLines(now)
        return self._lines.text(texts, self._page)
