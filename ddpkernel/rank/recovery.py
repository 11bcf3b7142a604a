"""A rank's place in torch.distributed: watching it, releasing it and repairing it."""

import contextlib
import itertools
import threading
import time
from collections.abc import Mapping
from types import TracebackType
from typing import Any

import torch

from ddpkernel.protocol.execute import Execute
from ddpkernel.protocol.hosts import RankSpec
from ddpkernel.protocol.repair import RankState, Repair, default_group_key
from ddpkernel.protocol.snapshots import Channel, Snapshot
from ddpkernel.rank import frames
from ddpkernel.rank.collectives.default_group import DefaultGroup
from ddpkernel.rank.collectives.groups import Groups
from ddpkernel.rank.collectives.intercept import Intercept
from ddpkernel.rank.collectives.op_log import OpLog, OpRecord
from ddpkernel.rank.collectives.rendezvous import Rendezvous
from ddpkernel.rank.compat import c10d, cuda
from ddpkernel.rank.interrupts import Interrupts
from ddpkernel.rank.training.ddp import Replicas
from ddpkernel.rank.training.fsdp import Sharded
from ddpkernel.rank.training.schedulers import Schedules, read_scalers

# Long enough for a rank that is not blocked to leave the cell, and be spared an abort.
_RELEASE_SECONDS = 0.02
# Aborting NCCL spoils what queued kernels compute, so a stream that is moving is left to finish.
_STALLED_SECONDS = 0.4


class RankRecovery:
    def __init__(self, spec: RankSpec, last_op_fd: int, interrupts: Interrupts) -> None:
        self._spec, self._interrupts = spec, interrupts
        self.op_log = OpLog(last_op_fd)
        self.rendezvous = Rendezvous(spec, interrupts.give_up_if_halted)
        self.groups = Groups(spec, self.op_log, self.rendezvous)
        self.intercept = Intercept(self.groups, self.op_log, self.rendezvous, interrupts)
        self._default = DefaultGroup(spec, self.groups)
        self.replicas, self.sharded = Replicas(self._position), Sharded()
        self._schedules = Schedules()
        self._last_cell = ""  # its token
        self._serials = itertools.count(1)
        if self.groups.device.type == "cuda":
            torch.cuda.set_device(self.groups.device)

    def begin_cell(self, request: Execute, namespace: Mapping[str, Any]) -> None:
        self._prepare_groups(request.groups_named)
        self.intercept.check = request.check
        self._last_cell = request.token
        self.replicas.begin_cell()
        self.sharded.begin_cell()
        self._schedules.begin_cell(namespace)

    def note_failure(self, traceback: TracebackType | None) -> None:
        self.replicas.note_failure(traceback)
        self.sharded.note_failure(traceback)

    def _prepare_groups(self, groups_named: int) -> None:
        self._default.restore()
        # Torch names groups by a counter, which a cell on some ranks leaves uneven.
        c10d.set_groups_named(max(groups_named, c10d.groups_named()))

    def snapshot(self, deep: bool = False) -> Snapshot:
        on_main = threading.current_thread() is threading.main_thread()
        if not on_main:
            cuda.prepare_thread(self.groups.device)
        # Threads before counts: one that ends in between has then been seen, or its ops have.
        serial, threads = next(self._serials), frames.user_threads(self.op_log.communicators)
        issued, summaries = self.op_log.issued, self.op_log.summaries(deep)
        pending = [
            op for summary in summaries for op in summary.ops if not (op.done or op.background)
        ]
        asleep = bool(pending) and not (on_main or any(op.blocking for op in pending))
        return Snapshot(
            serial=serial,
            summaries=summaries,
            groups=self.groups.describe(),
            threads=threads,
            asleep=asleep and frames.main_asleep_in_torch() and self.op_log.issued == issued,
            where=None if on_main else frames.site_of(frames.cell_frame(frames.main_frame())),
            groups_named=c10d.groups_named(),
            issued=issued,
        )

    def halt(self, token: str) -> None:
        """Arms the interrupt first: a released NCCL call returns garbage rather than raising."""
        if self._interrupts.halt(token):
            frames.start_service_thread("release", lambda: self._release(token))

    def _release(self, token: str) -> None:
        cuda.prepare_thread(self.groups.device)
        while True:
            time.sleep(_RELEASE_SECONDS)
            self._stalled_on_nccl(blocking_only=False)
            with self.groups.lock, contextlib.suppress(RuntimeError):  # repairing will report it
                if self._interrupts.token != token:
                    return
                self._interrupts.signal_again_if_deferred()
                self.groups.abort_waiting()

    def _stalled_on_nccl(self, blocking_only: bool) -> OpRecord | None:
        """Waits until all operations have finished, or one has made no way for a while."""
        watched, since = None, 0.0
        while oldest := self.op_log.oldest_on_nccl(blocking_only):
            if oldest is not watched:
                watched, since = oldest, time.monotonic()
            elif time.monotonic() - since > _STALLED_SECONDS:
                return oldest
            time.sleep(0.005)
        return None

    def end_cell(self) -> None:
        """Torch leaves a batch open on an exception, then quietly skips later collectives."""
        c10d.drop_open_batches()
        for group in self.groups.live():
            if group.batch is not None:
                with contextlib.suppress(RuntimeError):
                    self.groups.abort([group])  # first, since closing the batch may wait
                    c10d.close_batch(group.handle(), self.groups.device)
                group.batch = None

    def get_state(self, namespace: Mapping[str, Any], cell: str) -> RankState:
        """NCCL can be stuck with every count in step, as when both sides send first."""
        if stalled := self._stalled_on_nccl(blocking_only=True):
            self.groups.fault(stalled.log.channel.group)
        return self.rank_state(namespace, cell)

    def rank_state(
        self, namespace: Mapping[str, Any], cell: str = "", checksums: bool = False
    ) -> RankState:
        in_cell = cell == self._last_cell  # or this rank sat it out
        with self.groups.lock:  # an abort may still be under way
            replicas = self.replicas.rank_state(namespace, in_cell, checksums)
            shards = self.sharded.rank_state(namespace, in_cell)
            schedules = self._schedules.rank_state(namespace, in_cell)
            scalers = read_scalers(namespace) if checksums else {}
            return RankState(self.snapshot(), replicas, shards, schedules, scalers)

    def repair(self, request: Repair) -> None:
        self.rendezvous.enter(request.epoch)
        rebuild = list(request.rebuild)
        if (
            self.groups.default is None
            and (default := default_group_key(self._spec.world_size)) in rebuild
        ):
            rebuild.remove(default)
            self._default.join()
        self._default.restore()  # torch can't make a subgroup without it
        self.groups.repair(rebuild, request.discard, request.disable)
        self._prepare_groups(request.groups_named)
        self.replicas.reset(request.reset)
        self.sharded.reset(request.reset)

    def _position(self, handle: Any) -> tuple[str, str]:
        group = self.groups.by_handle.get(id(handle))
        if group is None:
            return "", f"rank {self._spec.rank}"
        logs = [
            self.op_log.channel_logs.get(Channel(group.key, group.members, None, d))
            for d in ("", "cuda")
        ]
        count = sum(log.entries[-1].seq for log in logs if log and log.entries)
        return group.key, f"{self.rendezvous.epoch}:{count}"
