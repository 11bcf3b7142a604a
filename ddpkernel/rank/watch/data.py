"""Observes how data is shared out: by DistributedSampler, and by random_split."""

import functools
import operator
import weakref
import zlib
from dataclasses import dataclass
from typing import Any

import torch

from ddpkernel.protocol.evidence import Finding, Share, Split
from ddpkernel.rank import patches
from ddpkernel.rank.watch.reporter import Reporter

_REPEATS = (
    "A DistributedSampler shuffles in the same order every epoch. Call sampler.set_epoch(epoch) "
    "before each."
)


@dataclass
class _Pass:
    indices: Any  # the iterator, which is only asked how many are left
    share: Share
    place: Any
    left: int | None = None  # at the last step


class Data:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self.begin()
        patches.wrap("torch.utils.data:DistributedSampler.__iter__", self._noting_passes)
        patches.wrap(
            "torch.utils.data.dataset:random_split",
            self._noting_splits,
            also_under="torch.utils.data",
        )

    def begin(self) -> None:
        self._passes: dict[Any, _Pass] = {}  # by sampler, until training is seen to draw from it
        self._trained: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        self._shares = self._splits = 0

    def _noting_passes(self, real: Any) -> Any:
        @functools.wraps(real)
        def __iter__(sampler: Any) -> Any:
            indices = real(sampler)
            if self._reporter.on and len(self._passes) < 16 and sampler.__hash__:
                order = (int(sampler.seed), int(sampler.epoch)) if sampler.shuffle else None
                share = Share(
                    len(sampler.dataset), int(sampler.num_replicas), int(sampler.rank), order
                )
                self._passes[sampler] = _Pass(indices, share, self._reporter.place())
            return indices

        return __iter__

    def step_ends(self, optimizer: Any) -> None:
        """A pass is training's if it moves on between two steps, as an evaluation's doesn't."""
        for sampler, one in list(self._passes.items()):
            before, one.left = one.left, operator.length_hint(one.indices)
            if before is not None and one.left < before:
                self._trains_on(sampler, self._passes.pop(sampler), optimizer)
            elif not one.left:
                del self._passes[sampler]

    def _trains_on(self, sampler: Any, one: _Pass, optimizer: Any) -> None:
        reporter, now = self._reporter, (one.share.order, id(optimizer))
        self._shares += 1
        reporter.report(
            f"share {self._shares}", reporter.everyone, lambda: one.share, place=one.place
        )
        if one.share.order and self._trained.get(sampler) == now:
            reporter.report(
                "order", reporter.everyone, lambda: Finding("order", _REPEATS), place=one.place
            )
        self._trained[sampler] = now

    def _noting_splits(self, real: Any) -> Any:
        @functools.wraps(real)
        def random_split(dataset: Any, *args: Any, **kwargs: Any) -> Any:
            parts = real(dataset, *args, **kwargs)
            if self._reporter.on:
                self._splits += 1
                split = Split(
                    _digest([_outline(dataset), *map(len, parts)]),
                    _digest([p.indices[:64] for p in parts]),
                )
                self._reporter.report(
                    f"split {self._splits}", self._reporter.everyone, lambda: split
                )
            return parts

        return random_split


def _outline(dataset: Any) -> object:
    """What tells each rank's own shard from one dataset that all have, without reading an item."""
    if isinstance(dataset, torch.utils.data.Subset):
        return list(dataset.indices[:64]), _outline(dataset.dataset)
    parts = getattr(dataset, "tensors", [dataset])
    ends = [part[:1].flatten()[:16].tolist() for part in parts if torch.is_tensor(part)]
    plain = (
        dataset[:8] if type(dataset) in (list, range) and type(dataset[0]) in (int, str) else None
    )
    return len(dataset), ends, plain


def _digest(value: object) -> int:
    return zlib.crc32(repr(value).encode(errors="replace"))
