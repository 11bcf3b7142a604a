"""Makes the parts that follow a rank's collectives and steps, and takes them through a cell.

Only the kernel holds the whole. Every other part is given those that it needs.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from msgspec.structs import replace

from ddpkernel.protocol.execute import Execute
from ddpkernel.protocol.hosts import Descriptors, RankSpec
from ddpkernel.protocol.snapshots import Channel
from ddpkernel.protocol.training import GetTrainingState, MeetAt, Progress, TrainingState
from ddpkernel.rank import frames
from ddpkernel.rank.collectives.board import Board
from ddpkernel.rank.collectives.claims import Claims
from ddpkernel.rank.collectives.groups import Groups
from ddpkernel.rank.collectives.intercept import Intercept
from ddpkernel.rank.collectives.op_log import OpLog
from ddpkernel.rank.collectives.rendezvous import Rendezvous
from ddpkernel.rank.collectives.store_waits import poll_in_python
from ddpkernel.rank.compat import cuda
from ddpkernel.rank.cuda_graphs import CudaGraphs
from ddpkernel.rank.gate import Gate
from ddpkernel.rank.interrupts import Interrupts
from ddpkernel.rank.recovery.halting import Halting
from ddpkernel.rank.recovery.repair import Repair
from ddpkernel.rank.recovery.snapshots import Snapshots
from ddpkernel.rank.state.find import module_names
from ddpkernel.rank.training.state import Training
from ddpkernel.rank.training.steps import Steps

T = TypeVar("T")


class Parts:
    def __init__(
        self,
        spec: RankSpec,
        descriptors: Descriptors,
        interrupts: Interrupts,
        namespace: Mapping[str, Any],
    ) -> None:
        self._spec, self._namespace = spec, namespace
        self.op_log = OpLog(descriptors.last_op)
        self.rendezvous = Rendezvous(spec, descriptors.store, interrupts.give_up_if_halted)
        self.groups = Groups(spec, self.op_log, self.rendezvous)
        if self.groups.device.type != "cpu":
            torch.get_device_module(self.groups.device).set_device(self.groups.device)
        self.health = cuda.Health(self.groups.device)
        self.training = Training(namespace, self._position, self._run_with_deadline)
        board = Board(spec, descriptors.board)
        self.gate = Gate(
            spec, board, self.op_log, self.groups, self.training, interrupts, self.health
        )
        self.steps = Steps(interrupts, self.training.optimizers, self.gate)
        claims = Claims(descriptors.claims)
        self.intercept = Intercept(
            self.groups, self.op_log, self.rendezvous, interrupts, claims, self.gate.arrivals
        )
        self._graphs = CudaGraphs(self.groups, self.intercept, self.steps, self.gate)
        self.snapshots = Snapshots(
            self.op_log,
            self.groups,
            self.intercept.connections,
            self.gate,
            self.steps,
            self.training.optimizers,
            interrupts,
        )
        self.halting = Halting(self.op_log, self.groups, interrupts)
        self.repair = Repair(spec, self.op_log, self.groups, self.rendezvous, self.snapshots)
        self._issued_before = 0
        poll_in_python()

    def begin_cell(self, request: Execute) -> None:
        self.repair.prepare_groups(request.groups_named)
        self.intercept.check = request.check
        self.op_log.errors.clear()
        self.op_log.held_up.clear()
        self._issued_before = self.op_log.issued
        self.training.begin_cell(request.cell_id)
        self.gate.begin_cell(request)
        self.steps.begin(request.token)

    def end_cell(self, finished: bool) -> None:
        if finished:
            self.gate.arrivals.finish_cell()
        self.repair.close_batches()

    def meet_at(self, request: MeetAt) -> Progress:
        progress = self.steps.meet_at(request)
        return replace(
            progress,
            communicated=self.op_log.issued > self._issued_before,
            importing=request.purpose == "stop" and frames.is_importing_a_library(),
        )

    def training_state(self, request: GetTrainingState) -> TrainingState:
        graphs, passed = self._graphs.take_reset(), self.op_log.ran_past()
        if self.health.error():  # nothing on the GPU can be read
            return TrainingState(launch_blocking=os.environ.get("CUDA_LAUNCH_BLOCKING") == "1")
        names = module_names(self._namespace, graphs) if graphs else {}
        return replace(
            self.training.state(request),
            ran_past=passed if request.cell_id == self.training.cell_id else None,
            reset_graphs=tuple(names.get(id(graph), "") for graph in graphs),
        )

    def _run_with_deadline(self, function: Callable[[], T], seconds: float) -> T:
        def on_our_device() -> T:
            cuda.prepare_thread(self.groups.device)
            return function()

        return self.rendezvous.run_abandonable(on_our_device, seconds)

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
