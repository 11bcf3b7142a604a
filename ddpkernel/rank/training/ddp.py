"""Keeps track of DDP models, so that a half-done step can be undone."""

import sys
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddpkernel.protocol.repair import Replica
from ddpkernel.rank import frames
from ddpkernel.rank.compat import c10d, models
from ddpkernel.rank.training.find_objects import is_a, module_names

_STAMP = "_ddpkernel_stamp"


@dataclass
class _Record:
    key: str  # the same on every rank
    reduced: dict[str, bool]  # whether DDP was built over each parameter, frozen now or not
    backward_mark: object = None  # as it was when the cell began
    torn: bool = False
    forward_raised: bool = False
    checksum: int | None = None


@dataclass(frozen=True)
class Stamp:
    """What a model's pickle lacks, and its copy needs."""

    key: str
    reduced: dict[str, bool]
    builtin_hook: str


class Replicas:
    def __init__(self, position: Callable[[Any], tuple[str, str]]) -> None:
        """position(handle) gives a group's key, and a point in its history that members share."""
        self._position = position
        self._records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()
        self._made_at = ""
        self._made: Counter[str] = Counter()
        models.after_reducer_is_built(self._register)
        models.follow_synced_forwards()

    def begin_cell(self) -> None:
        for model, record in list(self._records.items()):
            record.forward_raised = False
            record.backward_mark = models.backward_mark(model)

    def _register(self, model: Any, reduced: dict[str, bool], is_copy: bool) -> None:
        if model in self._records:
            return
        position = "@".join(self._position(model.process_group))
        if position != self._made_at:
            self._made_at, self._made = position, Counter()
        # Copying communicates nothing, so some ranks may have made more copies than others.
        origin = str(frames.site_of(frames.cell_frame(sys._getframe()))) if is_copy else ""
        self._made[origin] += 1
        self._records[model] = _Record(
            f"{position}{origin}+{self._made[origin]}",
            reduced,
            models.backward_mark(model),
        )

    @contextmanager
    def stamped(self) -> Iterator[None]:
        """Meanwhile a model that is pickled, however deep in a value, takes its stamp along."""
        records = dict(self._records)
        for model, record in records.items():
            hook = models.builtin_hook(model)
            vars(model)[_STAMP] = Stamp(record.key, record.reduced, hook)
        try:
            yield
        finally:
            for model in records:
                del vars(model)[_STAMP]

    @staticmethod
    def stamp_of(value: Any) -> Stamp | None:
        return vars(value).get(_STAMP) if is_a(value, DistributedDataParallel) else None

    def arrivals(self) -> dict[Any, Stamp]:
        """The stamped models that have been unpickled since the last call."""
        return {m: vars(m).pop(_STAMP) for m in list(self._records) if _STAMP in vars(m)}

    def adopt(self, model: Any, stamp: Stamp) -> None:
        """From now on it is this rank's replica of that model."""
        for record in list(self._records.values()):
            if record.key == stamp.key:
                record.key += f" replaced {uuid.uuid4()}"
        self._records[model] = _Record(stamp.key, stamp.reduced)
        models.renew_reducer(model, stamp.reduced, stamp.builtin_hook)

    def note_failure(self, traceback: TracebackType | None) -> None:
        for model, in_module in models.models_on(traceback).items():
            if record := self._records.get(model):
                # An error in the user's own forward leaves the reducer as it was.
                record.forward_raised = True
                record.torn |= model.static_graph or not in_module

    def rank_state(
        self, namespace: Mapping[str, Any], in_cell: bool, checksums: bool
    ) -> tuple[Replica, ...]:
        records = dict(self._records)
        names = module_names(namespace, records)
        replicas = []
        for model, record in records.items():
            before = record.checksum
            record.checksum = _checksum(model) if checksums else before
            replica = Replica(
                key=record.key,
                name=names.get(id(model), ""),
                group=self._position(model.process_group)[0],
                phase=f"{models.reducer_phase(model)} {in_cell and record.forward_raised}",
                torn=record.torn or models.reducer_is_mid_step(model),
                checksum=record.checksum if checksums else None,
                changed=record.checksum != before,
                ran=in_cell and models.backward_mark(model) != record.backward_mark,
                static_graph=model.static_graph,
                power_sgd=models.uses_power_sgd(model),
            )
            replicas.append(replica)
        return tuple(replicas)

    def reset(self, keys: Collection[str]) -> None:
        for model, record in list(self._records.items()):
            if record.key in keys:
                hook = models.builtin_hook(model)
                models.renew_reducer(model, record.reduced, hook)
                record.torn = record.forward_raised = False


def _checksum(model: Any) -> int:
    """Of the parameters' bits. Buffers are left out, since they differ in healthy training."""
    sums = []
    for parameter in models.synced_parameters(model):
        data = c10d.local_part(parameter).detach().reshape(-1)
        bits = data.view(torch.int32 if data.element_size() % 4 == 0 else torch.uint8)
        sums += [piece.sum(dtype=torch.int64) for piece in bits.split(1 << 22)]
    return hash(tuple(int(total) for total in sums))
