"""Saves and restores plain values: numbers, lists, tensors, and objects made only of those."""

import contextlib
import io
import pickle
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, Sampler

from ddpkernel.rank.saves import paths, randomness
from ddpkernel.rank.saves.changes import Change
from ddpkernel.rank.saves.paths import Path
from ddpkernel.rank.training.find_objects import is_a, variables

# Also kept, in case training changes them after the save and a load is to undo that.
_SMALL_BYTES = 1 << 16
# These are made for one rank of one world size.
_OF_THE_SET_UP = (DataLoader, Dataset, Sampler, dist.ProcessGroup, io.IOBase)
_CONTAINERS = (list, dict, set, deque, tuple, torch.Tensor, numpy.ndarray)
_KERNELS_OWN = ("rank", "local_rank", "world_size", "device")

Packed = tuple[bytes, list[torch.Tensor]]


class _Unfit(Exception):
    pass


class _Packer(pickle.Pickler):
    def __init__(self, limit: float) -> None:
        self.pieces: list[bytes] = []
        self.tensors: list[torch.Tensor] = []
        self._room = limit
        super().__init__(self, protocol=5)

    def write(self, data: Any) -> None:
        self._use(memoryview(data).nbytes)
        self.pieces.append(bytes(data))

    def _use(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise _Unfit

    def reducer_override(self, value: Any) -> Any:
        if paths.is_stateful(value) or is_a(value, _OF_THE_SET_UP) or paths.has_position(value):
            raise _Unfit
        if not is_a(value, torch.Tensor):
            return NotImplemented
        self._use(value.numel() * value.element_size())
        self.tensors.append(value.detach().to("cpu", copy=True))  # a view's copy is compact
        return _tensor, (len(self.tensors) - 1, value.device.type != "cpu")


def _tensor(number: int, on_device: bool) -> None:
    """Stands in a pickle for a tensor that is stored beside it."""


def pack(value: Any, limit: float = float("inf")) -> Packed:
    packer = _Packer(limit)
    packer.dump(value)
    return b"".join(packer.pieces), packer.tensors


def unpack(packed: Packed, device: torch.device) -> Any:
    data, tensors = packed

    class Unpacker(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module.startswith("ddpkernel.") and name == "_tensor":
                return lambda number, moved: tensors[number].to(device if moved else "cpu")
            return super().find_class(module, name)

    return Unpacker(io.BytesIO(data)).load()


def gather(
    namespace: Mapping[str, Any], changes: Mapping[Path, Change]
) -> tuple[dict[Path, Packed], list[Path]]:
    """The changed values and the small ones; and what training changed that can't be packed."""
    packed: dict[Path, Packed] = {}
    left_out: list[Path] = []
    settled: set[Path] = set()  # nothing inside these needs saving apart
    for path in sorted(changes, key=len):
        if is_inside(path, settled) or path[0] in _KERNELS_OWN:
            continue
        try:
            value = paths.resolve(namespace, path)
        except LookupError:
            continue
        if paths.is_stateful(value) or randomness.is_generator(value) or is_a(value, paths.CODE):
            continue
        try:
            packed[path] = pack(value)
            settled.add(path)
        except Exception:  # pickling runs the object's own code
            closed = is_a(value, io.IOBase) and value.closed
            parts = (part for _, part in paths.walk("", value))
            if changes[path].by_training and not (closed or any(map(paths.is_stateful, parts))):
                left_out.append(path)
                settled.add(path)
    for name, root in variables(namespace).items():
        with contextlib.suppress(Exception):
            for path, value in () if name in _KERNELS_OWN else paths.walk(name, root):
                is_data = type(value) in paths.SCALARS or is_a(value, _CONTAINERS)
                if is_data and path not in settled and not is_inside(path, settled):
                    with contextlib.suppress(Exception):
                        packed[path] = pack(value, _SMALL_BYTES)
    return packed, left_out


def is_inside(path: Path, others: set[Path]) -> bool:
    return any(path[:length] in others for length in range(1, len(path)))


def restore(namespace: dict[str, Any], path: Path, value: Any, in_place: bool) -> None:
    # In place only if it was changed so: a batch that was bound may be a view of the data.
    with contextlib.suppress(LookupError):
        if in_place and _refill(paths.resolve(namespace, path), value):
            return
    paths.assign(namespace, path, value)


def _refill(existing: Any, value: Any) -> bool:
    if type(existing) is not type(value) or not is_a(value, _CONTAINERS) or is_a(value, tuple):
        return False
    if is_a(value, torch.Tensor | numpy.ndarray):
        fits: bool = (existing.shape, existing.dtype) == (value.shape, value.dtype)
        if fits:
            with torch.inference_mode(is_a(value, torch.Tensor) and existing.is_inference()):
                (existing.detach() if is_a(value, torch.Tensor) else existing)[...] = value
        return fits
    existing.clear()
    (existing.update if is_a(value, dict | set) else existing.extend)(value)
    return True
