"""Large data on its way between ranks. It is read and written where it lies, a chunk at a time."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch

from ddpkernel.protocol.copy import CHUNK_BYTES, Segment


class Stream:
    """Tensors' storages and plain buffers, end to end."""

    def __init__(self, parts: Sequence[Any] = ()) -> None:
        self.parts = list(parts)
        self._views = [_as_bytes(part) for part in parts]
        self._starts = [0, *itertools.accumulate(map(len, self._views))]

    @classmethod
    def allocate(cls, segments: Sequence[Segment]) -> "Stream":
        return cls([_allocate(segment) for segment in segments])

    def segments(self) -> tuple[Segment, ...]:
        return tuple(
            Segment(len(view), str(view.device) if isinstance(view, torch.Tensor) else "")
            for view in self._views
        )

    def read(self, offset: int) -> memoryview:
        pieces = self._slices(offset, CHUNK_BYTES)
        arrays = (p.cpu().numpy() if isinstance(p, torch.Tensor) else p for p in pieces)
        return memoryview(b"".join(array.data for array in arrays))

    def write(self, offset: int, data: memoryview) -> None:
        rest = numpy.frombuffer(bytearray(data), numpy.uint8)
        for piece in self._slices(offset, len(rest)):
            part, rest = rest[: len(piece)], rest[len(piece) :]
            piece[:] = torch.from_numpy(part) if isinstance(piece, torch.Tensor) else part

    def _slices(self, offset: int, size: int) -> Iterator[Any]:
        for at in range(bisect.bisect_right(self._starts, offset) - 1, len(self._views)):
            if (start := self._starts[at]) >= offset + size:
                return
            yield self._views[at][max(offset - start, 0) : offset + size - start]


def _as_bytes(part: Any) -> Any:
    if isinstance(part, torch.UntypedStorage):
        return torch.empty(0, dtype=torch.uint8, device=part.device).set_(part)
    return numpy.frombuffer(part, numpy.uint8)


def _allocate(segment: Segment) -> Any:
    if segment.device:
        return torch.empty(segment.size, dtype=torch.uint8, device=segment.device).untyped_storage()
    return numpy.empty(segment.size, numpy.uint8)
