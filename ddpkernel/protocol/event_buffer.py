"""How events lie in the memory that a rank shares with its agent.

A record is a letter for its kind, its bytes, and END. No record holds a zero, so in zeroed memory
the first zero is where the rank has got to, and the rank keeps no count for the agent to read.
"""

import contextlib
import re

import msgspec

from ddpkernel.protocol.events import Printed, RankEvent, Write, pack

BUFFER_BYTES = 1 << 15  # more would only delay an interrupt
ASLEEP_AT = 0  # the agent sets this byte when it stops looking unasked
FULL_AT = 1  # the rank sets this one, and the agent clears it once it has zeroed all records
FIRST_AT = 8

END = b"\xff"  # UTF-8 has no such byte
TEXT = {"stdout": b"o%b\xff", "stderr": b"e%b\xff"}
_STREAMS = {b"o": "stdout", b"e": "stderr"}
# Prints of one line each, after another such, so that nothing is left open before them.
_PRINTS_TO = rb"X\n\xff((?:(?:X[^\xff\n\r]{0,512}\xff){0,64}X\n\xff)+)"
_PRINTS = re.compile(
    b"\xff(?:%b)" % b"|".join(_PRINTS_TO.replace(b"X", letter) for letter in _STREAMS)
)
_decoder = msgspec.json.Decoder(RankEvent)


def encode_event(event: RankEvent) -> bytes:
    # The first END closes any record that an interrupt cut short.
    return b"\xffj%b\xff" % pack(event)


class EventReader:
    """Reassembles events from chunks that may end anywhere."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []

    def feed(self, chunk: bytes) -> list[RankEvent]:
        whole, end, rest = chunk.rpartition(END)
        if not end:
            self._partial.append(rest)
            return []
        data, self._partial = b"".join([*self._partial, whole, END]), [rest]
        events: list[RankEvent] = []
        done = 0
        for found in _PRINTS.finditer(data):
            run = found[1] or found[2]
            _decode(data[done : found.end() - len(run)], events)
            text = run.replace(END + run[:1], b"")[1:-1].decode(errors="replace")
            events.append(Printed(_STREAMS[run[:1]], text))
            done = found.end()
        _decode(data[done:], events)
        return events


def _decode(records: bytes, events: list[RankEvent]) -> None:
    for record in filter(None, records.split(END)):
        if stream := _STREAMS.get(record[:1]):
            events.append(Write(stream, record[1:].decode(errors="replace")))
        else:
            with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                events.append(_decoder.decode(memoryview(record)[1:]))
