"""Gathers this rank's training state for a save, and changes none of it."""

import hashlib
import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ddpkernel.protocol.hosts import RankSpec
from ddpkernel.protocol.saves import Inventory, Item, Stepping
from ddpkernel.rank.compat import modules
from ddpkernel.rank.saves import live, paths, randomness, values
from ddpkernel.rank.saves.changes import Change
from ddpkernel.rank.saves.paths import Path
from ddpkernel.rank.saves.shards import Pieces, Shard, Weights, named_modules
from ddpkernel.rank.training import optimizers
from ddpkernel.rank.training.find_objects import is_a, variables
from ddpkernel.rank.training.state import Training

_SAMPLED_ROWS = 31
_ROW = 512  # of 8-byte words. A digest hashes the sums of such rows


class Stored(NamedTuple):
    """This rank's part of one entry in the checkpoint."""

    nesting: tuple[Any, ...]  # its keys in a nested state dict
    data: Pieces | bytes
    shape: tuple[int, ...]
    owners: tuple[int, ...]
    is_parameter: bool = False
    is_replica: bool = False  # DDP keeps it equal on all ranks, so a sample will show if it isn't


@dataclass
class Staged:
    step: int = 0
    entries: dict[str, Stored] = field(default_factory=dict)
    steppings: dict[str, Stepping] = field(default_factory=dict)
    # The rank's own file. It holds only built-in types and tensors, so that any release reads it.
    own: dict[str, Any] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    identities: dict[Path, int] = field(default_factory=dict)  # of the models and optimizers

    buffers: list[str] = field(default_factory=list)  # their keys

    def is_of_the_same_objects(self, other: "Staged") -> bool:
        return self.identities == other.identities

    def copy_to_host(self) -> None:
        copies: dict[object, torch.Tensor] = {}  # tied weights are copied once

        def copy(view: torch.Tensor) -> torch.Tensor:
            place = (view.device, view.data_ptr(), view.shape, view.stride(), view.dtype)
            if place not in copies:
                copies[place] = view.to("cpu", copy=True)
            return copies[place]

        for key, entry in self.entries.items():
            if not isinstance(entry.data, bytes):
                self.entries[key] = entry._replace(data=[(at, copy(v)) for at, v in entry.data])

    def inventory(self, digests: bool) -> Inventory:
        return Inventory(
            self.step,
            self.steppings,
            tuple(map(paths.text, self.own["models"])),
            tuple(_item(key, entry, digests) for key, entry in self.entries.items()),
            tuple(map(paths.text, self.own.get("changes", ()))),
            tuple(self.left_out),
        )


