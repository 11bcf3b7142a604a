"""Follows the text progress bars that one rank draws on a stream, as a terminal would."""

import re
from collections import Counter

from ddpkernel.output.units import EndedBar, is_bar
from ddpkernel.protocol.events import CURSOR_MOVE

_PROGRESS_BEGINS = re.compile(r" *\d+%\||[\d.]+\w* \[")
_NUMBERS = re.compile(r"[\d.]+")
_MOST_BARS = 5000  # later ones are ordinary text, which can be clipped


class Screen:
    def __init__(self, stream: str) -> None:
        self._stream = stream
        self.rows: dict[int, str] = {}  # of the bars that are running
        self._row = 0
        self._has_just_drawn = False
        self._ended: Counter[str] = Counter()  # by name
        self._count = 0

    def write(self, text: str) -> list[EndedBar] | None:
        """The bars that have ended, or None if the text is no part of a bar."""
        if move := CURSOR_MOVE.fullmatch(text):
            self._row = max(self._row + int(move[1]) * (1 if move[2] == "B" else -1), 0)
        elif text == "\n" and self._has_just_drawn:
            # A nested bar that stays is drawn over the first, which then draws itself again.
            self.rows = {0: self.rows[self._row]} if self._row in self.rows else {}
            return self.close()
        elif text in ("", "\r") and self._has_just_drawn:
            pass
        elif text[:1] == "\r" and "\n" not in text and self._is_a_bars(text):
            self.rows[self._row], self._has_just_drawn = text.rstrip("\r").rpartition("\r")[2], True
            if not self.rows[self._row].strip():
                del self.rows[self._row]
        else:
            self._has_just_drawn = False
            return None
        return []

    def _is_a_bars(self, text: str) -> bool:
        if self._row or 0 in self.rows:
            return True
        return self._count < _MOST_BARS and is_bar(text)

    def as_if_ended(self, text: str) -> EndedBar:
        # Numbers in a description often change, or differ between ranks.
        name = _NUMBERS.sub("", _PROGRESS_BEGINS.split(text, 1)[0])
        return EndedBar(self._stream, name, self._ended[name], text.rstrip() + "\n")

    def close(self) -> list[EndedBar]:
        ended = []
        for _, text in sorted(self.rows.items()):
            ended.append(self.as_if_ended(text))
            self._ended[ended[-1].name] += 1
        self._count += len(ended)
        self.rows, self._row, self._has_just_drawn = {}, 0, False
        return ended
