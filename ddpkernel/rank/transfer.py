"""`%ddp copy`: serialises variables on one rank, and sets them on another."""

import io
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import cloudpickle
import torch
import torch.distributed as dist

from ddpkernel.model.errors import UsageError, suggest
from ddpkernel.model.requests import CHUNK_BYTES, Chunk, Dump, Dumped, Load
from ddpkernel.rank import torch_private
from ddpkernel.rank.refilling import left_unequal, refill
from ddpkernel.rank.replicas import Replicas, Stamp
from ddpkernel.rank.world import World

_OWN = ("rank", "local_rank", "world_size", "device")
_Path = tuple[str, str]  # a variable, and a dotted name within it


class _Part(NamedTuple):
    name: str
    data: bytes
    # For a module, its ties to other variables.
    inside: list[_Path]
    shares_with: list[str]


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
                _Part(name, self._serialise(name, names[:at], replicas), *_ties(name, names))
                for at, name in enumerate(names)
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
        before, unequal, arrived = dict(self._namespace), list[str](), dict[Any, Stamp]()
        try:
            for part in parts:
                unequal += self._set(part, self._unpickle(part, request.source_device), arrived)
        except BaseException:
            self._namespace.clear()
            self._namespace.update(before)
            self._world.replicas.arrivals()
            raise
        index = self._world.groups.device.index
        for model, stamp in arrived.items():
            if model.device_ids:
                model.device_ids, model.output_device = [index], index
            self._world.replicas.adopt(model, stamp)
        return tuple(unequal)

    def _unpickle(self, part: _Part, source_device: str) -> Any:
        kept, own = dict(self._namespace), str(self._world.groups.device)
        devices = {} if source_device == "cpu" else {source_device: own}
        value = torch.load(io.BytesIO(part.data), map_location=devices, weights_only=False)
        self._namespace.update(kept)  # functions bring their imports, which only fill gaps
        return value

    def _set(self, part: _Part, value: Any, arrived: dict[Any, Stamp]) -> list[str]:
        namespace, models = self._namespace, self._world.replicas.arrivals()
        for existing in (namespace.get(part.name), *_found(part.inside)):
            if refill(existing, value):
                ours = dict(zip(_modules(value), _modules(existing), strict=True))
                arrived.update({ours[m]: stamp for m, stamp in models.items() if m in ours})
                namespace[part.name] = existing
                return [part.name + path for path in left_unequal(existing, value)]
        for other in (name for name in part.shares_with if _modules(namespace.get(name))):
            raise UsageError(
                f"`{part.name}` shares parameters with `{other}`, which this rank already has. "
                "Copy the two together."
            )
        arrived.update(models)
        namespace[part.name] = value
        return []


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
        if stamp := Replicas.stamp_of(value):
            self.replicas.add(stamp.key)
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


def _ties(name: str, copied: list[str]) -> tuple[list[_Path], list[str]]:
    """Where a module lies in other variables, and which others merely share parameters with it."""
    namespace, inside, sharing = _namespace(), list[_Path](), list[str]()
    module = namespace[name]
    own = set(map(id, module.parameters())) if _modules(module) else set()
    for other, value in list(namespace.items()) if own else ():
        if other != name and _is(value, torch.nn.Module) and not other.startswith("_"):
            paths = [(other, path) for part, path in _parts(value) if part is module]
            inside += paths
            if not (paths or other in copied or own.isdisjoint(map(id, value.parameters()))):
                sharing.append(other)
    return inside, sharing


def _found(paths: list[_Path]) -> Iterator[Any]:
    for owner, wanted in paths:
        yield from (part for part, path in _parts(_namespace().get(owner)) if path == wanted)


def _follow(paths: list[_Path]) -> Any:
    for part in _found(paths):
        return part
    raise UsageError(f"it refers to `{paths[0][0]}`, which this rank lacks. Copy the two together.")
