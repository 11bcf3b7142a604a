"""Unpickles a save's variables, each when it is asked for. See dump.py."""

import array
import io
import pickle
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ddpkernel.protocol.errors import SaveError
from ddpkernel.rank.compat import modules
from ddpkernel.rank.saves.storage import Storage
from ddpkernel.rank.state import cell_sources, constructors, digest, own_modules
from ddpkernel.rank.state.constructors import Membership
from ddpkernel.rank.state.reducers import SECRET
from ddpkernel.rank.state.shards import shard_of


class Lost(Exception):
    """A variable can't be had. The text says why."""


@dataclass
class Destination:
    here: Membership
    device: torch.device
    home: str
    restore_replica: Callable[[Any, Any], None]
    part_of_rebuilt: Callable[[str, str], Any]  # by the object's path and the part's name
    # For a load, the tensors that it fills anyway, by their keys in the checkpoint.
    live: Mapping[str, torch.Tensor] | None = None
    class_attributes: dict[type, dict[str, Any]] = field(default_factory=dict)


class Values:
    def __init__(
        self,
        storage: Storage,
        own: Mapping[str, Any],
        destination: Destination,
        checkpoint: Callable[[], Any],
    ) -> None:
        """`checkpoint` gives its Reader, which takes time to make and is seldom needed."""
        self._storage, self.checkpoint = storage, checkpoint
        self.destination, self.entries = destination, own["entries"]
        cell_sources.remember({f: cell_sources.CellSource(*c) for f, c in own["cells"].items()})
        self._variables = set(own["variables"])
        self.source = Membership(*own["place"])
        self.remarks: dict[str, str] = {}
        self.original_ids: dict[int, int] = {}  # of the objects that a load has unpickled
        self._needed = {name for entry in self.entries.values() for name in entry["needs"]}
        self._loaded: dict[str, Any] = {}
        self._lost: dict[str, str] = {}
        self.memos: dict[str, Mapping[int, Any]] = {}
        self._tables: dict[str, Any] = {}
        self._regions: dict[tuple[str, int], torch.Tensor] = {}

    def get(self, name: str) -> Any:
        if name not in self.entries:
            raise Lost("it was not saved")
        if name not in self._loaded and name not in self._lost:
            try:
                self._loaded[name] = self._load(name)
            except SaveError:  # the save is damaged
                raise
            except Lost as error:
                self._lost[name] = str(error)
            except Exception as error:  # unpickling runs the objects' own code
                text = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
                self._lost[name] = f"it can't be unpickled ({text})"
        if name in self._lost:
            raise Lost(self._lost[name])
        return self._loaded[name]

    def stored_key(self, key: str) -> str:
        return self._storage.manifest.stored_key(key, self.destination.here.rank)

    def with_needs(self, name: str) -> set[str]:
        found, pending = {name}, [name]
        while pending:
            pending += (new := set(self.entries[pending.pop()]["needs"]) - found)
            found |= new
        return found

    def forget(self, names: set[str]) -> None:
        """So that they are read afresh, with all that refers to them or was asked for too early."""
        self._lost = {n: why for n, why in self._lost.items() if not self.entries[n]["late"]}
        for name in [name for name in self._loaded if self.with_needs(name) & names]:
            del self._loaded[name]
            self._regions = {key: one for key, one in self._regions.items() if key[0] != name}

    def _load(self, name: str) -> Any:
        entry = self.entries[name]
        for other in entry["needs"]:
            try:
                self.get(other)
            except Lost as error:
                cause = "" if other in self._variables else f" ({error})"  # or it has its own line
                raise Lost(
                    f"it shares an object with `{other}`, which is not back{cause}"
                ) from None
        loader, namespace = _Loader(self, name), constructors.globals_of()
        unpickler = _Unpickler(io.BytesIO(self.blob(entry["data"])))
        unpickler.loader = loader
        builtins = namespace["__builtins__"]
        try:
            with warnings.catch_warnings(), modules.no_default_device():
                warnings.simplefilter("ignore")
                value = unpickler.load()
                for work in loader.later:
                    work()
        finally:
            namespace["__builtins__"] = builtins  # cloudpickle sets it for each function
            modules.finish_unpickling()
        if name in self._needed or loader.in_place:
            memo = self.memos[name] = unpickler.memo.copy()
        if loader.in_place:
            ids = array.array("Q", self.blob(entry["ids"]))
            self.original_ids.update((id(memo[at]), was) for at, was in enumerate(ids))
        return value

    def blob(self, stored: bytes | list[str]) -> bytes:
        return stored if isinstance(stored, bytes) else b"".join(self._pieces(stored))

    def _pieces(self, names: list[str]) -> Iterator[memoryview]:
        return (digest.bytes_of(self._storage.piece(name)) for name in names)

    def memory(self, name: str, number: int) -> torch.Tensor:
        owner, region, offset, size = self._table(name)[0][number]
        if (whole := self._regions.get((owner, region))) is None:
            whole = self._regions[owner, region] = self._read_region(owner, region)
        return whole if size == len(whole) else whole[offset : offset + size]

    def _table(self, name: str) -> Any:
        if name not in self._tables:
            entry = self.entries[name]
            small = bytearray(self.blob(entry["small"]))
            self._tables[name] = (*pickle.loads(self.blob(entry["table"])), memoryview(small))
        return self._tables[name]

    def _read_region(self, owner: str, number: int) -> torch.Tensor:
        _, regions, small = self._table(owner)
        size, device, source, key = regions[number]
        live = (self.destination.live or {}).get(key)
        if live is not None and live.numel() * live.element_size() == size:
            return live.as_strided((live.numel(),), (1,)).view(torch.uint8)
        device = device or self.destination.device
        whole, at = torch.empty(size, dtype=torch.uint8, device=device), 0
        parts = [small[source : source + size]] if isinstance(source, int) else self._pieces(source)
        for part in filter(len, parts):
            whole[at : at + len(part)] = torch.frombuffer(part, dtype=torch.uint8)
            at += len(part)
        return whole


class _Unpickler(pickle.Unpickler):
    loader: "_Loader"  # which its memo holds. A cycle through a memo is never collected

    def persistent_load(self, reference: Any) -> Any:
        return self.loader.follow(reference)


class _Loader:
    def __init__(self, values: Values, name: str) -> None:
        self._values, self._name, destination = values, name, values.destination
        self.here, self.source, self.device = destination.here, values.source, destination.device
        self.home, self.in_place = destination.home, destination.live is not None
        self.class_attributes = destination.class_attributes
        self.replica = destination.restore_replica
        self.later: list[Callable[[], object]] = []

    def follow(self, reference: Any) -> Any:
        match reference:
            case "entry", name, number:
                return self._values.memos[name][number]
            case "rebuilt", path, part:
                return self._values.destination.part_of_rebuilt(path, part)
            case "imported", module, name:
                return constructors.imported(module, name)
            case "cell", key:
                return own_modules.cell_of(key)
            case ("secret",):
                return constructors.NotSaved(SECRET)
        return self

    def memory(self, number: int) -> torch.Tensor:
        return self._values.memory(self._name, number)

    def fill(self, key: str, dtensor: Any) -> None:
        pieces = shard_of(dtensor, self.here.rank, self.here.world_size).pieces
        boxes = [(offset, view.shape) for offset, view in pieces]
        for (_, view), data in zip(
            pieces,
            self._values.checkpoint().tensors(self._values.stored_key(key), boxes),
            strict=True,
        ):
            view.copy_(data)

    def afterwards(self, work: Callable[[], object]) -> None:
        self.later.append(work)

    def remark(self, text: str) -> None:
        self._values.remarks[self._name] = text
