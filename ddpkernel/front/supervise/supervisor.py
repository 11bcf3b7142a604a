"""Drives the recovery table for one job: observes cues, and carries out the table's actions."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ddpkernel.cluster.cluster import Cluster
from ddpkernel.cluster.member import Member
from ddpkernel.front.supervise.job import Job
from ddpkernel.front.supervise.repair import gather_evidence, record_deaths, repair
from ddpkernel.front.supervise.watch import Watch
from ddpkernel.protocol.errors import KernelError
from ddpkernel.protocol.incidents import Incident, Rift
from ddpkernel.protocol.ranksets import name_ranks
from ddpkernel.protocol.requests import Halt
from ddpkernel.protocol.verdicts import Activity, Mismatch
from ddpkernel.recovery.diagnosis import diagnose
from ddpkernel.recovery.state_machine import MEND_TRIES, TABLE, Action, Cue, Phase, deadline
from ddpkernel.render import notes
from ddpkernel.render.sources import Sources


@dataclass
class Audience:
    """The user's side of a running cell."""

    note: Callable[[str], None]
    take_interrupt: Callable[[], bool]
    sources: Sources
    attended: bool
    paused: Callable[[], set[int]]  # the ranks that are stopped in a debugger
    release: Callable[[], None]  # called when they are halted