class Stager:
    def __init__(
        self,
        namespace: Mapping[str, Any],
        spec: RankSpec,
        training: Training,
        training_now: Callable[[], bool],
    ) -> None:
        self._training_now = training_now
        self._namespace, self._spec, self._training = namespace, spec, training
        self.device = torch.device(spec.device)

    def weights(self) -> Weights:
        return Weights(self._spec.rank, self._spec.world_size, self._training.fsdp1.wrappers())

    def tensors(self, changes: Mapping[Path, Change]) -> Staged:
        """Views of the live tensors, and what describes them."""
        objects, weights = live.find(self._namespace), self.weights()
        models = live.outermost_models(objects, weights)
        loose = {
            path: one
            for path, one in objects.items()
            if is_a(one, torch.Tensor) and (one.requires_grad or path in changes) and one.is_leaf
        }
        tensors = live.Tensors(weights, models, loose)
        staged = Staged()
        found = live.distinct_optimizers(objects)
        staged.own["optimizers"] = {
            path: self._add_optimizer(staged, path, one, tensors) for path, one in found.items()
        }
        nestings = {
            f"{paths.text(path)}.{name}": (paths.text(path), name)
            for path, shards in tensors.by_model.items()
            for name in shards
        }
        replicas = self._training.ddp.replicated_parameters(self._spec.world_size)
        for key, shard in tensors.shards.items():
            is_parameter = shard.parameter is not None
            staged.buffers += [key] * (not is_parameter)
            about = (shard.shape, shard.owners, is_parameter, id(shard.parameter) in replicas)
            staged.entries[key] = Stored(nestings.get(key, (key,)), shard.pieces, *about)
        staged.own["models"] = {
            path: self._describe(model, tensors.by_model[path]) for path, model in models.items()
        }
        staged.identities = {path: id(one) for path, one in (models | found).items()}
        staged.own["loose"] = tensors.loose
        staged.own["schedules"] = {
            path: values.pack(one.state_dict()) for path, one in live.schedules(objects).items()
        }
        self._note_step(staged, list(found.values()))
        return staged

    def _note_step(self, staged: Staged, found: list[Any]) -> None:
        # It is that of the optimizer that stepped last, unless the user has replaced that one.
        seen = self._training.optimizers
        if any(seen.last() in live.layers(one) for one in found):
            staged.step = seen.last_step
        elif seen.last_step and (self._training_now() or not found):
            staged.step = seen.last_step
            staged.left_out.append("an optimizer that is in no variable")
        else:
            staged.step = max((one.steps for one in staged.steppings.values()), default=0)

    def values(self, changes: Mapping[Path, Change]) -> dict[str, Any]:
        packed, left_out = values.gather(self._namespace, changes)
        return {
            "values": packed,
            "changes": {path: tuple(change) for path, change in changes.items()},
            "left out": left_out,
            "variables": list(variables(self._namespace)),
        }

    def generators(self) -> dict[Path, Any]:
        found = live.find(self._namespace).items()
        return {path: one for path, one in found if randomness.is_generator(one)}

    def randomness(self, generators: Mapping[Path, Any]) -> dict[str, Any]:
        return {
            "random": randomness.default_states(self.device),
            "seed": torch.initial_seed(),
            "generators": {path: randomness.state_of(one) for path, one in generators.items()},
        }

    def _describe(self, model: Any, shards: Mapping[str, Shard]) -> dict[str, Any]:
        parts = list(named_modules(model))
        parameters = {name: s.parameter for name, s in shards.items() if s.parameter is not None}
        return {
            "names": list(shards),
            "training": {prefix: module.training for prefix, module in parts},
            "frozen": [name for name, one in parameters.items() if not one.requires_grad],
            "extra": {
                p: values.pack(m.get_extra_state()) for p, m in parts if modules.has_extra_state(m)
            },
        }

    def _add_optimizer(
        self, staged: Staged, path: Path, optimizer: Any, tensors: live.Tensors
    ) -> dict[str, Any]:
        name, local = paths.text(path), live.local_optimizer(optimizer)
        groups, weights = tensors.trained_by(path, optimizer), self.weights()
        replicas = self._training.ddp.replicated_parameters(self._spec.world_size)
        on_host, placements, with_state = set(), {}, []
        for weight, shard in (one for group in groups for named in group for one in named):
            state = local.state.get(shard.parameter, {})
            with_state += [weight] * bool(state)
            for field_name, value in state.items():
                nesting = (name, "state", weight, field_name)
                if not is_a(value, torch.Tensor) or value.layout is not torch.strided:
                    entry = self._as_bytes(nesting, value)
                elif value.shape == shard.tensor.shape and type(value) is type(shard.tensor.data):
                    entry = _stored(nesting, shard, shard.split(value))
                    entry = entry._replace(is_replica=id(shard.parameter) in replicas)
                else:
                    own = weights.of_tensor(value, False)
                    entry = _stored(nesting, own, own.pieces)
                    if modules.is_dtensor(value):
                        placements[field_name, weight] = value.placements
                if is_a(value, torch.Tensor) and value.device.type == "cpu":
                    on_host.add(field_name)
                staged.entries[".".join(map(str, nesting))] = entry
        settings = []
        for at, (group, parameters) in enumerate(zip(optimizer.param_groups, groups, strict=True)):
            settings.append({**group, "params": [n for named in parameters for n, _ in named]})
            for option, value in settings[-1].items():
                key = f"{name}.param_groups.{at}.{option}"
                staged.entries[key] = self._as_option((name, "param_groups", at, option), value)
        shards = [shard for group in groups for named in group for _, shard in named]
        partitioned = any(hasattr(one, "consolidate_state_dict") for one in live.layers(optimizer))
        stepping = staged.steppings[name] = Stepping(
            max(map(optimizers.steps_of, live.layers(optimizer))),
            any(map(optimizers.is_torn, live.layers(optimizer))),
            all(not shard.owners or id(shard.parameter) in replicas for shard in shards),
            partitioned,
            any(map(optimizers.is_spoiled, live.layers(optimizer))),
        )
        return {
            "steps": stepping.steps,
            "groups": values.pack(settings),
            "on host": on_host,
            "placements": placements,
            # Other ranks' state counts too, where the ranks share it out.
            "with state": None if partitioned or not all(s.owners for s in shards) else with_state,
        }

    def _as_option(self, nesting: tuple[Any, ...], value: Any) -> Stored:
        if not is_a(value, torch.Tensor):
            return self._as_bytes(nesting, value)
        shard = self.weights().of_tensor(value, False)
        return _stored(nesting, shard, shard.pieces)

    def _as_bytes(self, nesting: tuple[Any, ...], value: Any) -> Stored:
        data = io.BytesIO()
        torch.save(value, data)
        return Stored(nesting, data.getvalue(), (), (self._spec.rank,))


def _stored(nesting: tuple[Any, ...], shard: Shard, pieces: Pieces) -> Stored:
    return Stored(nesting, pieces, shard.shape, shard.owners)


def _item(key: str, entry: Stored, digests: bool) -> Item:
    digest = hashlib.blake2b(digest_size=7)
    if isinstance(entry.data, bytes):
        digest.update(entry.data)
        boxes: Any = (((), ()),)
        size = len(entry.data)
    else:
        boxes = tuple((offset, tuple(view.shape)) for offset, view in entry.data)
        size = sum(view.numel() * view.element_size() for _, view in entry.data)
        for _, view in entry.data if digests and entry.owners else ():
            for part in _condensed(view, _SAMPLED_ROWS if entry.is_replica else 1):
                digest.update(part.cpu().numpy().tobytes())
    number = int.from_bytes(digest.digest(), "little") * digests
    return Item(key, entry.shape, boxes, size, entry.owners, number, entry.is_parameter)


def _condensed(tensor: torch.Tensor, stride: int) -> Iterator[torch.Tensor]:
    """Sums, which take a tenth of a hash's time, and the bytes at both ends as they are."""
    data = tensor.reshape(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) // (8 * _ROW) * 8 * _ROW
    yield data[: 8 * _ROW]
    if whole:
        yield data[:whole].view(torch.int64).view(-1, _ROW)[::stride].sum(1)
        yield data[whole:]
