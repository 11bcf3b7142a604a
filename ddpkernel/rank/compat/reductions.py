"""Reads which reduction a collective uses, from the ReduceOp that the dispatcher passes.

Older versions of torch pass it as an opaque object, and the method of newer ones takes as long as
the rest of the record. So it is read from memory. The way to it is first found with known
reductions, by reads that can't crash.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ddpkernel.rank.compat.memory import WORD, words_at

_HEADER = 2 * WORD  # of a Python object, and of torch's reference-counted ones
_word_at = ctypes.c_size_t.from_address
_SAMPLES = (dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT, dist.ReduceOp.BXOR)


@functools.cache
def reader() -> Callable[[Any], int] | None:
    # None if this torch hides it in some other way.
    samples = _boxed_samples()
    for slots in range(_HEADER, 16 * WORD, WORD):
        path = (_HEADER, 0, slots, 0)  # pybind's value, its object, the vector of slots, the first
        found = [_read(path, boxed) for boxed in samples]
        if found == [op.value for op in _SAMPLES]:
            return functools.partial(_read_quickly, slots)
    if _classes().ReduceOp()._has_method("op"):
        return lambda reduction: int(reduction.op())
    return None


def boxed_sum() -> Any:
    return _classes().ReduceOp()


def _classes() -> Any:
    return torch.classes.c10d


def _read(path: tuple[int, ...], boxed: Any) -> int:
    address = id(boxed)
    for offset in path:
        address = _safe_word(address + offset)
    return _safe_word(address + _HEADER) & 0xFF


def _read_quickly(slots: int, boxed: Any) -> int:
    # As _read does, along the path that was found.
    value = _word_at(_word_at(id(boxed) + _HEADER).value).value
    return _word_at(_word_at(_word_at(value + slots).value).value + _HEADER).value & 0xFF


def _safe_word(address: int) -> int:
    return next(iter(words_at(address, 1)), 0)


def _boxed_samples() -> list[Any]:
    """Caught on their way through the dispatcher, from calls on a group with no backend."""
    samples = []

    def catch(tensors: Any, group: Any, reduction: Any, *_: Any) -> None:
        samples.append(reduction)
        raise LookupError

    library = torch.library.Library("c10d", "IMPL")
    library.impl("allreduce_", catch, "BackendSelect")
    group: Any = dist.ProcessGroup(dist.HashStore(), 0, 1)
    for op in _SAMPLES:
        with contextlib.suppress(LookupError):
            group.allreduce([torch.zeros(1)], op)
    library._destroy()
    return samples