class Supervisor:
    def __init__(self, cluster: Cluster, job: Job, audience: Audience, keep_going: bool) -> None:
        self._cluster, self._job, self._audience = cluster, job, audience
        self._keep_going = keep_going
        self._incident = Incident(failures=job.failures, cell=job.token)
        self._watch = Watch(cluster, job.activity)
        self._phase = Phase.RUNNING
        self._deadline: float | None = None
        self._token = job.token
        self._mending: asyncio.Future[None] | None = None
        self._tries = 0
        self._setback = ""
        self._awaiting_device = False
        job.on_failure = self._watch.hurry

    async def run(self) -> Incident:
        try:
            while TABLE[self._phase]:
                self._cluster.changed.clear()
                cue = next((cue for cue in self._cues() if cue in TABLE[self._phase]), None)
                if cue is None:
                    self._audience.note(self._note())
                    await self._wait()
                else:
                    self._advance(cue)
        finally:
            self._watch.stop()
            if self._mending:
                self._mending.cancel()
            self._audience.note("")
        if self._phase is Phase.BROKEN:
            failure = self._cluster.failure
            self._incident.unrepaired = (
                failure.sentence if failure else self._setback or self._stalled()
            )
            self._record()
        return self._incident

    async def _wait(self) -> None:
        timeout = None if self._deadline is None else max(self._deadline - time.monotonic(), 0)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._cluster.changed.wait(), timeout)

    def _advance(self, cue: Cue) -> None:
        self._incident.interrupted |= cue is Cue.INTERRUPT
        if cue is Cue.STUCK and self._phase is Phase.RUNNING:
            self._incident.verdict = self._watch.verdict
            self._incident.stalled_by = self._rifts_in_the_way()
            self._incident.activity = self._job.activity()
        if cue is Cue.FAILURE:
            self._watch.hurry()
        self._phase, action = TABLE[self._phase][cue]
        self._start_clock()
        if action is Action.HALT:
            self._halt()
        elif action is Action.SIGNAL:
            slow = [member for member in self._busy() if member.reachable]
            self._job.signalled.update(member.rank for member in slow)
            self._cluster.interrupt(slow)
        elif action is Action.KILL:
            self._cluster.kill(self._busy())
        elif action is Action.MEND:
            self._mend()

    def _start_clock(self) -> None:
        seconds = deadline(self._phase, self._keep_going, self._audience.attended)
        self._deadline = None if seconds is None else time.monotonic() + seconds

    def _quit(self) -> bool:
        """Quitting pdb on one rank ends the cell on all."""
        quit_ = any(failure.ename == "BdbQuit" for failure in self._job.failures.values())
        return (
            quit_ and not self._incident.interrupted and self._phase in (Phase.RUNNING, Phase.GRACE)
        )

    def _cues(self) -> Iterator[Cue]:
        """All that hold, the most urgent first."""
        if self._mending and self._mending.done():
            yield Cue.SETBACK if self._setback else Cue.MENDED
        if not self._mending and not self._busy() and self._job.output_arrived():
            yield from self._all_back()
        if self._audience.take_interrupt() or self._quit():
            yield Cue.INTERRUPT
        if self._troubled():
            yield Cue.FAILURE
        if self._phase in (Phase.RUNNING, Phase.GRACE) and self._audience.paused():
            self._start_clock()  # whatever else has happened, the user is not done looking
            return
        if self._stuck():
            yield Cue.STUCK
        if self._deadline is not None and time.monotonic() >= self._deadline:
            yield Cue.DEADLINE

    def _all_back(self) -> Iterator[Cue]:
        if self._job.running():  # a reply is in, and about to be read
            return
        if self._tries >= MEND_TRIES or (self._tries and self._cluster.failure):
            yield Cue.EXHAUSTED
        elif self._phase is not Phase.RUNNING or self._troubled():
            yield Cue.RETURNED
        else:
            snapshots = self._cluster.snapshots()
            verdict = diagnose(snapshots, self._job.activity()).verdict
            faulted = any(group.faulted for s in snapshots.values() for group in s.groups)
            if not self._job.on_device():
                yield Cue.RETURNED if verdict or faulted or self._cluster.healed else Cue.CLEAN
            elif not self._awaiting_device:
                self._awaiting_device = True
                self._watch.hurry()

    def _busy(self) -> list[Member]:
        return [member for member in self._cluster.members if member.busy]

    def _troubled(self) -> bool:
        return bool(self._job.failures or self._cluster.dead())

    def _stuck(self) -> bool:
        if self._rifts_in_the_way():
            return True
        verdict, diagnosis = self._watch.verdict, self._watch.diagnosis
        if self._phase is Phase.RUNNING or isinstance(verdict, Mismatch):
            return verdict is not None
        running = self._job.running()
        return bool(running and diagnosis and running <= diagnosis.stuck)

    def _rifts_in_the_way(self) -> tuple[Rift, ...]:
        if not (rifts := self._cluster.rifts()):
            return ()
        tallies = (t for snapshot in self._cluster.snapshots().values() for t in snapshot.tallies)
        open_ = {t.channel.members for t in tallies if not all(op.done for op in t.ops)}
        return tuple(rift for rift in rifts if any(map(rift.divides, open_)))

    def _halt(self) -> None:
        self._audience.release()
        if self._mending:
            self._mending.cancel()
            self._mending = None
        for member in self._busy():
            if member.reachable:
                member.post(Halt(self._token))

    def _mend(self) -> None:
        self._watch.stop()
        self._tries += 1
        self._token, self._setback = f"{self._job.token}-mend-{self._tries}", ""
        self._record()
        self._mending = asyncio.ensure_future(self._try_repair())
        self._mending.add_done_callback(lambda _: self._cluster.changed.set())

    def _record(self) -> None:
        sat_out = {r: 0 for r, doing in self._job.activity().items() if doing is Activity.ABSENT}
        steps = {rank: result.sharded_steps for rank, result in self._job.results.items()}
        self._incident.sharded_steps = sat_out | steps
        self._incident.activity = self._incident.activity or self._job.activity()
        record_deaths(self._cluster, self._incident)

    async def _try_repair(self) -> None:
        try:
            if self._tries == 1:
                await gather_evidence(self._cluster, self._incident)
            await repair(self._cluster, self._incident, self._token, self._job.communicated())
        except Exception as error:
            self._setback = str(error) if isinstance(error, KernelError) else repr(error)

    def _stalled(self) -> str:
        busy = [member.rank for member in self._busy()]
        return f"{name_ranks(busy)} did not respond." if busy else "it was interrupted."

    def _note(self) -> str:
        sources, busy = self._audience.sources, tuple(member.rank for member in self._busy())
        diagnosis, places = self._watch.diagnosis, self._watch.places
        parts = []
        if fault := self._watch.fault:
            parts.append(f"Deadlocks in this cell can't be found: {fault!r}")
        if self._troubled() and self._phase is not Phase.MENDING:
            deaths = {m.rank: m.death for m in self._cluster.dead() if m.death}
            parts.append(notes.early_cause(self._job.failures, deaths, sources))
        if self._phase is Phase.STUBBORN:
            parts.append(notes.stubborn(busy, {} if self._tries else places, sources))
        elif self._phase is Phase.OVERDUE:
            parts.append(notes.mending(busy))
        elif diagnosis and self._phase in (Phase.RUNNING, Phase.GRACE):
            size, paused = len(self._cluster.members), self._audience.paused()
            parts.append(notes.slow(diagnosis.waits, places, paused, size, sources))
        return "\n".join(filter(None, parts))
