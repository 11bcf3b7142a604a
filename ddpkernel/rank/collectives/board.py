"""Numbers that each rank of a host posts in shared memory, for the others to read with no lock.

A rank writes only its own row: its process id, and then a hash table of one-word keys and values.
Keys last for one cell. One that is not there reads as 0.
"""

import mmap
import os

import psutil

from ddpkernel.protocol.hosts import BOARD_ROW_BYTES, RankSpec
from ddpkernel.rank.collectives.claims import salt

_WORDS = BOARD_ROW_BYTES // 8
_SLOTS = _WORDS // 2 - 1


class Board:
    def __init__(self, spec: RankSpec, descriptor: int) -> None:
        ranks = spec.on_this_host
        words = memoryview(mmap.mmap(descriptor, len(ranks) * BOARD_ROW_BYTES)).cast("Q")
        self._rows = {rank: words[at * _WORDS : (at + 1) * _WORDS] for at, rank in enumerate(ranks)}
        self._own = self._rows[spec.rank]
        self._own[:] = memoryview(bytes(BOARD_ROW_BYTES)).cast("Q")  # it may be a dead rank's
        self._cell = ""
        self._keys: dict[str, int] = {}
        self._posted: dict[str, int] = {}  # where each is
        self._found: dict[tuple[int, str], tuple[memoryview, int, int]] = {}  # row, place and key

    def begin_cell(self, token: str) -> None:
        for at in self._posted.values():
            self._own[at] = self._own[at + 1] = 0
        self._cell, self._keys, self._posted, self._found = token, {}, {}, {}
        self._own[0] = os.getpid()

    def has_all(self, ranks: tuple[int, ...]) -> bool:
        return len(ranks) <= len(self._rows) and all(rank in self._rows for rank in ranks)

    def post(self, name: str, value: int) -> None:
        if at := self._posted.get(name):
            self._own[at + 1] = value
        elif len(self._posted) < _SLOTS // 2:  # so that a search always ends
            key = self._key(name)
            at = self._posted[name] = _find(self._own, key)
            self._own[at + 1], self._own[at] = value, key

    def read(self, rank: int, name: str) -> int:
        row, at, key = self._found.get((rank, name), (self._own, 0, -1))
        if row[at] != key:
            row, key = self._rows[rank], self._key(name)
            at = _find(row, key)
            self._found[rank, name] = row, at, key
        return row[at + 1] if row[at] == key else 0

    def withdraw(self) -> None:
        """Says that what this rank has issued may never finish."""
        self._own[0] = 0

    def is_gone(self, rank: int) -> bool:
        """Whether it has withdrawn, or died."""
        pid = self._rows[rank][0]
        return not (pid and psutil.pid_exists(pid))

    def _key(self, name: str) -> int:
        return self._keys.get(name) or self._keys.setdefault(name, salt(self._cell + name) | 1)


def _find(row: memoryview, key: int) -> int:
    """Where the key is, or would go."""
    slot = key % _SLOTS
    while row[at := 2 + 2 * slot] not in (0, key):
        slot = (slot + 1) % _SLOTS
    return at
