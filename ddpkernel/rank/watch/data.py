"""Observes how data is shared out: by DistributedSampler, and by the functions that split it."""

import functools
import operator
import weakref
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from ddpkernel.protocol.evidence import Finding, Share, Split
from ddpkernel.rank import patches
from ddpkernel.rank.compat import loaders
from ddpkernel.rank.state.find import is_a, is_among, variables
from ddpkernel.rank.watch.observer import observer
from ddpkernel.rank.watch.reporter import Reporter

_REPEATS = (
    "A DistributedSampler shuffles in the same order every epoch. Call sampler.set_epoch(epoch) "
    "before each."
)
_PADS = (
    "A DistributedSampler repeats {} of its {} items so that {} ranks get as many each, and this "
    "evaluation counts those twice. To count each once, give the DataLoader "
    "sampler=range(rank, len(dataset), world_size), and call a DDP model's `.module`."
)


@dataclass
class _Pass:
    indices: Any  # the iterator, which is only asked how many are left
    share: Share
    place: Any
    left: int | None = None  # at the last step


class Data:
    def __init__(self, reporter: Reporter, namespace: Mapping[str, Any]) -> None:
        self._reporter, self._namespace = reporter, namespace
        self.begin()
        patches.wrap("torch.utils.data:DistributedSampler.__iter__", self._noting_passes)
        patches.wrap(
            "torch.utils.data.dataset:random_split",
            self._noting_splits,
            also_under="torch.utils.data",
        )
        patches.wrap_on_import(
            "datasets.arrow_dataset:Dataset.train_test_split", self._noting_splits
        )
        patches.wrap_on_import("sklearn.model_selection:train_test_split", self._noting_splits)

    def begin(self) -> None:
        self._passes: dict[Any, _Pass] = {}  # by sampler, until training is seen to draw from it
        self._trained: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        self._shares = self._splits = 0

    def forget_orders(self) -> None:
        """Training that starts over may well repeat one."""
        self._trained.clear()

    def _noting_passes(self, real: Any) -> Any:
        @functools.wraps(real)
        def __iter__(sampler: Any) -> Any:
            indices = real(sampler)
            if self._reporter.on:
                self._note_pass(sampler, indices)
            return indices

        return __iter__

    @observer
    def _note_pass(self, sampler: Any, indices: Any) -> None:
        order = (int(sampler.seed), int(sampler.epoch)) if sampler.shuffle else None
        length, replicas = len(sampler.dataset), int(sampler.num_replicas)
        if (repeated := int(sampler.total_size) - length) > 0 and self._is_evaluating():
            finding = Finding("padding", _PADS.format(repeated, length, replicas))
            self._reporter.report("padding", self._reporter.everyone, lambda: finding)
        if len(self._passes) < 16:
            share = Share(length, replicas, int(sampler.rank), order)
            self._passes[sampler] = _Pass(indices, share, self._reporter.place())

    def _is_evaluating(self) -> bool:
        models = [m for m in variables(self._namespace).values() if is_a(m, torch.nn.Module)]
        trained = [m for m in models if any(p.requires_grad for p in m.parameters())]
        inner = {id(part) for model in trained for part in model.modules() if part is not model}
        modes = [model.training for model in trained if id(model) not in inner]
        return not torch.is_grad_enabled() or (bool(modes) and not any(modes))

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
        def split(*args: Any, **kwargs: Any) -> Any:
            parts = real(*args, **kwargs)
            if self._reporter.on:
                self._note_split(
                    real.__module__.partition(".")[0], (*args, *kwargs.values())[0], parts
                )
            return parts

        return split

    @observer
    def _note_split(self, library: str, dataset: Any, parts: Any) -> None:
        self._splits += 1
        parts = list(parts.values() if library == "datasets" else parts)
        whole = _digest([_outline(dataset), *map(len, parts)])
        split = Split(whole, _digest([*map(_outline, parts)]), library)
        self._reporter.report(f"split {self._splits}", self._reporter.everyone, lambda: split)


def _outline(dataset: Any) -> object:
    """What tells each rank's own shard from one dataset that all have, without loading an item."""
    if isinstance(dataset, torch.utils.data.Subset):
        return list(dataset.indices[:64]), _outline(dataset.dataset)
    if is_among(type(dataset), "datasets.Dataset"):
        return len(dataset), loaders.first_rows(dataset)
    if type(dataset) in (list, range, numpy.ndarray) or is_among(type(dataset), "pandas.NDFrame"):
        head = dataset[:8]
        is_plain = type(head) is not list or all(type(one) in (int, float, str) for one in head)
        return len(dataset), head if is_plain else None
    tensors = vars(dataset).get("tensors") if hasattr(dataset, "__dict__") else None
    dense = (t for t in tensors or [dataset] if torch.is_tensor(t) and t.layout is torch.strided)
    return len(dataset), [tensor[:8].flatten()[:64].tolist() for tensor in dense]


def _digest(value: object) -> int:
    return zlib.crc32(repr(value).encode(errors="replace"))
