"""Sees one job through: observes events, and carries out the actions of the state machine.

One failure, as the front sees it (rank/recovery/__init__.py has a rank's side):

1. The job's ranks run. A Poller takes their snapshots, and confirms any verdict with a second look.
2. A rank raises or dies, a verdict is reached, or the user interrupts. Ranks that train are
   brought to one whole step (stop_at_step.py), and then every busy rank gets a Halt.
3. One that is slow to stop gets SIGINT from its agent, is named, and is killed only on request.
4. Once all are back, repair.py replaces the dead, repairs the groups, and then resets the models.
5. A rank that fails or dies in that sends it back to step 2, a few times at most.

Invariants:

- All of this runs on the front's event loop. Whatever changes a rank sets `cluster.changed`, and
  every wait is for that or for a deadline.
- Events are read from the present state, never queued, so none can be missed or go stale.
- recovery/state_machine.py makes every decision. Each phase but RUNNING has a deadline, unless it
  waits for the user, or lets ranks keep going.
- A repair that is given up leaves `cluster.unfinished`. Cells still run, and each tries it again.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ddpkernel.cluster.cluster import Cluster
from ddpkernel.cluster.rank_handle import RankHandle
from ddpkernel.front.supervise.job import Job
from ddpkernel.front.supervise.polling import Poller
from ddpkernel.front.supervise.repair import gather_evidence, record_deaths, repair
from ddpkernel.front.supervise.stop_at_step import StopAtStep
from ddpkernel.protocol.errors import KernelError
from ddpkernel.protocol.incidents import Incident, Partition
from ddpkernel.protocol.ranksets import name_ranks
from ddpkernel.protocol.repair import Halt
from ddpkernel.protocol.snapshots import STEP
from ddpkernel.protocol.training import StepWithout
from ddpkernel.protocol.verdicts import Mismatch
from ddpkernel.recovery.diagnosis import diagnose
from ddpkernel.recovery.state_machine import REPAIR_TRIES, TABLE, Action, Event, Phase, deadline
from ddpkernel.render import notes
from ddpkernel.render.sources import Sources

_STALLED_SECONDS = 1.0
# At a step, for a rank that may have skipped it and now waits for a file, or in a store.
_PEER_SECONDS = 30.0


@dataclass
class UserHooks:
    """The user's side of a running cell."""

    note: Callable[[str], None]
    take_interrupt: Callable[[], bool]
    sources: Sources
    attended: bool
    paused: Callable[[], set[int]]  # the ranks that are stopped in a debugger
    release: Callable[[], None]  # called when they are halted


