"""Takes snapshots of this rank's collectives, aborts them, and repairs its groups and models.

One failure, as a rank sees it (front/supervise/supervisor.py has the front's side):

    Execute           main thread     the cell runs, and the intercept logs each operation
    GetSnapshot       control thread  repeated, while the front looks for a verdict
    MeetAt            control thread  a rank that trains stops at a whole step (training/steps.py)
    Halt              control thread  arms the interrupt, then starts the release thread
                      release thread  aborts the groups that the cell waits on, until it ends
    CheckGroups       main thread     the last snapshot, from which the front plans
    RepairGroups      main thread     gives each broken group a substitute
    GetTrainingState  main thread     each model's state, from which the front plans again
    ResetModels       main thread     discards half-done steps

Invariants:

- The control thread never waits for the main one, so a blocked rank still answers.
- The interrupt is armed before any abort. An aborted NCCL call returns garbage and no error, and
  the user's code must not get to use that.
- An abort holds `Groups.lock`, and checks the token under it, so a late one can't hit a new group.
- Repairing groups touches no object of the user's, so no broken model can keep them broken.
- Every wait in a repair can be halted. What can't be, runs on a thread that can be left behind.
"""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from msgspec.structs import replace

from ddpkernel.protocol.execute import Execute
from ddpkernel.protocol.hosts import Descriptors, RankSpec
from ddpkernel.protocol.repair import DropChannels, RepairGroups, default_group_key
from ddpkernel.protocol.snapshots import Channel, Snapshot, as_range, with_members
from ddpkernel.protocol.training import GetTrainingState, MeetAt, Progress, TrainingState
from ddpkernel.rank import frames
from ddpkernel.rank.blockers import Blockers
from ddpkernel.rank.collectives.board import Board
from ddpkernel.rank.collectives.claims import Claims
from ddpkernel.rank.collectives.default_group import DefaultGroup
from ddpkernel.rank.collectives.groups import Groups
from ddpkernel.rank.collectives.intercept import Intercept
from ddpkernel.rank.collectives.op_log import OpLog, OpRecord
from ddpkernel.rank.collectives.rendezvous import Rendezvous
from ddpkernel.rank.collectives.store_waits import poll_in_python
from ddpkernel.rank.compat import c10d, cuda
from ddpkernel.rank.cuda_graphs import CudaGraphs
from ddpkernel.rank.gate import Gate
from ddpkernel.rank.interrupts import Interrupts
from ddpkernel.rank.state.find import module_names
from ddpkernel.rank.training.state import Training
from ddpkernel.rank.training.steps import Steps

T = TypeVar("T")

# Long enough for a rank that is not blocked to leave the cell, and be spared an abort.
_RELEASE_SECONDS = 0.02
# Aborting NCCL spoils what queued kernels compute, so a stream that is moving is left to finish.
_STALLED_SECONDS = 0.4


