"""The rows of a save's pickler for libraries' objects, whose own pickles fail or lose state."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from ddpkernel.rank.compat import c10d, ddp, modules
from ddpkernel.rank.state import constructors
from ddpkernel.rank.state.data_reducers import DataPickler
from ddpkernel.rank.state.find import is_among
from ddpkernel.rank.state.pickling import Reducer
from ddpkernel.rank.state.reducers import LOADER

REBUILT_KINDS = (
    "torch.ProcessGroup",
    "torch.DeviceMesh",
    "torch.ZeroRedundancyOptimizer",
    "torch._PipelineSchedule",
    "torch._PipelineStageBase",
)
_SHARDED_KINDS = ("torch.FullyShardedDataParallel", "torch.FSDPModule")


class VariablePickler(DataPickler):
    def reducers(self, kind: type) -> Iterator[tuple[bool, Reducer]]:
        is_tied = is_among(kind, *REBUILT_KINDS, *_SHARDED_KINDS) and kind is not dist.ProcessGroup
        yield is_tied, self._not_found
        yield issubclass(kind, DistributedDataParallel), self._reduce_replica
        yield issubclass(kind, torch.amp.GradScaler), self._reduce_scaler
        yield issubclass(kind, DataLoader), self._reduce_loader
        shares = is_among(kind, "accelerate.BatchSamplerShard", "accelerate.IterableDatasetShard")
        yield shares or issubclass(kind, DistributedSampler), self._reduce_sampler
        yield isinstance(getattr(kind, "_shared_state", None), dict), self._reduce_shared_state
        # Their own pickles are for spawning workers, and leave out the trainer or the wrapping.
        chooses = ("lightning.LightningModule", "pytorch_lightning.LightningModule")
        yield is_among(kind, *chooses, "accelerate.AcceleratedOptimizer"), _whole
        yield is_among(kind, "accelerate.ConvertOutputsToFp32"), _whole  # which refuses to pickle
        yield issubclass(kind, torch.nn.Module), self._reduce_module
        yield issubclass(kind, logging.Logger), self._reduce_logger
        yield is_among(kind, "tqdm.tqdm"), self._reduce_bar
        yield is_among(kind, "torch.SummaryWriter"), self._reduce_summary_writer
        yield from super().reducers(kind)

    def _not_found(self, value: Any) -> Any:
        """What is rebuilt is referred to by its path. So this one has none."""
        return self._hole(value, f"a {type(value).__name__} that lies too deep to be rebuilt")

    def reduce_group(self, group: Any) -> Any:
        if group is self._shared.default_group or group is c10d.default_group():
            return constructors.default_group, ()
        return self._hole(group, "a process group that is in no variable")

    def _reduce_module(self, module: Any) -> Any:
        if modules.is_compiled_in_place(module):
            self.remarks["it has to be compiled again"] = None
        return self.reduce_parametrized(module)

    def _reduce_replica(self, model: Any) -> Any:
        state = (LOADER, ddp.state_without_reducer(model), self._shared.describe_replica(model))
        return object.__new__, (type(model),), state, None, None, constructors.set_replica

    def reduce_optimizer(self, optimizer: Any) -> Any:
        reduced = super().reduce_optimizer(optimizer)
        if reduced[0] is object.__new__ and self._shared.is_filled_later(optimizer):
            state = reduced[2]["state"] = optimizer.state.copy()
            for key in [key for key in state if id(key) in self._shared.filled_later]:
                del state[key]
        return reduced

    def _reduce_scaler(self, scaler: Any) -> Any:
        return _whole(scaler, modules.between_steps(scaler))

    def _reduce_loader(self, loader: Any) -> Any:
        state = dict(vars(loader))
        if state.get("_iterator") is not None:
            state["_iterator"] = None
            if state.get("persistent_workers"):
                self.remarks["its persistent workers start afresh, with other seeds"] = None
            elif hasattr(loader, "state_dict"):  # torchdata's, which goes on from there
                state["next_iter_state"] = loader.state_dict()
        return _whole(loader, state)

    def _reduce_sampler(self, sampler: Any) -> Any:
        state = (LOADER, dict(vars(sampler)))
        return object.__new__, (type(sampler),), state, None, None, constructors.set_sampler

    def _reduce_shared_state(self, instance: Any) -> Any:
        if vars(instance) is not type(instance)._shared_state:
            return self.reduce_other(instance)
        state, made = (LOADER, dict(vars(instance))), (type(instance),)
        return constructors.shared_state, made, state, None, None, constructors.set_shared_state

    def _reduce_logger(self, logger: logging.Logger) -> Any:
        handlers = list(filter(constructors.is_plain_handler, logger.handlers))
        state = (LOADER, logger.level, logger.propagate, handlers)
        made = () if logger is logging.root else (logger.name,)
        return logging.getLogger, made, state, None, None, constructors.set_logger

    def _reduce_bar(self, bar: Any) -> Any:
        """It comes back as a closed one, which counts nothing and still gives its items."""
        shown = ("fp", "sp", "container", "_ema_dn", "_ema_dt", "_ema_miniters", "disp")
        return _whole(
            bar, {k: v for k, v in vars(bar).items() if k not in shown} | {"disable": True}
        )

    def _reduce_summary_writer(self, writer: Any) -> Any:
        """As a closed one, which begins a new file of events when it is next used."""
        return _whole(writer, {**vars(writer), "file_writer": None, "all_writers": None})


def _whole(instance: Any, state: dict[str, Any] | None = None) -> Any:
    state = dict(vars(instance)) if state is None else state
    if hasattr(state.get("step"), "_wrapped_by_lr_sched"):
        state["step"] = constructors.NotedStep(instance)
    return object.__new__, (type(instance),), state, None, None, constructors.set_attributes
