"""Observes the training forwards of data-parallel models: their batches, and any NaN in them."""

import functools
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.hooks import unserializable_hook

from ddpkernel.protocol.evidence import Batches
from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.rank import patches
from ddpkernel.rank.compat import c10d, cuda, fsdp
from ddpkernel.rank.compat.c10d import not_inlined
from ddpkernel.rank.state.digest import sample
from ddpkernel.rank.watch.observer import observer
from ddpkernel.rank.watch.reporter import Reporter

_REMEMBERED, _COMPARED_STEPS, _MOST_TENSORS, _SAMPLED = 2048, 4, 4, 64
_MOST_SUMS = 1000  # in one step
_INPUT, _OUTPUT, _GRADIENT = range(3)


_Sums = list[tuple[int, torch.Tensor]]  # of one step, each with its stage


@dataclass
class _Model:
    ranks: Ranks  # that should each have other data
    batches: list[torch.Tensor] = field(default_factory=list)  # a sample for each step
    pending: torch.Tensor | None = None
    synced: bool = True


class Forwards:
    def __init__(self, reporter: Reporter, name: Callable[[Any], str]) -> None:
        self._reporter, self._name = reporter, name
        self._hooks: list[Any] = []
        self.stepped_locally: weakref.WeakSet[Any] = weakref.WeakSet()  # after no_sync(), ever
        self.begin()
        patches.wrap("torch.nn.parallel:DistributedDataParallel.forward", self._around_forward)
        fsdp1 = (
            "torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel.forward"
        )
        patches.wrap_on_import(fsdp1, self._around_forward)
        fsdp2 = "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState._post_forward"
        patches.wrap_on_import(fsdp2, self._after_fsdp2)

    def begin(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self.models: dict[weakref.ref[Any], _Model] = {}
        self._unsettled: dict[weakref.ref[Any], _Model] = {}  # the step's end has work for these
        self._sums: _Sums = []
        self._steps: deque[tuple[int, _Sums]] = deque(maxlen=_REMEMBERED)  # each with its number
        self._compared = 0

    def _around_forward(self, real: Any) -> Any:
        @not_inlined
        @functools.wraps(real)
        def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
            output = real(model, *args, **kwargs)
            if self._reporter.watching and vars(model).get("_is_root", True):
                self._note(model, (args, kwargs) if kwargs else args, output)
            return output

        return forward

    def _after_fsdp2(self, real: Any) -> Any:
        @not_inlined
        @functools.wraps(real)
        def _post_forward(state: Any, module: Any, inputs: Any, output: Any) -> Any:
            output = real(state, module, inputs, output)
            if self._reporter.watching and fsdp.is_root_state(state):
                self._note(module, inputs, output)
            return output

        return _post_forward

    @observer
    def _note(self, model: Any, inputs: Any, output: Any) -> None:
        """It runs at each forward, so it makes as few calls as it can."""
        sums = self._sums
        if not torch.is_grad_enabled() or len(sums) > _MOST_SUMS or cuda.capturing():
            return
        if (record := self.models.get(key := weakref.ref(model))) is None:
            record = self.models[key] = _Model(_data_parallel_ranks(model))
            self._hook_a_gradient(model)
        record.synced = vars(model).get("require_backward_grad_sync", True)
        given, made = _tensors(inputs), _tensors(output)[:1]
        if given and record.pending is None and len(record.batches) < _COMPARED_STEPS:
            parts = [sample(tensor, _SAMPLED).to(given[0].device) for tensor in given]
            record.pending = torch.cat(parts)
        if record.pending is not None or not record.synced:
            self._unsettled[key] = record
        for stage, tensors in ((_INPUT, given), (_OUTPUT, made)):
            for tensor in tensors:
                if tensor.dtype.is_floating_point:
                    sums.append((stage, _sum(tensor)))
        if "reducer" not in vars(model) and made and made[0].requires_grad:
            made[0].register_hook(self._note_gradient())

    def _hook_a_gradient(self, model: Any) -> None:
        """A NaN anywhere in the backward reaches the first layer, before DDP spreads it."""
        if hasattr(model, "reducer"):
            first = [parameter for parameter in model.parameters() if parameter.requires_grad][:2]
            self._hooks.append(min(first, key=torch.numel).register_hook(self._note_gradient()))

    def _note_gradient(self) -> Any:
        @observer
        def hook(gradient: Any) -> None:
            dense = gradient is not None and gradient.layout is torch.strided
            if dense and len(self._sums) < _MOST_SUMS:
                self._sums.append((_GRADIENT, _sum(gradient)))

        return unserializable_hook(hook)

    def step_ends(self, number: int) -> None:
        if not self.models:
            return
        self._steps.append((number, self._sums))
        self._sums = []
        while self._unsettled:
            key, record = self._unsettled.popitem()
            if (model := key()) is None:
                continue
            if not record.synced:
                self.stepped_locally.add(model)
            if record.pending is not None:
                record.batches.append(record.pending)
                record.pending = None
                if len(record.batches) == _COMPARED_STEPS:
                    self._report_batches(model, record)

    def _report_batches(self, model: Any, record: _Model) -> None:
        name, self._compared = self._name(model), self._compared + 1

        def make(*batches: torch.Tensor) -> Batches:
            return Batches(name, tuple(zlib.crc32(batch.numpy().tobytes()) for batch in batches))

        self._reporter.report(f"batches {self._compared}", record.ranks, make, *record.batches)

    def first_nan(self) -> tuple[int | None, int]:
        """The step and stage where the last unbroken run began. It waits for the device."""
        found: tuple[int | None, int] = None, 0
        for number, sums in reversed([step for step in self._steps if step[1]]):
            stages = [stage for stage, total in sums if total.isnan() or (stage and total.isinf())]
            if stages:
                found = number, min(stages)
            elif found[0] is not None or sums is not self._steps[-1][1]:
                return found
        return found if len(self._steps) < _REMEMBERED else (None, 0)


def _data_parallel_ranks(model: Any) -> Ranks:
    """DDP and FSDP1 wrap a model, and FSDP2 changes it in place."""
    if fsdp.is_sharded(model):
        return tuple(sorted(fsdp.data_parallel_ranks(model)))
    return tuple(sorted(dist.get_process_group_ranks(model.process_group)))


def _sum(tensor: torch.Tensor) -> torch.Tensor:
    # Of at most a few million elements, so that it costs little beside the step.
    if type(tensor) is not torch.Tensor:
        tensor = c10d.local_part(tensor)
    if tensor.requires_grad:
        tensor = tensor.detach()
    if (size := tensor.numel()) >= 1 << 22 and tensor.is_contiguous():
        tensor = tensor.view(-1)[:: size >> 21 | 1]
    return tensor.sum(dtype=torch.float32)


def _tensors(value: Any, depth: int = 3) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value] if value.layout is torch.strided and value.numel() else []
    found = []
    if depth and isinstance(value, (tuple, list, Mapping)):
        items = value if isinstance(value, (tuple, list)) else list(value.values())
        for item in items[:_MOST_TENSORS]:
            found += _tensors(item, depth - 1)
    return found
