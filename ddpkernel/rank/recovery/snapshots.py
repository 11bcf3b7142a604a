"""What this rank has issued and what it waits for, at one moment. Any thread may ask."""

import itertools
import threading

from ddpkernel.protocol.repair import DropChannels
from ddpkernel.protocol.snapshots import Snapshot, as_range, with_members
from ddpkernel.rank import frames
from ddpkernel.rank.blockers import Blockers
from ddpkernel.rank.collectives.groups import Groups
from ddpkernel.rank.collectives.nccl_connections import NcclConnections
from ddpkernel.rank.collectives.op_log import OpLog
from ddpkernel.rank.compat import c10d, cuda
from ddpkernel.rank.gate import Gate
from ddpkernel.rank.interrupts import Interrupts
from ddpkernel.rank.training.optimizers import Optimizers
from ddpkernel.rank.training.steps import Steps


class Snapshots:
    def __init__(
        self,
        op_log: OpLog,
        groups: Groups,
        connections: NcclConnections,
        gate: Gate,
        steps: Steps,
        optimizers: Optimizers,
        interrupts: Interrupts,
    ) -> None:
        self._op_log, self._groups, self._connections = op_log, groups, connections
        self._gate, self._steps, self._optimizers = gate, steps, optimizers
        self._interrupts = interrupts
        self.blockers = Blockers()
        self._serials = itertools.count(1)

    @frames.looks_at_main_thread
    def take(self, deep: bool = False) -> Snapshot:
        on_main = threading.current_thread() is threading.main_thread()
        if not on_main:
            cuda.prepare_thread(self._groups.device)
        # Threads before counts: one that ends in between has then been seen, or its ops have.
        serial, threads = next(self._serials), frames.user_threads(self._op_log.communicators)
        waiting, arrivals = self._op_log.waiting, self._gate.arrivals
        issued, (generation, summaries) = self._op_log.issued, self._op_log.summaries(deep)
        pending = [op for s in summaries for op in s.ops if not (op.done or op.background)]
        unexplained = pending and not (on_main or any(op.blocking for op in pending))
        top = frames.main_asleep_in_torch() if unexplained else None
        asleep = top is not None and self._op_log.issued == issued
        certain = (
            top is not None
            and c10d.waits_only_for_collectives(top, any(op.backward for op in pending))
            and not frames.native_thread_runs_python()
        )
        gpu_error = self._gate.withdraw_if_lost()
        snapshot = Snapshot(
            serial=serial,
            summaries=summaries,
            groups=self._groups.describe(),
            threads=threads,
            asleep=asleep and certain,
            maybe_waiting=asleep and not certain,
            where=None if on_main else frames.site_of(frames.cell_frame(frames.main_frame())),
            groups_named=c10d.groups_named(),
            issued=issued,
            generation=generation,
            blocker=None if on_main else self.blockers.lasting(),
            step=self._optimizers.last_step,
            per_second=0.0 if on_main else self._steps.recent_rate(),
            training=not on_main and self._interrupts.token is not None and self._steps.begun > 0,
            meeting=waiting.meeting() if waiting else None,
            positions=arrivals.positions | self._connections.positions(),
            finished=arrivals.finished,
            held_up_at=next((entry.serial for entry in self._op_log.held_up), None),
            gpu_error=gpu_error,
        )
        return with_members(snapshot, as_range)

    def drop_channels(self, request: DropChannels) -> Snapshot:
        self._op_log.drop(request)
        return self.take()
