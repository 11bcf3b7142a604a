"""Keeps the head and tail of one rank's units, and hands over the text in between."""

from collections import deque
from collections.abc import Iterable

from ddpkernel.output.units import Lines, Part, Text

# Each change of stream is an output of its own, and a cell shows far fewer.
_MOST_STREAM_CHANGES = 20_000


class ClippedUnits:
    """Keeps at least limit/2 characters at each end, and every display and warning."""

    def __init__(self, limit: int) -> None:
        self._half = limit // 2
        self._head: list[Part] = []
        self._middle: list[Part] = []
        self._tail: deque[Part] = deque()
        self._head_size = self._tail_size = 0
        self._spill: list[str] = []
        self.dropped = False
        self._stream, self._stream_changes = "", 0

    @property
    def is_flood(self) -> bool:
        return self.dropped or self._stream_changes > _MOST_STREAM_CHANGES

    def add_lines(self, lines: Lines) -> None:
        """As appending each would."""
        stream, text = lines
        if (room := self._half - self._head_size) >= 0:
            cut = text.find("\n", room) + 1 or len(text)
            self.append(Lines(stream, text[:cut]))
            text = text[cut:]
        if text:
            self.append(Lines(stream, text))

    def append(self, part: Part) -> None:
        size = 0
        if isinstance(part, Text | Lines):
            self._stream_changes += part.stream != self._stream
            self._stream, size = part.stream, len(part.text)
        if self._head_size <= self._half:
            self._head.append(part)
            self._head_size += size
        else:
            self._tail.append(part)
            self._tail_size += size
            if self._tail_size > self._half:
                self._trim()

    def _trim(self) -> None:
        tail, excess, dropped = self._tail, self._tail_size - self._half, []
        while True:
            oldest = tail[0]
            if not isinstance(oldest, Text | Lines):
                self._middle.append(oldest)
            elif (size := len(oldest.text)) < excess:
                dropped.append(oldest.text)
                excess -= size
            else:
                break
            tail.popleft()
        if isinstance(oldest, Lines) and (cut := oldest.text.rfind("\n", 0, excess - 1) + 1):
            dropped.append(oldest.text[:cut])
            tail[0], excess = Lines(oldest.stream, oldest.text[cut:]), excess - cut
        self._tail_size = self._half + excess
        if dropped and not self.dropped:
            self.dropped, self._spill = True, _texts(self._head)
        self._spill += dropped

    def parts(self) -> list[Part]:
        return [*self._head, *self._middle, *self._tail]

    def take_spill(self, final: bool) -> str:
        """The next part of the whole text. The final part is whatever is still kept."""
        texts, self._spill = self._spill, []
        if final:
            texts += _texts(self._tail if self.dropped else self.parts())
        return "".join(texts)


def _texts(parts: Iterable[Part]) -> list[str]:
    return [part.text for part in parts if isinstance(part, Text | Lines)]
