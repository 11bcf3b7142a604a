"""The units of merging: one print call, descriptor line, display or warning."""

import hashlib
import re
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple

import msgspec

from ddpkernel.protocol.events import Bundle, Display

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_TIMING = re.compile(r"[\d:]+(<[\d:?]+)?, +[\d.?]+ ?(\S*/s|s/\w+)| +$")
_RATE = re.compile(r"\[\d[\d:]+, +[\d.?]+ ?(\S*/s|s/\w+)")
_LINE = re.compile(".*\n")
_CLOCK = re.compile(r"(?<![\d:])\d\d:\d\d:\d\d([.,]\d+)?")
_encode = msgspec.json.Encoder().encode
_WIDGET = "application/vnd.jupyter.widget-view+json"


class Bar(str):
    """A progress bar's text. Bars that differ only in their timing are the same bar."""

    def __eq__(self, other: object) -> bool:
        return type(other) is Bar and _TIMING.sub("", self) == _TIMING.sub("", other)

    def __hash__(self) -> int:
        return hash(_TIMING.sub("", self))


def is_bar(text: str) -> bool:
    """Whether redrawn text is tqdm's, with a total or without."""
    return "%|" in text or _RATE.search(text) is not None


class LogLine(str):
    """A record from `logging`. Those that differ only in their time of day are the same record."""

    def __eq__(self, other: object) -> bool:
        return type(other) is LogLine and _CLOCK.sub("", self, 1) == _CLOCK.sub("", other, 1)

    def __hash__(self) -> int:
        return hash(_CLOCK.sub("", self, 1))


class Text(NamedTuple):
    stream: str
    text: str


class Lines(NamedTuple):
    """Whole lines, each of which is a Text. Most of a flood is dropped before it is split."""

    stream: str
    text: str

    def units(self) -> list[Text]:
        if len(lines := _LINE.findall(self.text)) == 1:
            return [Text(*self)]
        # Without a Python call for each, and with one object for lines that are equal.
        distinct = dict.fromkeys(lines)
        made = map(tuple.__new__, repeat(Text), zip(repeat(self.stream), distinct))
        if len(distinct) == len(lines):
            return list(made)
        return list(map(dict(zip(distinct, made, strict=True)).__getitem__, lines))

    def last(self) -> Text:
        return Text(self.stream, self.text[self.text.rfind("\n", 0, -1) + 1 :])


@dataclass(frozen=True)
class Rich:
    kind: str
    digest: str
    display_id: str | None
    data: Bundle = field(compare=False)
    metadata: Bundle = field(compare=False)
    size: int = field(compare=False, default=0)

    @property
    def is_widget(self) -> bool:
        return _WIDGET in self.data


@dataclass(frozen=True)
class EndedBar:
    """The nth progress bar of that name. It is the same bar on each rank, whatever it shows."""

    stream: str
    name: str
    number: int
    text: str = field(compare=False)


@dataclass(frozen=True)
class Notice:
    """A warning. It is the same warning wherever it was raised."""

    category: str
    message: str
    location: str = field(compare=False)


Unit = Text | Rich | Notice | EndedBar
Part = Unit | Lines


def units_of(parts: list[Part]) -> list[Unit]:
    units: list[Unit] = []
    for part in parts:
        units += part.units() if isinstance(part, Lines) else [part]
    return units


class Message(NamedTuple):
    """An iopub message to publish."""

    type: str
    content: dict[str, Any]


def text_message(stream: str, text: str) -> Message:
    return Message("stream", {"name": stream, "text": text})


def digest_and_size(display: Display) -> tuple[str, int]:
    data = {_WIDGET: display.data[_WIDGET]} if _WIDGET in display.data else dict(display.data)
    if isinstance(data.get("text/plain"), str):
        # Or the result of plt.plot would show once for each rank.
        data["text/plain"] = _ADDRESS.sub("", data["text/plain"])
    encoded = msgspec.json.encode([data, display.metadata], order="sorted")
    return hashlib.sha256(encoded).hexdigest()[:24], len(encoded)


def wire_size(text: str) -> int:
    # As Jupyter's server counts it: a control character takes six bytes.
    return len(_encode(str(text))) - 2