class Supervisor:
    def __init__(self, cluster: Cluster, job: Job, user: UserHooks, keep_going: bool) -> None:
        self._cluster, self._job, self._user = cluster, job, user
        self._keep_going = keep_going
        self._incident = Incident(failures=job.failures, survived=job.survived)
        self._poller = Poller(cluster, job.activity, drops=not job.check)
        self._phase = Phase.RUNNING
        self._deadline: float | None = None
        self._token = job.token
        self._repairing: asyncio.Future[None] | None = None
        # With nothing new wrong, this is one more try before a cell, which must not wait long.
        self._retrying = bool(cluster.unfinished and not (job.ranks or cluster.dead()))
        self._tries, self._most_tries = 0, 1 if self._retrying else REPAIR_TRIES
        self._repair_error = ""
        self._awaiting_device = False
        self._stopping: StopAtStep | None = None
        self._last_paused = -math.inf
        self._let_go: dict[int, StepWithout] = {}
        job.on_failure = self._poller.hurry

    async def run(self) -> Incident:
        try:
            while TABLE[self._phase]:
                self._cluster.changed.clear()
                event = next(
                    (event for event in self._events() if event in TABLE[self._phase]), None
                )
                if event is None:
                    self._let_steps_go_on()
                    self._user.note(self._note())
                    await self._wait()
                else:
                    self._advance(event)
        finally:
            self._poller.stop()
            self._cancel_stop()
            if self._repairing:
                self._repairing.cancel()
            self._user.note("")
        if self._phase is Phase.BROKEN:
            failure = self._cluster.failure
            self._incident.unrepaired = (
                failure.sentence if failure else self._repair_error or self._stalled()
            )
            self._record()
        self._poller.drop_settled()
        return self._incident

    async def _wait(self) -> None:
        timeout = None if self._deadline is None else max(self._deadline - time.monotonic(), 0)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._cluster.changed.wait(), timeout)

    def _let_steps_go_on(self) -> None:
        """Where a rank's wait for its peers holds up code that runs under torchrun."""
        if self._user.paused():
            self._last_paused = time.monotonic()
        if self._troubled() or not (diagnosis := self._poller.diagnosis):
            return
        unpaused = time.monotonic() - self._last_paused
        for wait in (w for w in diagnosis.meetings if w.op.call.op == STEP and not w.op.done):
            overdue = min(wait.op.age, unpaused) > _PEER_SECONDS and not self._stopping
            request = StepWithout(wait.channel.members, wait.op.seq)
            needless = overdue or wait.rank in diagnosis.in_the_way
            if needless and self._let_go.get(wait.rank) != request:
                self._let_go[wait.rank] = request
                self._cluster.members[wait.rank].post(request)

    def _advance(self, event: Event) -> None:
        first_interrupt = event is Event.INTERRUPT and not self._incident.interrupted
        self._incident.interrupted |= event is Event.INTERRUPT
        if self._phase is Phase.STOPPING_AT_STEP and first_interrupt:
            return  # the kernel began this stop, and only a second interrupt may tear a step
        self._cancel_stop()
        if event is Event.STUCK and self._phase is Phase.RUNNING:
            self._incident.verdict = self._poller.verdict
            self._incident.stalled_by = self._partitions_in_the_way()
            self._incident.activity = self._job.activity()
        if self._phase is Phase.OVERDUE and event in (Event.INTERRUPT, Event.DEADLINE):
            self._most_tries = self._tries  # another try would stall alike
            self._repair_error = (
                "it was interrupted." if event is Event.INTERRUPT else self._stalled()
            )
        if event is Event.FAILURE:
            self._poller.hurry()
        self._phase, action = TABLE[self._phase][event]
        self._start_clock()
        if action is Action.STOP_AT_STEP:
            healthy = event is Event.INTERRUPT and not self._troubled()
            self._stopping = StopAtStep(self._cluster, self._job, self._held_up, healthy)
            self._poller.hurry()
        elif action is Action.HALT:
            self._halt()
        elif action is Action.SIGNAL:
            if event is Event.UNANSWERED:
                self._halt()
            slow = [member for member in self._busy() if member.reachable]
            self._job.signalled.update(member.rank for member in slow)
            self._cluster.interrupt(slow)
        elif action is Action.KILL:
            self._cluster.kill(self._busy())
        elif action is Action.REPAIR:
            self._repair()

    def _cancel_stop(self) -> None:
        if self._stopping:
            self._stopping.task.cancel()
            self._stopping = None

    def _held_up(self) -> set[int]:
        """The ranks that can't get to the end of a step by themselves."""
        diagnosis, members = self._poller.diagnosis, self._cluster.members
        held = self._user.paused() | (diagnosis.stuck if diagnosis else frozenset())
        if self._partitions_in_the_way() or isinstance(self._poller.verdict, Mismatch):
            for member in members:  # their counts are in step, so nothing proves it
                ops = (op for summary in member.snapshot.summaries for op in summary.ops)
                if any(not op.done and op.age > _STALLED_SECONDS for op in ops):
                    held.add(member.rank)
        return held

    def _start_clock(self) -> None:
        seconds = deadline(self._phase, self._keep_going, self._user.attended, self._retrying)
        self._deadline = None if seconds is None else time.monotonic() + seconds

    def _quit(self) -> bool:
        """Quitting pdb on one rank ends the cell on all."""
        quit_ = any(failure.ename == "BdbQuit" for failure in self._job.failures.values())
        return (
            quit_
            and not self._incident.interrupted
            and self._phase in (Phase.RUNNING, Phase.GRACE_PERIOD)
        )

    def _events(self) -> Iterator[Event]:
        """All that hold, the most urgent first."""
        if self._repairing and self._repairing.done():
            yield Event.REPAIR_FAILED if self._repair_error else Event.REPAIRED
        if not self._repairing and not self._busy() and self._job.output_arrived():
            yield from self._all_back()
        if self._user.take_interrupt() or self._quit():
            # A job with no ranks comes before its cell, which must then not run.
            self._incident.interrupted |= not self._job.ranks
            yield Event.INTERRUPT
        if self._stopping and self._stopping.task.done():
            yield Event.UNANSWERED if self._stopping.unanswered else Event.AT_ONE_STEP
        if self._troubled():
            yield Event.FAILURE
        if self._phase in (Phase.RUNNING, Phase.GRACE_PERIOD) and self._user.paused():
            self._start_clock()  # whatever else has happened, the user is not done looking
            return
        if self._stuck():
            if self._job.own_up():
                yield Event.FAILURE
            yield Event.STUCK
        if self._deadline is not None and time.monotonic() >= self._deadline:
            yield Event.DEADLINE

    def _all_back(self) -> Iterator[Event]:
        if self._job.running():  # a reply is in, and about to be read
            return
        if self._tries >= self._most_tries or (self._tries and self._cluster.failure):
            yield Event.EXHAUSTED
        elif self._phase is not Phase.RUNNING or self._troubled():
            yield Event.RETURNED
        else:
            snapshots = self._cluster.snapshots()
            verdict = diagnose(snapshots, self._job.activity()).verdict
            faulted = any(group.faulted for s in snapshots.values() for group in s.groups)
            if (verdict or faulted or self._job.stepped_unevenly) and self._job.own_up():
                yield Event.RETURNED
            elif not self._job.on_device():
                yield (
                    Event.RETURNED
                    if verdict or faulted or self._cluster.healed or self._retrying
                    else Event.CLEAN
                )
            elif not self._awaiting_device:
                self._awaiting_device = True
                self._poller.hurry()

    def _busy(self) -> list[RankHandle]:
        return [member for member in self._cluster.members if member.busy]

    def _troubled(self) -> bool:
        return bool(self._job.failures or self._cluster.dead())

    def _stuck(self) -> bool:
        if self._partitions_in_the_way():
            return True
        verdict, diagnosis = self._poller.verdict, self._poller.diagnosis
        if self._phase is Phase.RUNNING or isinstance(verdict, Mismatch):
            return verdict is not None
        running = self._job.running()
        return bool(running and diagnosis and running <= diagnosis.stuck)

    def _partitions_in_the_way(self) -> tuple[Partition, ...]:
        if not (partitions := self._cluster.partitions()):
            return ()
        summaries = (
            t for snapshot in self._cluster.snapshots().values() for t in snapshot.summaries
        )
        open_ = {t.channel.members for t in summaries if not all(op.done for op in t.ops)}
        return tuple(partition for partition in partitions if any(map(partition.divides, open_)))

    def _halt(self) -> None:
        self._user.release()
        if self._repairing:
            self._repairing.cancel()
            self._repairing = None
        self._job.halted = True
        for member in self._busy():
            if member.reachable:
                member.post(Halt(self._token))

    def _repair(self) -> None:
        self._poller.stop()
        self._tries += 1
        self._token, self._repair_error = f"{self._job.token}-repair-{self._tries}", ""
        self._record()
        self._repairing = asyncio.ensure_future(self._try_repair())
        self._repairing.add_done_callback(lambda _: self._cluster.changed.set())

    def _record(self) -> None:
        self._incident.outran_stop = any(done.outran_stop for done in self._job.results.values())
        self._incident.activity = self._incident.activity or self._job.activity()
        record_deaths(self._cluster, self._incident)

    async def _try_repair(self) -> None:
        try:
            if self._tries == 1:
                await gather_evidence(self._cluster, self._incident)
            await repair(
                self._cluster,
                self._incident,
                self._token,
                self._job.damage(),
            )
        except Exception as error:
            self._repair_error = str(error) if isinstance(error, KernelError) else repr(error)

    def _stalled(self) -> str:
        busy = [member.rank for member in self._busy()]
        return f"{name_ranks(busy)} did not respond." if busy else "it did not end."

    def _note(self) -> str:
        sources, busy = self._user.sources, tuple(member.rank for member in self._busy())
        diagnosis, places = self._poller.diagnosis, self._poller.places
        parts = []
        if fault := self._poller.fault:
            parts.append(f"Deadlocks in this cell can't be found: {fault!r}")
        if self._troubled() and self._phase is not Phase.REPAIRING:
            deaths = {m.rank: m.death for m in self._cluster.dead() if m.death}
            parts.append(notes.early_cause(self._job.failures, deaths, sources))
        if self._phase is Phase.UNRESPONSIVE:
            parts.append(notes.unresponsive(busy, {} if self._tries else places, sources))
        elif self._stopping and (awaited := self._stopping.awaited):
            interrupted, imports = self._incident.interrupted, self._stopping.awaits_only_imports
            parts.append(notes.stopping_at_step(awaited, places, sources, interrupted, imports))
        elif self._phase is Phase.OVERDUE:
            parts.append(notes.repairing(busy))
        elif diagnosis and self._phase in (Phase.RUNNING, Phase.GRACE_PERIOD):
            size, paused = len(self._cluster.members), self._user.paused()
            parts.append(notes.slow(diagnosis.waits, places, paused, size, sources))
            members = (self._cluster.members[rank] for rank in self._job.running())
            blockers = {m.rank: m.snapshot.blocker for m in members if m.snapshot.blocker}
            parts += notes.blocked(blockers, sources)
        return "\n".join(filter(None, parts))
