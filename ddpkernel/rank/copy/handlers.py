"""`%ddp copy`: serialises variables on one rank, and sets them on another."""

import pickle
from typing import Any

import torch

from ddpkernel.protocol.copy import (
    CHUNK_BYTES,
    Allocate,
    Chunk,
    Dump,
    Dumped,
    Load,
    Loaded,
    Segment,
)
from ddpkernel.protocol.errors import UsageError, suggest
from ddpkernel.protocol.hosts import RankSpec
from ddpkernel.rank.copy.pickling import Pickled
from ddpkernel.rank.copy.receive import Unpacking
from ddpkernel.rank.copy.send import pack
from ddpkernel.rank.copy.stream import Stream
from ddpkernel.rank.state import cell_sources
from ddpkernel.rank.state.constructors import Membership
from ddpkernel.rank.state.find import KERNELS_OWN, variables
from ddpkernel.rank.training.ddp import DdpHandler


class CopyHandlers:
    def __init__(self, namespace: dict[str, Any], replicas: DdpHandler, spec: RankSpec) -> None:
        self._place = Membership(spec.rank, spec.local_rank, spec.world_size)
        self._namespace, self._replicas = namespace, replicas
        self._device = torch.device(spec.device)
        self._stream = Stream()

    def dump(self, request: Dump) -> Dumped:
        for name in request.names:
            if name in KERNELS_OWN:
                raise UsageError(f"`{name}` is set by the kernel, and belongs to each rank.")
            if name not in self._namespace:
                hint = suggest(name, variables(self._namespace))
                raise UsageError(f"there is no variable `{name}`. {hint}")
        with self._replicas.stamped():
            payload, pickled, replicas = pack(self._namespace, request.names, self._place)
        parts = [pickle.dumps(payload), pickled.data, *pickled.storages, *pickled.buffers]
        self._stream = Stream(parts)
        return Dumped(self._stream.segments(), tuple(replicas))

    def offer(self, data: bytes) -> None:
        self._stream = Stream([data])

    def allocate(self, request: Allocate) -> None:
        self._stream = Stream()
        source, own = request.source_device, str(self._device)
        moved = {} if source == "cpu" else {source: own}
        segments = [Segment(s.size, moved.get(s.device, s.device)) for s in request.segments]
        self._stream = Stream.allocate(segments)

    def chunk(self, request: Chunk, data: memoryview | None = None) -> memoryview | None:
        """Takes a chunk if one came, and otherwise gives one."""
        if data is not None:
            self._stream.write(request.offset, data)
            return None
        chunk = self._stream.read(request.offset)
        if len(chunk) < CHUNK_BYTES:
            self._stream = Stream()
        return chunk

    def load(self, request: Load) -> Loaded:
        # Only now is anything overwritten, so a copy that is interrupted changes nothing.
        (header, data, *parts), self._stream = self._stream.parts, Stream()
        payload = pickle.loads(header)
        pickled = Pickled(data, parts[: payload.storages], parts[payload.storages :])
        replicas, device = self._replicas, self._device
        unpacking = Unpacking(self._namespace, replicas, self._place, request.mode)
        try:
            loaded = unpacking.unpack(payload, pickled)
        finally:
            replicas.arrivals()  # those of a failed copy must not be taken for the next one's
        cell_sources.remember(payload.cells)
        for model, stamp in unpacking.models.items():
            if model.device_ids:
                model.device_ids, model.output_device = [device.index], device.index
            replicas.adopt(model, stamp)
        return loaded
