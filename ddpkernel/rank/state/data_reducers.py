"""The rows of a save's pickler for tensors, arrays and files. Their data is in no pickle."""

import csv
import gc
import io
import mmap
import os
import types
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from ddpkernel.rank.compat import c10d, modules
from ddpkernel.rank.state import constructors
from ddpkernel.rank.state.find import is_a, is_among
from ddpkernel.rank.state.memory import Stretch
from ddpkernel.rank.state.pickling import Reducer
from ddpkernel.rank.state.reducers import LOADER, ObjectPickler, RefersToRebuilt
from ddpkernel.rank.state.shards import is_dense

_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_CSV_WRITER = type(csv.writer(io.StringIO()))
_HOST = torch.device("cpu")


class DataPickler(ObjectPickler):
    def reducers(self, kind: type) -> Iterator[tuple[bool, Reducer]]:
        yield issubclass(kind, torch.Tensor), self._reduce_tensor
        yield issubclass(kind, torch.UntypedStorage | torch.TypedStorage), self._reduce_storage
        yield kind is OrderedDict, self._reduce_ordered
        yield kind in (numpy.ndarray, numpy.memmap), self._reduce_array
        yield is_among(kind, "pandas.NDFrame"), self._reduce_frame
        yield kind in _FILES, self._reduce_file
        yield kind is _CSV_WRITER, self._reduce_csv_writer
        in_memory = issubclass(kind, io.StringIO | io.BytesIO)
        yield issubclass(kind, io.IOBase) and not in_memory, self._reduce_stream
        yield from super().reducers(kind)

    def _stretch(self, device: torch.device, address: int, size: int, owner: Any) -> int:
        self.stretches.append(Stretch(device, address, size, owner))
        return len(self.stretches) - 1

    def _rebuilt_weight_in(self, storage: torch.UntypedStorage) -> Any:
        return self._shared.rebuilt_memory.get((storage.device, storage.data_ptr()))

    def _reduce_storage(self, value: Any) -> Any:
        found = modules.untyped_storage(value)
        assert found is not None
        storage, dtype = found
        if (weight := self._rebuilt_weight_in(storage)) is not None:
            size = storage.nbytes()
            return constructors.storage_of, (weight, size, None if storage is value else dtype)
        number = self._stretch(storage.device, storage.data_ptr(), storage.nbytes(), storage)
        return constructors.storage, (LOADER, number, None if storage is value else dtype)

    def _reduce_tensor(self, tensor: Any) -> Any:
        if modules.is_dtensor(tensor):
            return self._reduce_dtensor(tensor)
        if not is_dense(tensor) or tensor.is_conj() or tensor.is_neg():
            return self.reduce_other(tensor if tensor.is_leaf else tensor.detach())
        # A result, such as a loss, comes back without its graph.
        trains = tensor.requires_grad and tensor.is_leaf
        layout = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
        made = (tensor.untyped_storage(), type(tensor), tensor.dtype, layout, trains)
        gradient = tensor.grad if tensor.is_leaf else None
        hooks = modules.hooks_of(tensor) if trains else (None, None)
        if gradient is None and not (vars(tensor) or any(hooks)):
            return constructors.tensor, made
        state = (dict(vars(tensor)), gradient, hooks)
        return constructors.tensor, made, state, None, None, constructors.set_tensor_state

    def _reduce_ordered(self, items: Any) -> Any:
        """It may be a parameter's hooks, among which the watcher has one during a cell."""
        if not any(map(is_kernels_hook, items.values())):
            return self.reduce_other(items)
        return (
            OrderedDict,
            (),
            None,
            None,
            ((k, v) for k, v in items.items() if not is_kernels_hook(v)),
        )

    def _reduce_dtensor(self, tensor: Any) -> Any:
        weight = self._rebuilt_weight_in((local := c10d.local_part(tensor)).untyped_storage())
        if (
            modules.is_dtensor(weight)
            and weight.shape == tensor.shape
            and local.is_set_to(c10d.local_part(weight))
        ):
            return constructors.detached, (weight,)  # as a state dict has it
        if id(tensor.device_mesh) not in self._references:
            return self._hole(tensor, "a DTensor whose mesh is in no variable")
        if not self._late:
            raise RefersToRebuilt
        if any(placement.is_partial() for placement in tensor.placements):
            return self._hole(tensor, "a DTensor with a pending reduction")
        about = (tensor.device_mesh, tensor.placements, tuple(tensor.shape), tensor.dtype)
        trains = tensor.requires_grad and tensor.is_leaf
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        key, self.has_shards = self._shared.add_dtensor(tensor), True
        return constructors.dtensor, (LOADER, key, about, is_parameter, trains)

    def _reduce_array(self, array: Any) -> Any:
        if array.dtype.hasobject or array.dtype.kind == "T" or not array.nbytes:
            return NotImplemented
        start = array.__array_interface__["data"][0]
        reach = [(count - 1) * step for count, step in zip(array.shape, array.strides, strict=True)]
        low, high = sum(r for r in reach if r < 0), sum(r for r in reach if r > 0) + array.itemsize
        layout, writeable = (array.shape, array.dtype, -low, array.strides), array.flags.writeable
        whole = array
        while is_a(whole.base, numpy.ndarray):
            whole = whole.base
        path = getattr(whole, "filename", None) if is_a(whole.base, mmap.mmap) else None
        if path and whole.mode != "c" and os.path.exists(path):
            whole.flush()
            offset = whole.offset + start + low - whole.__array_interface__["data"][0]
            mode, version = "r" if whole.mode == "r" else "r+", constructors.version_of(path)
            file = (portable(path, self._shared.home), mode, offset, high - low, version)
            return constructors.mapped_array, (LOADER, file, type(array), layout, writeable)
        number = self._stretch(_HOST, start + low, high - low, array)
        return constructors.array, (LOADER, number, layout, writeable)

    def _reduce_frame(self, frame: Any) -> Any:
        return (
            object.__new__,
            (type(frame),),
            frame.__getstate__(),
            None,
            None,
            constructors.own_frame,
        )

    def _reduce_file(self, file: Any) -> Any:
        try:
            name, mode = file.name, file.mode
            if file.closed:
                return constructors.closed_file, (name, mode)
            file.flush()
            path = os.readlink(f"/proc/self/fd/{file.fileno()}")
            position, size = file.tell(), os.path.getsize(path)
        except (AttributeError, OSError, ValueError):  # a pipe, or one that is being iterated
            return (
                (constructors.closed_file, ("", "r"))
                if file.closed
                else self._hole(file, "an open file")
            )
        binary = "b" * (not is_a(file, io.TextIOWrapper))
        options = {} if binary else {"encoding": file.encoding, "errors": file.errors}
        if getattr(file, "line_buffering", False) or is_a(file, io.FileIO):
            options["buffering"] = int(not binary)
        # A log goes on at its end, also where it has grown since.
        appends = file.writable() and (position == size or "a" in mode) and not file.readable()
        mode = ("a" if appends else "r+" if file.writable() else "r") + binary
        place = (None if appends else position, size)
        return constructors.open_file, (
            LOADER,
            portable(path, self._shared.home),
            mode,
            place,
            options,
        )

    def _reduce_csv_writer(self, writer: Any) -> Any:
        """Only the garbage collector can tell its file."""
        writes = (
            one for one in gc.get_referents(writer) if getattr(one, "__name__", "") == "write"
        )
        if (file := next((getattr(one, "__self__", None) for one in writes), None)) is None:
            return self._hole(writer)
        options = {
            name: getattr(writer.dialect, name) for name in dir(writer.dialect) if name[0] != "_"
        }
        return constructors.csv_writer, (file, options)

    def _reduce_stream(self, stream: Any) -> Any:
        """Such as gzip's, which can't go on in the middle of a file."""
        if stream.closed:
            return constructors.closed_file, (getattr(stream, "name", ""), "rb")
        return self._hole(stream, "an open file")


def is_kernels_hook(value: Any) -> bool:
    return type(value) is types.FunctionType and str(value.__module__).startswith(
        "ddpkernel.rank.watch"
    )


def portable(path: Any, home: str) -> str:
    """Relative where it is beside the notebook, so that the two can be moved together."""
    path = os.path.abspath(path)
    return os.path.relpath(path, home) if os.path.commonpath([path, home]) == home else str(path)
