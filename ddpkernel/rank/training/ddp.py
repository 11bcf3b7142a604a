"""The handler for DistributedDataParallel models."""

import sys
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddpkernel.boundary import contained
from ddpkernel.protocol.training import GetTrainingState, ModelState
from ddpkernel.rank import frames
from ddpkernel.rank.compat import c10d, ddp
from ddpkernel.rank.state.find import is_a

_STAMP = "_ddpkernel_stamp"
_STATIC_GRAPH = "The next step of {} records the static graph again, so it can't use no_sync()."
_POWER_SGD = "PowerSGD starts afresh in {}, with its uncompressed steps."


@dataclass
class _Record:
    key: str  # the same on every rank
    reduced: dict[str, bool]  # whether DDP was built over each parameter, frozen now or not
    backward_mark: object = None  # as it was when the cell began
    failed_inside: bool = False  # DDP's own code, which leaves its state unknown
    forward_raised: bool = False
    was_reset: bool = False  # since the cell began
    checksum: int | None = None
    layout: ddp.Layout | None = None  # that a save gave it


@dataclass(frozen=True)
class Stamp:
    """What a model's pickle lacks, and its copy needs."""

    key: str
    reduced: dict[str, bool]
    builtin_hook: str


class DdpHandler:
    kind = "DDP"
    spans_cells = True

    def __init__(self, position: Callable[[Any], tuple[str, str]]) -> None:
        """position(handle) gives a group's key, and a point in its history that members share."""
        self._position = position
        self._records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()
        self._made_at = ""
        self._made: Counter[str] = Counter()
        if not ddp.unsupported():
            ddp.after_reducer_is_built(self._register)
            ddp.follow_synced_forwards()

    def models(self) -> list[Any]:
        return list(self._records)

    def key(self, model: Any) -> str:
        return self._records[model].key

    def begin_cell(self, model: Any) -> None:
        record = self._records[model]
        record.forward_raised, record.backward_mark = False, ddp.backward_mark(model)
        record.was_reset = False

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
            ddp.backward_mark(model),
        )

    @contextmanager
    def stamped(self) -> Iterator[None]:
        """Meanwhile a model that is pickled, however deep in a value, takes its stamp along."""
        records = dict(self._records)
        for model, record in records.items():
            with contained:  # a broken model must not stop the copy of another
                vars(model)[_STAMP] = Stamp(record.key, record.reduced, ddp.builtin_hook(model))
        try:
            yield
        finally:
            for model in records:
                vars(model).pop(_STAMP, None)

    @staticmethod
    def stamp_of(value: Any) -> Stamp | None:
        return vars(value).get(_STAMP) if is_a(value, DistributedDataParallel) else None

    def arrivals(self) -> dict[Any, Stamp]:
        """The stamped models that have been unpickled since the last call."""
        return {m: vars(m).pop(_STAMP) for m in list(self._records) if _STAMP in vars(m)}

    def adopt(self, model: Any, stamp: Stamp) -> None:
        # From now on it is this rank's replica of that model.
        for record in list(self._records.values()):
            if record.key == stamp.key:
                record.key += f" replaced {uuid.uuid4()}"
        self._records[model] = _Record(stamp.key, stamp.reduced)
        ddp.renew_reducer(model, stamp.reduced, stamp.builtin_hook)

    def describe(self, model: Any) -> tuple[Any, ...]:
        """What a save needs beside the model's attributes, in built-in types."""
        record = self._records[model]
        return record.key, record.reduced, ddp.builtin_hook(model)

    def layouts(self) -> dict[str, ddp.Layout]:
        """By the models' keys. Those of new wrappers are left out."""
        found = {}
        for model, record in list(self._records.items()):
            with contained:  # a broken model, which a repair names, costs only itself
                if layout := self._layout(model):
                    found[record.key] = layout
        return found

    def _layout(self, model: Any) -> ddp.Layout | None:
        record = self._records[model]
        return record.layout or ddp.rebuilt_layout(model, record.reduced)

    def forget_forward(self, model: Any) -> None:
        """After one that had no backward, its reducer would sync even under no_sync()."""
        if ddp.awaits_backward(model):
            record, layout = self._records[model], self._layout(model)
            ddp.renew_reducer(model, record.reduced, ddp.builtin_hook(model), layout)
            record.layout = layout

    def set_layout(self, model: Any, layout: ddp.Layout | None, or_first: bool = False) -> None:
        """With no layout, `or_first` gives it that of a new wrapper."""
        record = self._records[model]
        if or_first and not layout and self._layout(model):
            self.reset(model, False)
        fits = layout and sum(map(len, layout)) == sum(record.reduced.values())
        if fits and layout != self._layout(model):
            ddp.renew_reducer(model, record.reduced, ddp.builtin_hook(model), layout)
            record.layout = layout

    def reduce_as(self, model: Any, reduced: dict[str, bool]) -> None:
        """For a wrapper that was made anew since a save, over other trainable parameters."""
        record = self._records[model]
        if reduced != record.reduced and reduced.keys() == record.reduced.keys():
            record.reduced = reduced
            self.reset(model, False)

    def restore(self, model: Any, description: tuple[Any, ...], layout: ddp.Layout | None) -> None:
        key, reduced, builtin_hook = description
        record = self._records[model] = _Record(f"saved {key}", reduced, layout=layout)
        ddp.renew_reducer(model, reduced, builtin_hook, layout)
        record.backward_mark = ddp.backward_mark(model)

    def note_failure(self, passed: Sequence[FrameType]) -> None:
        for model, in_module in ddp.models_on(passed).items():
            if record := self._records.get(model):
                # An error in the user's own forward leaves the reducer as it was.
                record.forward_raised = True
                record.failed_inside |= model.static_graph or not in_module

    def state(self, model: Any, request: GetTrainingState, in_cell: bool) -> ModelState:
        record = self._records[model]
        ran = in_cell and ddp.backward_mark(model) != record.backward_mark
        # DDP counts a backward as done even if its all-reduce failed, or on NCCL never ran.
        unreduced = ran and self._position(model.process_group)[0] in request.aborted_in_backward
        before = record.checksum
        record.checksum = _checksum(model) if request.checksums else before
        return ModelState(
            record.key,
            needs_reset=record.failed_inside or unreduced or ddp.reducer_is_mid_step(model),
            mid_step=True,
            phase=f"{ddp.reducer_phase(model)} {in_cell and record.forward_raised}",
            caveats=(_STATIC_GRAPH,) * model.static_graph
            + (_POWER_SGD,) * ddp.uses_power_sgd(model),
            checksum=record.checksum if request.checksums else None,
            changed=record.checksum != before,
            used=ran,
        )

    def replicated_parameters(self, least_ranks: int = 1) -> set[int]:
        """Their ids."""
        models = (model for model in self.models() if model.process_group.size() >= least_ranks)
        return {id(p) for model in models for p in ddp.synced_parameters(model)}

    def unsynced_names(self, model: Any) -> tuple[str, ...]:
        # Of the parameters that were added, replaced or unfrozen after it was wrapped.
        reduced, known = self._records[model].reduced, set(map(id, ddp.synced_parameters(model)))
        named = model.module.named_parameters()
        return tuple(name for name, p in named if not reduced.get(name) or id(p) not in known)

    def reset(self, model: Any, out_of_phase: bool) -> None:
        record = self._records[model]
        ddp.renew_reducer(model, record.reduced, ddp.builtin_hook(model))
        record.failed_inside, record.forward_raised, record.layout = False, False, None
        record.was_reset = True

    def has_moved_a_hook(self, has_communicated: bool) -> bool:
        """Whether the state that a communication hook keeps may have changed, or started afresh."""
        return any(
            record.was_reset
            or (has_communicated and ddp.backward_mark(model) != record.backward_mark)
            for model, record in self._records.items()
            if ddp.hook_states(model)
        )


def _checksum(model: Any) -> int:
    # Of the parameters' bits. Buffers are left out, since they differ in healthy training.
    sums = []
    for parameter in ddp.synced_parameters(model):
        data = c10d.local_part(parameter).detach().reshape(-1)
        bits = data.view(torch.int32 if data.element_size() % 4 == 0 else torch.uint8)
        sums += [piece.sum(dtype=torch.int64) for piece in bits.split(1 << 22)]
    return hash(tuple(int(total) for total in sums))
