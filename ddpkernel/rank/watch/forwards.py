"""Observes the training forwards of data-parallel models: their batches, and any NaN in them."""

import contextlib
import functools
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.hooks import unserializable_hook

from ddpkernel.protocol.evidence import Batches
from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.rank import patches
from ddpkernel.rank.compat import c10d, cuda, fsdp
from ddpkernel.rank.compat.c10d import not_inlined, untraced
from ddpkernel.rank.watch.reporter import Reporter

_REMEMBERED, _COMPARED_STEPS, _MOST_TENSORS, _SAMPLED = 2048, 4, 4, 64
_INPUT, _OUTPUT, _GRADIENT = range(3)


@dataclass
class _Step:
    sums: list[tuple[int, torch.Tensor]] = field(default_factory=list)  # each with its stage
    number: int = 0


@dataclass
class _Model:
    ranks: Ranks  # that should each have other data
    batches: list[torch.Tensor] = field(default_factory=list)  # a sample for each step
    pending: torch.Tensor | None = None
    synced: bool = True


def sample(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """Evenly spaced elements, as a new tensor of one type."""
    local = c10d.local_part(tensor).detach()
    flat = local.view(-1) if local.is_contiguous() else local[(0,) * (local.dim() - 1)]
    spaced = flat[:: (len(flat) // count) | 1][:count]
    return (spaced.real if spaced.is_complex() else spaced).to(torch.float32, copy=True)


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
        self.models: weakref.WeakKeyDictionary[Any, _Model] = weakref.WeakKeyDictionary()
        self._steps: deque[_Step] = deque([_Step()], maxlen=_REMEMBERED)
        self._compared = 0

    def _around_forward(self, real: Any) -> Any:
        @not_inlined
        @functools.wraps(real)
        def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
            output = real(model, *args, **kwargs)
            if self._reporter.watching and vars(model).get("_is_root", True):
                self._note(
                    model,
                    lambda: dist.get_process_group_ranks(model.process_group),
                    (args, kwargs),
                    output,
                )
            return output

        return forward

    def _after_fsdp2(self, real: Any) -> Any:
        @not_inlined
        @functools.wraps(real)
        def _post_forward(state: Any, module: Any, inputs: Any, output: Any) -> Any:
            output = real(state, module, inputs, output)
            if self._reporter.watching and fsdp.is_root_state(state):
                self._note(module, lambda: fsdp.data_parallel_ranks(module), inputs, output)
            return output

        return _post_forward

    @untraced
    def _note(self, model: Any, ranks: Callable[[], Any], inputs: Any, output: Any) -> None:
        step = self._steps[-1]
        if (
            not torch.is_grad_enabled()
            or len(step.sums) > 1000
            or (torch.cuda.is_initialized() and cuda.capturing())
        ):
            return
        with contextlib.suppress(Exception):  # of some unusual kind of tensor
            if (record := self.models.get(model)) is None:
                record = self.models[model] = _Model(tuple(sorted(ranks())))
                self._hook_a_gradient(model)
            record.synced = getattr(model, "require_backward_grad_sync", True)
            given, made = list(_tensors(inputs)), list(_tensors(output))
            if given and record.pending is None and len(record.batches) < _COMPARED_STEPS:
                record.pending = torch.cat(
                    [sample(tensor, _SAMPLED).to(given[0].device) for tensor in given]
                )
            for stage, tensors in ((_INPUT, given), (_OUTPUT, made[:1])):
                step.sums += [
                    (stage, _sum(tensor)) for tensor in tensors if tensor.is_floating_point()
                ]
            if made and made[0].requires_grad and not hasattr(model, "reducer"):
                made[0].register_hook(self._note_gradient())

    def _hook_a_gradient(self, model: Any) -> None:
        """A NaN anywhere in the backward reaches the first layer, before DDP spreads it."""
        if hasattr(model, "reducer"):
            first = [parameter for parameter in model.parameters() if parameter.requires_grad][:2]
            self._hooks.append(min(first, key=torch.numel).register_hook(self._note_gradient()))

    def _note_gradient(self) -> Any:
        @untraced
        def hook(gradient: torch.Tensor | None) -> None:
            if (
                gradient is not None
                and gradient.layout is torch.strided
                and len(self._steps[-1].sums) < 1000
            ):
                self._steps[-1].sums.append((_GRADIENT, _sum(gradient)))

        return unserializable_hook(hook)

    def step_ends(self, number: int) -> None:
        if not self.models:
            return
        self._steps[-1].number = number
        self._steps.append(_Step())
        for model, record in list(self.models.items()):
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
        for step in reversed([step for step in self._steps if step.number and step.sums]):
            stages = [
                stage for stage, total in step.sums if total.isnan() or (stage and total.isinf())
            ]
            if stages:
                found = step.number, min(stages)
            elif found[0] is not None or step is not self._steps[-2]:
                return found
        return found if len(self._steps) < _REMEMBERED else (None, 0)


def _sum(tensor: torch.Tensor) -> torch.Tensor:
    # Of at most a few million elements, so that it costs little beside the step.
    local = c10d.local_part(tensor).detach()
    local = (
        local
        if local.numel() < 1 << 22 or not local.is_contiguous()
        else local.view(-1)[:: local.numel() >> 21 | 1]
    )
    return local.sum(dtype=torch.float32)


def _tensors(value: Any, depth: int = 3) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield from [value] * (value.layout is torch.strided and value.numel() > 0)
    elif depth and isinstance(value, Mapping | list | tuple):
        for item in list(value.values() if isinstance(value, Mapping) else value)[:_MOST_TENSORS]:
            yield from _tensors(item, depth - 1)
