"""The memory behind a save's tensors and arrays, cut into pieces that are named by their digests.

Pickles refer to stretches of memory and hold none. Stretches that overlap are kept as one region,
so views, and arrays that share memory with tensors, come back as that.
"""

import ctypes
import pickle
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ddpkernel.protocol.saves import TENSORS, VALUES
from ddpkernel.rank.state import digest

_LARGEST_PIECE = 1 << 26  # outside the checkpoint, whose tensors stay whole
_SMALLEST_PIECE = 1 << 16  # a variable's smaller regions are put end to end
_HOST = torch.device("cpu")


class Piece:
    def __init__(self, data: torch.Tensor | bytes, folder: str, is_live: bool) -> None:
        """Bytes are what torch.save has written. A live tensor is one that training may change."""
        self.data, self._folder, self.is_live = data, folder, is_live
        self.size = len(data) if isinstance(data, bytes) else data.numel() * data.element_size()
        self._name = ""

    @property
    def name(self) -> str:
        if not self._name:
            data = self.data
            found = digest.of_bytes(data) if isinstance(data, bytes) else digest.of_tensor(data)
            self._name = f"{self._folder}/{found}"
        return self._name

    def copy_to_host(self) -> None:
        if self.is_live and not isinstance(self.data, bytes):
            self.data = self.data.to("cpu", copy=True, memory_format=torch.contiguous_format)
            self.is_live = False


Blob = bytes | list[Piece]


class Stretch(NamedTuple):
    device: torch.device
    address: int
    size: int
    owner: Any  # keeps it alive. Off the host it is a storage


class Region(NamedTuple):
    size: int
    device: str  # empty for the rank's own
    source: int | list[Piece]  # its place among the variable's small regions, or else its pieces
    key: str  # in the checkpoint, if it is one of its tensors


class Layout(NamedTuple):
    """Of one variable's memory. A region belongs to the first variable that has any of it."""

    stretches: list[tuple[str, int, int, int]]  # the region's variable and number; offset, size
    regions: list[Region]
    small: bytearray

    def table(self) -> bytes:
        regions = [
            (size, device, source if isinstance(source, int) else [p.name for p in source], key)
            for size, device, source, key in self.regions
        ]
        return pickle.dumps((self.stretches, regions), 5)


class Pieces:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.all: list[Piece] = []
        self._owners: list[Any] = []
        self._views: dict[object, Piece] = {}  # tied weights are one piece
        self._in_checkpoint: dict[tuple[torch.device, int, int], tuple[Piece, str]] = {}

    def _new(self, data: torch.Tensor | bytes, folder: str, is_live: bool) -> Piece:
        self.all.append(Piece(data, folder, is_live))
        return self.all[-1]

    def for_checkpoint(self, key: str, data: torch.Tensor | bytes) -> Piece:
        if isinstance(data, bytes):
            return self._new(data, TENSORS, False)
        place = (data.device, data.data_ptr(), data.shape, data.stride(), data.dtype)
        if place not in self._views:
            piece = self._views[place] = self._new(data, TENSORS, True)
            if data.is_contiguous():
                self._in_checkpoint[data.device, data.data_ptr(), piece.size] = piece, key
        return self._views[place]

    def blob(self, data: Any) -> Blob:
        if len(data) < _SMALLEST_PIECE // 8:
            return bytes(data)
        writable = bytearray(data) if isinstance(data, bytes) else data
        return self._cut(torch.frombuffer(writable, dtype=torch.uint8), False)

    def _cut(self, memory: torch.Tensor, is_live: bool) -> list[Piece]:
        return [self._new(part, VALUES, is_live) for part in memory.split(_LARGEST_PIECE)]

    def lay_out(self, stretches: Mapping[str, list[Stretch]]) -> dict[str, Layout]:
        flat = [stretch for own in stretches.values() for stretch in own]
        merged, places = iter(_merged(flat)), dict[int, tuple[str, int]]()
        layouts = {name: Layout([], [], bytearray()) for name in stretches}
        for name, layout in layouts.items():
            for stretch, whole in zip(stretches[name], merged, strict=False):
                if id(whole) not in places:
                    places[id(whole)] = name, len(layout.regions)
                    layout.regions.append(self._region(Stretch(*whole), layout.small))
                layout.stretches.append(
                    (*places[id(whole)], stretch.address - whole[1], stretch.size)
                )
        self._owners += flat
        return layouts

    def _region(self, whole: Stretch, small: bytearray) -> Region:
        on_host = whole.device == _HOST
        device = "" if whole.device == self._device and not on_host else str(whole.device)
        if known := self._in_checkpoint.get(whole[:3]):
            return Region(whole.size, device, [known[0]], known[1])
        if whole.size >= _SMALLEST_PIECE:
            return Region(whole.size, device, self._cut(_as_tensor(whole), True), "")
        start = len(small)
        if whole.size:
            on_the_host = on_host and ctypes.string_at(whole.address, whole.size)
            small += on_the_host or digest.bytes_of(_as_tensor(whole))
        return Region(whole.size, device, start, "")

    def copy_to_host(self) -> None:
        for piece in self.all:
            piece.copy_to_host()
        self._owners.clear()

    def live_size(self) -> int:
        return sum(piece.size for piece in self.all if piece.is_live)

    def live_tensors(self) -> Iterator[tuple[str, Any]]:
        return ((key, piece.data) for piece, key in self._in_checkpoint.values())


def _merged(stretches: list[Stretch]) -> list[list[Any]]:
    """For each, the fields of the stretch that covers it and all that overlap it."""
    order = sorted(
        range(len(stretches)),
        key=lambda at: (stretches[at].device != _HOST, stretches[at].address, -stretches[at].size),
    )
    wholes: list[list[Any]] = [[]] * len(stretches)
    whole: list[Any] = [None, 0, 0, None]
    for at in order:
        device, address, size, _ = stretch = stretches[at]
        end = whole[1] + whole[2]
        # Off the host there is no way to read past the end of one storage.
        joins = address < end if device == _HOST else address + size <= end
        if size and joins and device == whole[0]:
            whole[2] = max(end, address + size) - whole[1]
            wholes[at] = whole
        else:
            wholes[at] = list(stretch)
            whole = wholes[at] if size else whole
    return wholes


def _as_tensor(stretch: Stretch) -> torch.Tensor:
    if stretch.device != _HOST:
        return torch.empty(0, dtype=torch.uint8, device=stretch.device).set_(stretch.owner)
    memory = (ctypes.c_char * stretch.size).from_address(stretch.address)
    return torch.frombuffer(memory, dtype=torch.uint8)
