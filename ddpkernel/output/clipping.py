"""Keeps the head and tail of one rank's units, and hands over the text in between."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from itertools import accumulate

from ddpkernel.output.units import Text, Unit


class ClippedUnits:
    """Keeps at least limit/2 characters at each end, and every display and warning."""

    def __init__(self, limit: int) -> None:
        self._half = limit // 2
        self._head: list[Unit] = []
        self._middle: list[Unit] = []
        self._tail: deque[Unit] = deque()
        self._head_size = self._tail_size = 0
        self._spill: list[str] = []
        self.dropped = False

    def append(self, unit: Unit) -> None:
        self._add([unit], [len(unit.text) if type(unit) is Text else 0])

    def extend(self, units: Sequence[Text]) -> None:
        self._add(units, [len(text) for _, text in units])

    def _add(self, units: Sequence[Unit], sizes: list[int]) -> None:
        if self._head_size <= self._half:
            before = list(accumulate(sizes, initial=self._head_size))
            count = min(bisect_right(before, self._half), len(units))
            self._head += units[:count]
            self._head_size, units, sizes = before[count], units[count:], sizes[count:]
        self._tail += units
        self._tail_size += sum(sizes)
        if self._tail_size > self._half:
            self._trim()

    def _trim(self) -> None:
        tail, excess, dropped = self._tail, self._tail_size - self._half, []
        while True:
            oldest = tail[0]
            if type(oldest) is not Text:
                self._middle.append(oldest)
            elif (size := len(oldest.text)) < excess:
                dropped.append(oldest.text)
                excess -= size
            else:
                break
            tail.popleft()
        self._tail_size = self._half + excess
        if dropped and not self.dropped:
            self.dropped, self._spill = True, _texts(self._head)
        self._spill += dropped

    def kept(self) -> list[Unit]:
        return [*self._head, *self._middle, *self._tail]

    def take_spill(self, final: bool) -> str:
        """The next part of the whole text. The final part is whatever is still kept."""
        parts, self._spill = self._spill, []
        if final:
            parts += _texts(list(self._tail) if self.dropped else self.kept())
        return "".join(parts)


def _texts(units: list[Unit]) -> list[str]:
    return [unit.text for unit in units if type(unit) is Text]