class RankRecovery:
    def __init__(
        self,
        spec: RankSpec,
        descriptors: Descriptors,
        interrupts: Interrupts,
        namespace: Mapping[str, Any],
    ) -> None:
        self._spec, self._interrupts, self._namespace = spec, interrupts, namespace
        self.op_log = OpLog(descriptors.last_op)
        self.rendezvous = Rendezvous(spec, descriptors.store, interrupts.give_up_if_halted)
        self.groups = Groups(spec, self.op_log, self.rendezvous)
        if self.groups.device.type != "cpu":
            torch.get_device_module(self.groups.device).set_device(self.groups.device)
        self.health = cuda.Health(self.groups.device)
        self.training = Training(namespace, self._position, self._run_with_deadline)
        self._board = Board(spec, descriptors.board)
        self.gate = Gate(
            spec, self._board, self.op_log, self.groups, self.training, interrupts, self.health
        )
        self.steps = Steps(interrupts, self.training.optimizers, self.gate)
        claims = Claims(descriptors.claims)
        self.intercept = Intercept(
            self.groups, self.op_log, self.rendezvous, interrupts, claims, self.gate.arrivals
        )
        self._graphs = CudaGraphs(self.groups, self.intercept, self.steps, self.gate)
        self.blockers = Blockers()
        self._default = DefaultGroup(spec, self.groups)
        self._issued_before = 0
        poll_in_python()
        self._serials = itertools.count(1)

    def begin_cell(self, request: Execute) -> None:
        self._prepare_groups(request.groups_named)
        self.intercept.check = request.check
        self.op_log.errors.clear()
        self.op_log.held_up.clear()
        self._issued_before = self.op_log.issued
        self.training.begin_cell(request.mark)
        self.gate.begin_cell(request)
        self.steps.begin(request.token)

    def meet_at(self, request: MeetAt) -> Progress:
        progress = self.steps.meet_at(request)
        return replace(progress, communicated=self.op_log.issued > self._issued_before)

    def _prepare_groups(self, groups_named: int) -> None:
        self._default.restore()
        # Torch names groups by a counter, which a cell on some ranks leaves uneven.
        c10d.set_groups_named(max(groups_named, c10d.groups_named()))

    @frames.looks_at_main_thread
    def snapshot(self, deep: bool = False) -> Snapshot:
        on_main = threading.current_thread() is threading.main_thread()
        if not on_main:
            cuda.prepare_thread(self.groups.device)
        # Threads before counts: one that ends in between has then been seen, or its ops have.
        serial, threads = next(self._serials), frames.user_threads(self.op_log.communicators)
        waiting, arrivals = self.op_log.waiting, self.gate.arrivals
        issued, (generation, summaries) = self.op_log.issued, self.op_log.summaries(deep)
        pending = [op for s in summaries for op in s.ops if not (op.done or op.background)]
        unexplained = pending and not (on_main or any(op.blocking for op in pending))
        top = frames.main_asleep_in_torch() if unexplained else None
        asleep = top is not None and self.op_log.issued == issued
        certain = (
            top is not None
            and c10d.waits_only_for_collectives(top, any(op.backward for op in pending))
            and not frames.native_thread_runs_python()
        )
        if gpu_error := self.health.error():
            self._board.withdraw()
        snapshot = Snapshot(
            serial=serial,
            summaries=summaries,
            groups=self.groups.describe(),
            threads=threads,
            asleep=asleep and certain,
            maybe_waiting=asleep and not certain,
            where=None if on_main else frames.site_of(frames.cell_frame(frames.main_frame())),
            groups_named=c10d.groups_named(),
            issued=issued,
            generation=generation,
            blocker=None if on_main else self.blockers.lasting(),
            step=self.training.optimizers.last_step,
            per_second=0.0 if on_main else self.steps.recent_rate(),
            training=not on_main and self._interrupts.token is not None and self.steps.begun > 0,
            meeting=waiting.meeting() if waiting else None,
            positions=arrivals.positions | self.intercept.connections.positions(),
            finished=arrivals.finished,
            held_up_at=next((entry.serial for entry in self.op_log.held_up), None),
            gpu_error=gpu_error,
        )
        return with_members(snapshot, as_range)

    def drop_channels(self, request: DropChannels) -> Snapshot:
        self.op_log.drop(request)
        return self.snapshot()

    def halt(self, token: str) -> None:
        """Interrupts that request, and releases it from any collective."""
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

    def end_cell(self, finished: bool) -> None:
        if finished:
            self.gate.arrivals.finish_cell()
        # Torch leaves a batch open on an exception, then quietly skips later collectives.
        c10d.drop_open_batches()
        for group in self.groups.live():
            if group.batch is not None:
                group.batch, group.faulted = None, True
                with contextlib.suppress(RuntimeError):
                    c10d.close_batch(group.handle(), self.groups.device)

    def check_groups(self) -> Snapshot:
        # NCCL can be stuck with every count in step, as when both sides send first.
        if stalled := self._stalled_on_nccl(blocking_only=True):
            self.groups.fault(stalled.log.channel.group)
        with self.groups.lock:  # an abort may still be under way
            return self.snapshot()

    def repair_groups(self, request: RepairGroups) -> Snapshot:
        self.rendezvous.enter(request.epoch)
        self.op_log.generation = request.generation
        rebuild, default = list(request.rebuild), default_group_key(self._spec.world_size)
        if self.groups.default is None and default in rebuild:
            rebuild.remove(default)
            self._default.join()
        self._default.restore()  # torch can't make a subgroup without it
        self.groups.repair(rebuild, request.discard, request.disable)
        self._prepare_groups(request.groups_named)
        return self.snapshot()

    def training_state(self, request: GetTrainingState) -> TrainingState:
        graphs, passed = self._graphs.take_reset(), self.op_log.ran_past()
        if self.health.error():  # nothing on the GPU can be read
            return TrainingState(launch_blocking=os.environ.get("CUDA_LAUNCH_BLOCKING") == "1")
        names = module_names(self._namespace, graphs) if graphs else {}
        return replace(
            self.training.state(request),
            ran_past=passed if request.mark == self.training.mark else None,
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
