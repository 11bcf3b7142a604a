"""The private names of torch's and accelerate's data loaders that the kernel uses."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, dataloader
from torch.utils.data._utils import signal_handling

from ddpkernel.rank import frames, patches

_ITERATORS = "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__"
_STARTS_WORKERS = dataloader._MultiProcessingDataLoaderIter.__init__.__code__


def outlast_interrupts() -> None:
    def in_child() -> None:
        # A rank that is slow to stop is signalled with its children, and its loop needs these.
        if any(f.f_code is _STARTS_WORKERS for f in frames.walk(sys._getframe())):
            signal.signal(signal.SIGINT, lambda *_: None)

    def wrapper(real: Any) -> Any:
        def set_worker_pids(address: int, pids: Any) -> None:
            # An iterator whose end was interrupted stays listed, and would block this one.
            with contextlib.suppress(ValueError):
                signal_handling._remove_worker_pids(address)  # type: ignore[attr-defined]
            real(address, pids)

        return set_worker_pids

    os.register_at_fork(after_in_child=in_child)
    patches.wrap("torch.utils.data._utils.signal_handling:_set_worker_pids", wrapper)


def _inner(loader: Any) -> Any:
    """Accelerate's wraps another."""
    return vars(loader).get("base_dataloader", loader)


def _is_accelerates(loader: Any) -> bool:
    return "gradient_state" in vars(loader)


def is_loader(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, DataLoader) or kind.__module__ == "accelerate.data_loader"


def _samplers(loader: Any) -> Iterator[Any]:
    pending = [_inner(loader)]
    while pending:
        own = getattr(pending.pop(), "__dict__", {})
        found = [own[name] for name in ("sampler", "batch_sampler") if own.get(name) is not None]
        pending += found
        yield from found


def is_indexed(value: Any) -> bool:
    """Whether it loads by index, in an order that is settled at its first batch."""
    if not is_loader(value) or isinstance(_inner(value).dataset, IterableDataset):
        return False
    homes = (type(one).__module__ for one in (value, *_samplers(value)))
    return all(home.startswith(("torch", "accelerate.", "builtins")) for home in homes)


def lookahead(loader: Any) -> int:
    return int(_is_accelerates(loader))


def has_started_workers(loader: Any) -> bool:
    own = vars(_inner(loader))
    return bool(own.get("persistent_workers") and own.get("_iterator") is not None)


def start_over(loader: Any, had_workers: bool) -> None:
    """So that iterating over it draws the random numbers that it drew before."""
    own = vars(inner := _inner(loader))
    own["_iterator"] = None  # its workers hold the dataset as it was
    if "next_iter_state" in own:  # torchdata's
        own["next_iter_state"] = None
    if had_workers:
        iter(inner)
    if _is_accelerates(loader):
        set_flags(loader, (False, -1, False))


def flags_of(loader: Any) -> Any:
    """What a draw from accelerate's loader tells the Accelerator."""
    if not _is_accelerates(loader):
        return None
    is_active = loader.gradient_state.active_dataloader is loader
    return loader.end_of_dataloader, loader.remainder, is_active


def set_flags(loader: Any, flags: Any) -> None:
    if flags is not None:
        loader.end_of_dataloader, loader.remainder, is_active = flags
        others = [one for one in loader.gradient_state.dataloader_references if one is not loader]
        loader.gradient_state.dataloader_references = others + [loader] * is_active


def first_rows(dataset: Any) -> Any:
    """Of a `datasets.Dataset`, as they are stored, so that nothing is decoded or transformed."""
    order = dataset._indices and dataset._indices.column(0)[:64].to_pylist()
    return order, repr(dataset.data.slice(0, 2).to_pydict())[:1000]


def batch_size(loader: Any) -> Any:
    return vars(_inner(loader)).get("batch_size")


def epoch_of(loader: Any) -> int | None:
    return next((one.epoch for one in _samplers(loader) if hasattr(one, "epoch")), None)


def set_epoch(loader: Any, epoch: int | None) -> None:
    for sampler in _samplers(loader) if epoch is not None else ():
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)


@contextlib.contextmanager
def passing_over(is_needless: Callable[[], bool], may_fail: Callable[[], bool]) -> Iterator[None]:
    """Meanwhile, a loader gives its last batch again for one that is needless or fails."""
    last: dict[int, Any] = {}

    def wrapper(real: Any) -> Any:
        def __next__(self: Any) -> Any:
            by_index = not isinstance(self._dataset, IterableDataset)
            # Workers have to load it, since each draws its random numbers in turn.
            if id(self) in last and is_needless() and type(self).__name__.startswith("_Single"):
                self._next_index()
                self._num_yielded += 1
                return last[id(self)]
            try:
                last[id(self)] = real(self)
            except Exception as error:
                if isinstance(error, StopIteration) or not (by_index and may_fail()):
                    raise
            return last.get(id(self))

        return __next__

    with patches.for_a_while(_ITERATORS, wrapper):
        yield
