"""Keeps messages under the rate at which Jupyter's server starts to drop them.

By default it allows 3,000 messages, and 3 MB of streams, in any 3 s of one request.
"""

from collections import deque

from ddpkernel.output.units import Message, wire_size

_WINDOW = 3.2
_MOST_MESSAGES = 2700
_MOST_BYTES = 2_700_000
_ENVELOPE_BYTES = 700


class Pacer:
    def __init__(self) -> None:
        self.count_bytes = True
        self._waiting: deque[tuple[Message, int]] = deque()
        self._sent: deque[tuple[float, int]] = deque()
        self._bytes = 0

    @property
    def waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def strained(self) -> bool:
        """Whether output that can wait should, so that a cell's end finds room."""
        return len(self._sent) > _MOST_MESSAGES // 2 or self._bytes > _MOST_BYTES // 3

    def add(self, messages: list[Message]) -> None:
        for message in messages:
            counts = self.count_bytes and message.type == "stream"
            size = wire_size(message.content["text"]) + _ENVELOPE_BYTES if counts else 0
            self._waiting.append((message, min(size, _MOST_BYTES)))

    def take_all(self) -> list[Message]:
        waiting, self._waiting = self._waiting, deque()
        return [message for message, _ in waiting]

    def take(self, now: float) -> list[Message]:
        while self._sent and self._sent[0][0] <= now - _WINDOW:
            self._bytes -= self._sent.popleft()[1]
        due = []
        while (
            self._waiting
            and len(self._sent) < _MOST_MESSAGES
            and self._bytes + self._waiting[0][1] <= _MOST_BYTES
        ):
            message, size = self._waiting.popleft()
            self._sent.append((now, size))
            self._bytes += size
            due.append(message)
        return due
