"""`%ddp copy`: serialises variables on one rank, and sets them on another."""

import io
import pickle
from typing import Any

from ddpkernel.protocol.copy import CHUNK_BYTES, Chunk, Dump, Dumped, Load, Loaded
from ddpkernel.protocol.errors import UsageError, suggest
from ddpkernel.protocol.hosts import RankSpec
from ddpkernel.rank.copy.receive import Unpacking
from ddpkernel.rank.copy.send import Place, pack
from ddpkernel.rank.recovery import RankRecovery
from ddpkernel.rank.training.find_objects import variables

_OWN = ("rank", "local_rank", "world_size", "device")


class CopyHandlers:
    def __init__(self, namespace: dict[str, Any], recovery: RankRecovery, spec: RankSpec) -> None:
        self._place = Place(spec.rank, spec.local_rank, spec.world_size)
        self._namespace, self._recovery = namespace, recovery
        self._data = io.BytesIO()

    def dump(self, request: Dump) -> Dumped:
        for name in request.names:
            if name in _OWN:
                raise UsageError(f"`{name}` is set by the kernel, and belongs to each rank.")
            if name not in self._namespace:
                hint = suggest(name, variables(self._namespace))
                raise UsageError(f"there is no variable `{name}`. {hint}")
        self._data = io.BytesIO()
        with self._recovery.replicas.stamped():
            payload, replicas = pack(self._namespace, request.names, self._place)
        pickle.dump(payload, self._data)
        return Dumped(self._data.tell(), tuple(replicas))

    def offer(self, data: bytes) -> None:
        self._data = io.BytesIO(data)

    def chunk(self, request: Chunk, data: memoryview | None = None) -> memoryview | None:
        """Takes a chunk if one came, and otherwise gives one."""
        if data is not None and request.offset == 0:
            self._data = io.BytesIO()
        self._data.seek(request.offset)
        if data is not None:
            self._data.write(data)
            return None
        chunk = self._data.read(CHUNK_BYTES)
        if len(chunk) < CHUNK_BYTES:
            self._data = io.BytesIO()
        return memoryview(chunk)

    def load(self, request: Load) -> Loaded:
        self._data.seek(0)
        payload, self._data = pickle.load(self._data), io.BytesIO()
        replicas, device = self._recovery.replicas, self._recovery.groups.device
        devices = {} if request.source_device == "cpu" else {request.source_device: str(device)}
        unpacking = Unpacking(self._namespace, replicas, devices, self._place)
        try:
            loaded = unpacking.unpack(payload)
        finally:
            replicas.arrivals()  # those of a failed copy must not be taken for the next one's
        for model, stamp in unpacking.models.items():
            if model.device_ids:
                model.device_ids, model.output_device = [device.index], device.index
            replicas.adopt(model, stamp)
        return loaded
