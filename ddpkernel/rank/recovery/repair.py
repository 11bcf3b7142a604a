"""Readies this rank's groups for a cell, and repairs them after it."""

import contextlib

from ddpkernel.protocol.hosts import RankSpec
from ddpkernel.protocol.repair import RepairGroups, default_group_key
from ddpkernel.protocol.snapshots import Snapshot
from ddpkernel.rank.collectives.default_group import DefaultGroup
from ddpkernel.rank.collectives.groups import Groups
from ddpkernel.rank.collectives.op_log import OpLog
from ddpkernel.rank.collectives.rendezvous import Rendezvous
from ddpkernel.rank.compat import c10d
from ddpkernel.rank.recovery.halting import stalled_on_nccl
from ddpkernel.rank.recovery.snapshots import Snapshots


class Repair:
    def __init__(
        self,
        spec: RankSpec,
        op_log: OpLog,
        groups: Groups,
        rendezvous: Rendezvous,
        snapshots: Snapshots,
    ) -> None:
        self._spec, self._op_log, self._groups = spec, op_log, groups
        self._rendezvous, self._snapshots = rendezvous, snapshots
        self._default = DefaultGroup(spec, groups)

    def prepare_groups(self, groups_named: int) -> None:
        self._default.restore()
        # Torch names groups by a counter, which a cell on some ranks leaves uneven.
        c10d.set_groups_named(max(groups_named, c10d.groups_named()))

    def close_batches(self) -> None:
        # Torch leaves a batch open on an exception, then quietly skips later collectives.
        c10d.drop_open_batches()
        for group in self._groups.live():
            if group.batch is not None:
                group.batch, group.faulted = None, True
                with contextlib.suppress(RuntimeError):
                    c10d.close_batch(group.handle(), self._groups.device)

    def check_groups(self) -> Snapshot:
        # NCCL can be stuck with every count in step, as when both sides send first.
        if stalled := stalled_on_nccl(self._op_log, blocking_only=True):
            self._groups.fault(stalled.log.channel.group)
        with self._groups.lock:  # an abort may still be under way
            return self._snapshots.take()

    def repair_groups(self, request: RepairGroups) -> Snapshot:
        self._rendezvous.enter(request.epoch)
        self._op_log.generation = request.generation
        rebuild, default = list(request.rebuild), default_group_key(self._spec.world_size)
        if self._groups.default is None and default in rebuild:
            rebuild.remove(default)
            self._default.join()
        self._default.restore()  # torch can't make a subgroup without it
        self._groups.repair(rebuild, request.discard, request.disable)
        self.prepare_groups(request.groups_named)
        return self._snapshots.take()
