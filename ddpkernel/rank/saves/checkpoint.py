"""Writes and reads an ordinary distributed checkpoint, one rank at a time and with no group."""

import io
import pickle
import warnings
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint import planner
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from ddpkernel.protocol.errors import SaveError
from ddpkernel.rank.saves.staging import Stored

_PLANS = "*.plan"

# Torch 2.7's own writer earns this, and the user can do nothing about it.
warnings.filterwarnings(
    "ignore", "TypedStorage is deprecated", module=r"torch\.distributed\.checkpoint"
)


class _Source(dcp.DefaultSavePlanner):
    def __init__(self, data: Mapping[Any, Any], check: Callable[[], None]) -> None:
        super().__init__()
        self._data, self._check = data, check

    def resolve_data(self, write_item: Any) -> Any:
        self._check()
        data = self._data[write_item.index]
        return io.BytesIO(data) if isinstance(data, bytes) else data


def _writer(directory: Path) -> Any:
    return dcp.FileSystemWriter(directory, per_thread_copy_ahead=0)


def write(
    directory: Path, rank: int, entries: Mapping[str, Stored], check: Callable[[], None]
) -> None:
    """`check` is called before each tensor, and may raise to call the rest off."""
    items, data = [], dict[Any, Any]()
    for key, entry in entries.items():
        if isinstance(entry.data, bytes):
            items.append(planner.WriteItem(meta.MetadataIndex(key), planner.WriteItemType.BYTE_IO))
            data[items[-1].index] = entry.data
            continue
        for offset, view in entry.data:
            chunk = meta.ChunkStorageMetadata(torch.Size(offset), view.shape)
            about = planner.TensorWriteData(
                chunk, meta.TensorProperties(view.dtype), torch.Size(entry.shape)
            )
            index = meta.MetadataIndex(key, offset)
            items.append(planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=about))
            data[index] = view
    nesting = {
        k: (k,) if k.startswith("rank") and "/" in k else e.nesting for k, e in entries.items()
    }
    writer, plan = _writer(directory), planner.SavePlan(items, planner_data=nesting)
    plan = writer.prepare_global_plan([plan] * (rank + 1))[rank]  # which names its file
    results = writer.write_data(plan, _Source(data, check)).wait()
    (directory / _PLANS.replace("*", str(rank))).write_bytes(pickle.dumps((plan, results)))


def finish(directory: Path) -> None:
    """Once every rank has written. Torch checks here that each tensor's shards cover it."""
    files = list(directory.glob(_PLANS))
    plans, results = zip(*(pickle.loads(file.read_bytes()) for file in files), strict=True)
    _writer(directory).finish(dcp.DefaultSavePlanner().create_global_plan(list(plans))[1], results)
    for file in files:
        file.unlink()


class Described(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class _Destination(dcp.DefaultLoadPlanner):
    def __init__(self) -> None:
        super().__init__()
        self.found: dict[Any, Any] = {}

    def resolve_tensor(self, read_item: Any) -> Any:
        view = self.found[read_item.dest_index]
        for axis, part in enumerate(zip(read_item.dest_offsets, read_item.lengths, strict=True)):
            view = view.narrow(axis, *part)
        return view

    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        self.found[read_item.dest_index] = torch.load(value, weights_only=False)


class Reader:
    def __init__(self, directory: Path) -> None:
        self._directory, self._reader = directory, dcp.FileSystemReader(directory)
        self._metadata = cast(Any, self._reader.read_metadata())
        self._reader.set_up_storage_reader(self._metadata, False)
        self.entries: dict[str, Described | None] = {
            key: Described(tuple(one.size), one.properties.dtype) if hasattr(one, "size") else None
            for key, one in self._metadata.state_dict_metadata.items()
        }

    def tensors(self, key: str, boxes: Iterable[tuple[Any, Any]]) -> list[torch.Tensor]:
        """New ones on the CPU, for these offsets and sizes."""
        about, destination = self._metadata.state_dict_metadata[key], _Destination()
        chunks = [meta.ChunkStorageMetadata(torch.Size(at), torch.Size(size)) for at, size in boxes]
        for chunk in chunks:
            empty = torch.empty(chunk.sizes, dtype=about.properties.dtype, device="cpu")
            destination.found[meta.MetadataIndex(key, chunk.offsets)] = empty
        self._read(create_read_items_for_chunk_list(key, about, chunks), destination)
        return list(destination.found.values())

    def value(self, key: str) -> Any:
        index, nothing, destination = meta.MetadataIndex(key), torch.Size((0,)), _Destination()
        item = planner.ReadItem(
            planner.LoadItemType.BYTE_IO, index, nothing, index, nothing, nothing
        )
        self._read([item], destination)
        return destination.found[index]

    def _read(self, items: list[Any], destination: _Destination) -> None:
        for index in {item.storage_index for item in items}:
            self._verify(index)
        self._reader.read_data(planner.LoadPlan(items), destination).wait()

    def _verify(self, index: Any) -> None:
        """Each tensor is a zip file with a CRC, which torch writes and never checks."""
        place = self._metadata.storage_data[index]
        with open(self._directory / place.relative_path, "rb") as file:
            file.seek(place.offset)
            data = io.BytesIO(file.read(place.length))
        try:
            with zipfile.ZipFile(data) as archive:
                unsummed = not any(member.CRC for member in archive.infolist())
                if unsummed or archive.testzip() is None:
                    return
        except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError):
            pass
        raise SaveError(f"the save is damaged, in `{index.fqn}` of {place.relative_path}.")
