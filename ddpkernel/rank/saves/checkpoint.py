"""Describes a save's pieces as an ordinary distributed checkpoint, and reads it with no group."""

import io
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem, planner
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from ddpkernel.pieces import read_piece
from ddpkernel.protocol.errors import SaveError
from ddpkernel.protocol.saves import TENSORS, Item, Location


def write_metadata(save: Path, items: Iterable[Item], locations: Mapping[str, Location]) -> None:
    entries, nestings, results = dict[str, Any](), {}, []
    for item in items:
        nestings[item.key] = item.nesting
        if item.dtype:
            properties = meta.TensorProperties(getattr(torch, item.dtype))
            empty = meta.TensorStorageMetadata(properties, torch.Size(item.shape), [])
            entries.setdefault(item.key, empty)
        else:
            entries[item.key] = meta.BytesStorageMetadata()
        for (offset, size), piece in zip(item.boxes, item.pieces, strict=True):
            if item.dtype:
                chunk = meta.ChunkStorageMetadata(torch.Size(offset), torch.Size(size))
                entries[item.key].chunks.append(chunk)
            file, start, length = locations[piece]
            place = filesystem._StorageInfo(file.removeprefix(f"{TENSORS}/"), start, length)
            index = meta.MetadataIndex(item.key, offset if item.dtype else None)
            results.append(WriteResult(index, length, place))
    dcp.FileSystemWriter(save / TENSORS).finish(meta.Metadata(entries, nestings), [results])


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
        items = create_read_items_for_chunk_list(key, about, chunks)
        # Torch would leave what no shard covers as raw memory.
        if sum(math.prod(i.lengths) for i in items) != sum(math.prod(c.sizes) for c in chunks):
            raise SaveError(f"The save {self._directory.parent} lacks a shard of `{key}`.")
        self._read(items, destination)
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
            place = self._metadata.storage_data[index]
            file = f"{TENSORS}/{place.relative_path}"
            read_piece(self._directory.parent, Location(file, place.offset, place.length))
        self._reader.read_data(planner.LoadPlan(items), destination).wait()
