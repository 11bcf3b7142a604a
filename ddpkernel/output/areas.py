"""The parts of a running cell that are rewritten in place: notes, unfinished lines and bars.

None of them shrinks while it is in use, since everything below it would jump.
"""

import re
from collections import Counter
from collections.abc import Mapping

from ddpkernel.output.live import HOLD
from ddpkernel.output.merge import Entry
from ddpkernel.output.page import MOST_VARIANTS, Page
from ddpkernel.output.units import Message, Text
from ddpkernel.protocol.events import Bundle
from ddpkernel.render.labels import alike

_LONGEST_LINE = 2000
_PROGRESS = re.compile(r" *\d+%\|[^|]*\| *\S+|[\d.]+\w* (?=\[)|\[\d[^,\]]*, +[^,\]]*| +$")
_DONE = re.compile(r"([\d.]+)\w*(?:/\S+)? \[\d")
_STDERR = "application/vnd.jupyter.stderr"  # JupyterLab shows it as it does that stream


class Area:
    """A display that is blank when it has nothing to say."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._serial = 0
        self.text = ""

    def forget(self) -> None:
        """The page was cleared."""
        self.text = ""

    def show(self, text: str, stream: str = "stdout") -> list[Message]:
        if text == self.text:
            return []
        # Once blanked it starts again at the end of the page, where the user is looking.
        kind = "update_display_data" if self.text else "display_data"
        self._serial += not self.text
        self.text = text
        data: Bundle = {"text/plain": text} if text else {}
        if text and stream == "stderr":
            data[_STDERR] = text
        transient = {"display_id": f"{self._name}-{self._serial}"}
        return [Message(kind, {"data": data, "metadata": {}, "transient": transient})]


class RankLines:
    """Each rank's text. Ranks share a line until they first differ, and never again after."""

    def __init__(self) -> None:
        self._group: dict[int, int] = {}  # each rank's, by its lowest rank
        self._height = 0

    def text(self, texts: Mapping[int, str], page: Page, bars: bool = False) -> str:
        """`bars` that differ only in their progress are one, and the slowest is shown."""
        keys = {
            rank: (self._group.get(rank), _PROGRESS.sub("", text) if bars else text)
            for rank, text in texts.items()
        }
        joinable = {key: group for group, key in keys.values() if group is not None}
        keys = {r: (joinable.get(key) if g is None else g, key) for r, (g, key) in keys.items()}
        groups = [ranks for ranks, _ in alike(keys)]
        self._group.update((rank, ranks[0]) for ranks in groups for rank in ranks)
        shown = []
        for ranks in groups[:MOST_VARIANTS]:
            text = min((texts[rank] for rank in ranks), key=_done) if bars else texts[ranks[0]]
            shown += page.text(Entry(ranks, Text("stdout", text))).rstrip("\n").split("\n")
        if hidden := sum(map(len, groups[MOST_VARIANTS:])):
            shown.append(f"... and {hidden} more ranks")
        self._height = max(self._height, len(shown))
        return "\n".join(shown + [" "] * (self._height - len(shown)))


def _done(bar: str) -> float:
    found = _DONE.search(bar)
    return float(found[1]) if found and found[1].count(".") < 2 and found[1] != "." else 0.0


def clipped(line: Text) -> str:
    return line.text[-_LONGEST_LINE:].rstrip("\r\n")


class _Bar:
    def __init__(self, name: str, since: float) -> None:
        self.area, self.lines, self.since = Area(name), RankLines(), since
        self.texts: dict[int, str] = {}
        self.stream = "stderr"


class Bars:
    """The ranks' nth progress bars share an area, in which they stay once they have ended."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._ended: Counter[int] = Counter()  # by rank
        self._bars: dict[int, _Bar] = {}

    @property
    def waiting(self) -> bool:
        return any(bar.texts and not bar.area.text for bar in self._bars.values())

    def forget(self) -> None:
        """The page was redrawn, with the bars that have ended."""
        self._bars.clear()

    def end(self, rank: int, line: Text) -> bool:
        """Whether the bar is on the page. One that was too quick for that is ordinary text."""
        bar = self._bars.get(self._ended[rank])
        self._ended[rank] += 1
        if bar and bar.area.text:
            bar.texts[rank] = clipped(line)
        elif bar:
            bar.texts.pop(rank, None)
        return bool(bar and bar.area.text)

    def show(self, running: Mapping[int, Text], page: Page, now: float) -> list[Message]:
        for rank, line in running.items():
            if (number := self._ended[rank]) not in self._bars:
                self._bars[number] = _Bar(f"{self._name}-{number}", now)
            self._bars[number].texts[rank], self._bars[number].stream = clipped(line), line.stream
        messages = []
        for number, bar in list(self._bars.items()):
            if bar.texts and now - bar.since >= HOLD:  # so what was printed before it comes first
                messages += bar.area.show(bar.lines.text(bar.texts, page, bars=True), bar.stream)
            if number < min((self._ended[rank] for rank in page.selected), default=0):
                del self._bars[number]
        return messages
