"""`%ddp copy`: serialises variables on one rank, and sets them on another."""

import io
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from ddpkernel.model.errors import UsageError, suggest
from ddpkernel.model.requests import CHUNK_BYTES, Chunk, Dump, Dumped, Load
from ddpkernel.rank import torch_private
from ddpkernel.rank.refilling import left_unequal, refill
from ddpkernel.rank.replicas import Replicas
from ddpkernel.rank.world import World

_OWN = ("rank", "local_rank", "world_size", "device")
_Path = tuple[str, str]  # a variable, and a dotted name within it


class Transfer:
    def __init__(self, namespace: dict[str, Any], world: World) -> None:
        self._namespace, self._world = namespace, world
        self._data = io.BytesIO()

    def dump(self, request: Dump) -> Dumped:
        namespace = self._namespace
        for name in request.names:
            if name in _OWN:
                raise UsageError(f"`{name}` is set by the kernel, and belongs to each rank.")
            if name not in namespace:
                visible = [known for known in namespace if not known.startswith("_")]
                raise UsageError(f"there is no variable `{name}`. {suggest(name, visible)}")
        names = sorted(request.names, key=lambda name: _load_order(namespace[name]))
        self._data, replicas = io.BytesIO(), set[str]()
        with self._world.replicas.stamped():
            parts = [
                (name, self._serialise(name, names[:at], replicas)) for at, name in enumerate(names)
            ]
        pickle.dump(parts, self._data)
        return Dumped(self._data.tell(), tuple(replicas))

    def _serialise(self, name: str, earlier: list[str], replicas: set[str]) -> bytes:
        """Adds the keys of the DDP models that it meets to `replicas`."""
        value = self._namespace[name]
        # An optimizer with its own copy of the parameters would train nothing, and say nothing.
        owners = (
            earlier if _is(value, torch.nn.Module) else [n for n in self._namespace if n != name]
        )
        anchors: dict[int, list[_Path]] = {}
        for owner in owners:
            if not owner.startswith("_"):
                for part, path in _parts(self._namespace[owner]):
                    if part is not value or owner in earlier:
                        anchors.setdefault(id(part), []).append((owner, path))
        pickler = type("Pickler", (_Pickler,), {"anchors": anchors, "replicas": replicas})
        module = types.SimpleNamespace(Pickler=pickler, __name__="pickle")
        data = io.BytesIO()
        try:
            torch.save(value, data, pickle_module=module, pickle_protocol=5)
        except Exception as error:
            raise UsageError(f"`{name}` can't be copied: {error}") from None
        return data.getvalue()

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

    def load(self, request: Load) -> tuple[str, ...]:
        """Returns what still differs from the source, in models that were loaded in place."""
        data, self._data = self._data, io.BytesIO()
        data.seek(0)
        parts = pickle.load(data)
        del data
        namespace, device = self._namespace, self._world.groups.device
        devices = {} if request.source_device == "cpu" else {request.source_device: str(device)}
        before, unequal, arrived = dict(namespace), list[str](), dict[Any, str]()
        for name, part in parts:
            kept = dict(namespace)
            try:
                value = torch.load(io.BytesIO(part), map_location=devices, weights_only=False)
            except BaseException:
                namespace.clear()
                namespace.update(before)
                self._world.replicas.arrivals()
                raise
            namespace.update(kept)  # functions bring their imports, which only fill gaps
            models = self._world.replicas.arrivals()
            if refill(kept.get(name), value):
                unequal += (name + path for path in left_unequal(kept[name], value))
                ours = dict(zip(_modules(value), _modules(kept[name]), strict=True))
                models = {ours[model]: key for model, key in models.items() if model in ours}
            else:
                namespace[name] = value
            arrived.update(models)
        for model, key in arrived.items():
            if model.device_ids:
                model.device_ids, model.output_device = [device.index], device.index
            self._world.replicas.adopt(model, key)
        return tuple(unequal)


def _is(value: Any, kind: type) -> bool:
    return issubclass(type(value), kind)  # isinstance would wake lazy proxies in the namespace


def _modules(value: Any) -> list[Any]:
    return list(value.modules()) if _is(value, torch.nn.Module) else []


def _load_order(value: Any) -> tuple[int, int]:
    """Definitions, modules from the inside out, optimizers, and then what may refer to them."""
    if _is(value, torch.nn.Module):
        return 1, len(_modules(value))
    if _is(value, type) or _is(value, types.FunctionType):
        return 0, 0
    return (2, 0) if _is(value, torch.optim.Optimizer) else (3, 0)


def _parts(value: Any) -> Iterator[tuple[Any, str]]:
    """What other variables may point into."""
    if _is(value, torch.nn.Module):
        for named in (value.named_modules(), value.named_parameters()):
            yield from ((part, path) for path, part in named)
    elif _is(value, torch.optim.Optimizer) or _is(value, torch.nn.Parameter):
        yield value, ""


class _Globals:
    """Stands for the namespace of whichever rank loads it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _namespace, ()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    anchors: dict[int, list[_Path]]
    replicas: set[str]

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.anchors:
            return _follow, (self.anchors[id(value)],)
        if key := Replicas.stamp_of(value):
            self.replicas.add(key)
        if _is(value, torch.Tensor) and torch_private.local_part(value) is not value:
            raise UsageError(
                "it holds a DTensor, whose shard is this rank's own. Use a checkpoint."
            )
        if _is(value, dist.ProcessGroup) and value is torch_private.default_group():
            return torch_private.default_group, ()
        if _is(value, torch.device) and value.type == "cuda":
            return _own_device, ()
        reduced = super().reducer_override(value)
        if _is(value, types.FunctionType) and value.__globals__ is _namespace():
            # cloudpickle would give it a frozen copy of this rank's globals, `rank` included.
            make, (code, _, *arguments), (attributes, slots), *rest = reduced
            shared = (types.ModuleType, types.FunctionType, type)
            slots["__globals__"] = {
                k: v for k, v in slots["__globals__"].items() if isinstance(v, shared)
            }
            return (make, (code, _Globals(), *arguments), (attributes, slots), *rest)
        return reduced


def _namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _own_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def _follow(paths: list[_Path]) -> Any:
    for owner, wanted in paths:
        for part, path in _parts(_namespace().get(owner)):
            if path == wanted:
                return part
    raise UsageError(f"it refers to `{paths[0][0]}`, which this rank lacks. Copy the two together.")
