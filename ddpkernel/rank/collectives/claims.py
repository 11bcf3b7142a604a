"""Lets the ranks of one host compare an operation before they issue it, with no waiting.

Gloo kills a rank that is sent more than it expects. So the first rank to come to an operation
writes its signature into shared memory, and one that then finds another there doesn't issue its
own. A slot may be overwritten, or two ranks may write at once. That can only miss a mismatch.
"""

import mmap
import zlib

from ddpkernel.protocol.hosts import CLAIMS_BYTES

_SLOTS = CLAIMS_BYTES // 8
_CODE_BITS = 20
_CODES, _KEYS = (1 << _CODE_BITS) - 1, (1 << 64 - _CODE_BITS) - 1


def salt(name: str) -> int:
    """Equal on all ranks, unlike Python's hash."""
    return zlib.crc32(name.encode()) << 28 ^ zlib.adler32(name.encode())


class Claims:
    def __init__(self, descriptor: int) -> None:
        self._slots = memoryview(mmap.mmap(descriptor, CLAIMS_BYTES)).cast("Q")

    def agrees(self, key: int, code: int) -> bool:
        slots, at = self._slots, key % _SLOTS
        ours = (key & _KEYS) << _CODE_BITS | code & _CODES
        if (found := slots[at]) >> _CODE_BITS != key & _KEYS:
            slots[at] = ours  # one store, so no rank ever reads half of it
            return True
        return found == ours

    def retract(self, key: int) -> None:
        self._slots[key % _SLOTS] = 0
