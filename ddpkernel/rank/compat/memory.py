"""Reads this process's memory without the risk of a crash."""

import ctypes
import os

WORD = ctypes.sizeof(ctypes.c_void_p)


def words_at(address: int, count: int) -> list[int]:
    """Empty where nothing is mapped."""
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            return memoryview(os.pread(memory.fileno(), count * WORD, address)).cast("P").tolist()
    except (OSError, OverflowError, TypeError):
        return []
