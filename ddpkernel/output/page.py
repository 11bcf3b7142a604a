"""Writes merged entries as Jupyter messages."""

from collections.abc import Iterable
from typing import Any

from ddpkernel.output.displays import Displays
from ddpkernel.output.merge import Entry
from ddpkernel.output.units import Bar, EndedBar, Message, Notice, Rich, Text
from ddpkernel.protocol.events import Bundle
from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.render.bundles import folded, is_plain, labelled_plain
from ddpkernel.render.labels import alike, at_most, label, label_lines, warning_text

MOST_VARIANTS = 8
MOST_OUTPUTS = 1200
# For text that joins what is above it. One output changes at a stroke, and two a frame apart.
ANY_STREAM = ""


def display_message(data: Bundle) -> Message:
    return Message("display_data", {"data": data, "metadata": {}, "transient": {}})


def joined(messages: list[Message]) -> list[Message]:
    """With neighbouring text of one stream in one message, each part on a line of its own."""
    streams = _Streams()
    for message in messages:
        if message.type == "stream":
            streams.write(message.content["name"], message.content["text"], new_line=True)
        else:
            streams.add(message)
    return streams.finish()


def at_most_outputs(messages: list[Message]) -> list[Message]:
    """Between the first and the last, each stream's text is joined, and displays are left out."""
    if len(messages) <= MOST_OUTPUTS:
        return messages
    kept = MOST_OUTPUTS // 2
    middle, streams = messages[kept:-kept], _Streams()
    texts = [message.content for message in middle if message.type == "stream"]
    for content in sorted(texts, key=lambda content: content["name"] != "stdout"):
        streams.write(content["name"], content["text"], new_line=False)
    if displays := len(middle) - len(texts):
        gap = f"[... A cell shows up to {MOST_OUTPUTS} outputs, so {displays} are left out. ...]\n"
        streams.write("stderr", gap, new_line=True)
    return [*messages[:kept], *streams.finish(), *messages[-kept:]]


class Page:
    """Lays out the output of a cell that runs on the `selected` ranks."""

    def __init__(self, selected: Ranks, count: int, displays: Displays, in_place: bool) -> None:
        self.selected, self._in_place = selected, in_place
        self._count = count
        self._displays = displays
        self._labels: dict[Ranks, str] = {}
        self.bars: dict[tuple[int, EndedBar], str] = {}  # how each ended on each rank

    def text(self, entry: Entry) -> str:
        """A unit of text as it will show."""
        assert type(entry.unit) is Text
        if entry.ranks == self.selected:
            return entry.unit.text
        if entry.ranks not in self._labels:
            self._labels[entry.ranks] = label(entry.ranks)
        return label_lines(self._labels[entry.ranks], entry.unit.text)

    def messages(self, entries: Iterable[Entry]) -> list[Message]:
        streams = _Streams()
        variants: list[tuple[Ranks, Rich]] = []
        shown_by: set[int] = set()
        for entry in entries:
            ranks, unit = entry
            if variants and (not isinstance(unit, Rich) or not shown_by.isdisjoint(ranks)):
                self._show_variants(variants, streams)
                variants, shown_by = [], set()
            if isinstance(unit, Rich):
                variants.append((ranks, unit))
                shown_by.update(ranks)
            elif isinstance(unit, Notice):
                text = warning_text(ranks, unit.category, unit.message, unit.location)
                streams.write("stderr", text, new_line=True)
            elif isinstance(unit, EndedBar):
                stream = ANY_STREAM if self._in_place else unit.stream
                streams.write(stream, self._bar_text(ranks, unit), new_line=True)
            else:
                streams.write(unit.stream, self.text(entry), new_line=ranks != self.selected)
        self._show_variants(variants, streams)
        return streams.finish()

    def _bar_text(self, ranks: Ranks, bar: EndedBar) -> str:
        variants = alike({rank: Bar(self.bars[rank, bar].rstrip()) for rank in ranks})
        lines = [self.text(Entry(some, Text("", text))).rstrip() for some, text in variants]
        return "\n".join(at_most(lines)) + "\n"

    def _show_variants(self, variants: list[tuple[Ranks, Rich]], streams: "_Streams") -> None:
        for ranks, unit in variants[:MOST_VARIANTS]:
            labelled, data = ranks != self.selected, unit.data
            if labelled and is_plain(data):
                data = {"text/plain": labelled_plain(ranks, data)}
            elif labelled:
                streams.write("stdout", label(ranks) + "\n", new_line=True)
            content: dict[str, Any] = {"data": data, "metadata": unit.metadata}
            if unit.kind == "execute_result":
                content["execution_count"] = self._count
            elif unit.display_id:
                content = self._displays.place(ranks, unit, labelled)
            streams.add(Message(unit.kind, content))
        if rest := variants[MOST_VARIANTS:]:
            streams.add(display_message(folded([(ranks, unit.data) for ranks, unit in rest])))


class _Streams:
    """Joins neighbouring text into one message."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._name = ""
        self._parts: list[str] = []

    def write(self, name: str, text: str, new_line: bool) -> None:
        name = name or (self._name if self._parts else "stdout")
        if name != self._name:
            self.finish()
            self._name = name
        if new_line and self._parts and not self._parts[-1].endswith("\n"):
            self._parts.append("\n")
        self._parts.append(text)

    def add(self, message: Message) -> None:
        self.finish().append(message)

    def finish(self) -> list[Message]:
        if self._parts:
            content = {"name": self._name, "text": "".join(self._parts)}
            self._messages.append(Message("stream", content))
            self._parts = []
        return self._messages
