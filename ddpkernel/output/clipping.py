"""Keeps the head and tail of one rank's units, and hands over the text in between."""

from collections import deque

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
        size = len(unit.text) if type(unit) is Text else 0
        if self._head_size <= self._half:
            self._head.append(unit)
            self._head_size += size
            return
        self._tail.append(unit)
        self._tail_size += size
        while self._tail_size > self._half:
            oldest = self._tail[0]
            if type(oldest) is not Text:
                self._middle.append(oldest)
            elif self._tail_size - len(oldest.text) > self._half:
                self._drop(oldest)
            else:
                break
            self._tail.popleft()

    def _drop(self, unit: Text) -> None:
        if not self.dropped:
            self.dropped = True
            self._spill = _texts(self._head)
        self._spill.append(unit.text)
        self._tail_size -= len(unit.text)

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
