"""The running ranks: starting, replacing, signalling and ending them."""

import asyncio
import json
import os
import signal
import uuid
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from ddpkernel.cluster.channels import Channels
from ddpkernel.cluster.child import Child
from ddpkernel.cluster.fleet import Fleet, Host
from ddpkernel.cluster.probing import RunningProbe
from ddpkernel.cluster.rank_handle import RankHandle
from ddpkernel.cluster.remote import Note, Remote
from ddpkernel.cluster.services import Services
from ddpkernel.cluster.specs import rank_specs, reaching
from ddpkernel.cluster.tasks import Tasks
from ddpkernel.protocol import hosts
from ddpkernel.protocol.environment import Changes
from ddpkernel.protocol.errors import RankDied
from ddpkernel.protocol.events import RankEvent
from ddpkernel.protocol.incidents import Damage, Loss, Partition
from ddpkernel.protocol.insights import Memory
from ddpkernel.protocol.placement import Placement
from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.repair import DropChannels
from ddpkernel.protocol.snapshots import Settled, Snapshot
from ddpkernel.protocol.stacks import Probe
from ddpkernel.protocol.store import Table


class Cluster:
    def __init__(
        self,
        services: Services,
        on_events: Callable[[int, list[RankEvent]], None],
        ranks: int | None = None,
    ) -> None:
        self.services, self.target, self._on_events = services, services.target, on_events
        self.fleet = Fleet(services, self._note, self._lost)
        self.changed = self.fleet.changed
        self.members: list[RankHandle] = []
        self.placement: Placement | None = None
        self.epoch = 0
        self.unrepaired: set[str] = set()  # keys of groups that the last repair gave up on
        self.unfinished: Damage | None = None  # what that repair has yet to undo
        self.generation = 0  # of the last DropChannels
        self.known_partitions: tuple[Partition, ...] = ()  # that it left groups disabled for
        self._by_uid: dict[str, RankHandle] = {}
        self._probes: dict[str, tuple[Host, RunningProbe]] = {}
        self._spawn = False
        self.changes: Changes = {}  # to the ranks' environment
        self._connections: dict[str, Any] = {}
        self._channels: Channels | None = None
        self._tasks = Tasks()
        self._tasks.run(self.fleet.listen())
        self._tasks.run(self._watch(services.controller, "the controller"))
        self.remote = (
            None if self.target.local else Remote(services, self.fleet, self._tasks, ranks)
        )
        if self.target.local:
            self._tasks.run(self._watch(services.starter, "the host agent"))

    @property
    def failure(self) -> Loss | None:
        """Set once a service or the last host is gone, and all ranks with it."""
        return self.fleet.failure

    async def open(
        self, note: Note = lambda _: None, on_queued: Callable[[], None] = lambda: None
    ) -> None:
        """Until all hosts can start ranks. Any that were lost are tried again."""
        fleet = self.fleet
        if self.remote and not fleet.complete:
            await self.remote.gather(note, on_queued)
        elif self.remote and fleet.absent and not fleet.failure:
            await self.remote.regain(note)
        await fleet.until(lambda: fleet.hosts)
        await fleet.ready()
        await fleet.until(lambda: self._channels)
        if losses := [host.loss.sentence for host in fleet.hosts if host.loss]:
            raise RankDied("\n".join(losses))

    async def launch(self, placement: Placement, spawn: bool, changes: Changes) -> None:
        """Starts the ranks' processes. They have no process group yet."""
        await self.open()
        self.placement, self._spawn, self.epoch = placement, spawn, 0
        self.changes = changes
        if self.remote:
            self.remote.table = Table()
            self.remote.links.follow(placement.backend)
        run_id, everyone = os.path.basename(self.services.directory), self.fleet.hosts
        specs = rank_specs(placement, everyone, run_id, self.target.launcher)
        self.members = [self._launch(spec, host) for spec, host in specs]

    def replace(self, rank: int) -> None:
        self.members[rank] = self._launch(self.members[rank].spec, self.members[rank].host)
        self.members[rank].replacement = True

    async def reached(self) -> None:
        await self.fleet.until(lambda: self.dead() or all(m.reachable for m in self.present))
        if dead := self.dead():
            raise RankDied(f"rank {dead[0].rank} died")

    def stop(self) -> None:
        """Ends all ranks, and keeps the hosts for the next ones."""
        if self.members:
            members, self.members, self.placement = self.members, [], None
            self._by_uid, self.unrepaired, self.known_partitions = {}, set(), ()
            self.unfinished, self.generation = None, 0
            for member in members:
                member.die(hosts.Exited(member.spec.uid, 0))
            self.fleet.reset(self.fleet.present)

    @property
    def present(self) -> list[RankHandle]:
        return [member for member in self.members if not member.unreplaced]

    def dead(self) -> list[RankHandle]:
        """Those that are yet to be reported and replaced."""
        return [member for member in self.members if member.death and not member.unreplaced]

    def partitions(self) -> tuple[Partition, ...]:
        def ranks(host: Host) -> Ranks:
            return tuple(member.rank for member in self.members if member.host is host)

        pairs = self.remote.links.severed if self.remote else []
        partitions = (
            Partition((one.name, other.name), (ranks(one), ranks(other))) for one, other in pairs
        )
        return tuple(partition for partition in partitions if all(partition.ranks))

    @property
    def healed(self) -> bool:
        """Whether groups that were left aborted can be rebuilt now."""
        return bool(set(self.known_partitions).difference(self.partitions()))

    def snapshots(self) -> dict[int, Snapshot]:
        """The latest of each rank, without the counts that can prove nothing."""
        snapshots = {member.rank: member.snapshot for member in self.members}
        bypassed = {g.key for snapshot in snapshots.values() for g in snapshot.groups if g.bypassed}
        unknown = self.unrepaired | bypassed
        for rank, snapshot in snapshots.items() if unknown else ():
            kept = tuple(s for s in snapshot.summaries if s.channel.group not in unknown)
            groups = tuple(g for g in snapshot.groups if g.key not in self.unrepaired)
            snapshots[rank] = msgspec.structs.replace(snapshot, summaries=kept, groups=groups)
        return snapshots

    @property
    def groups_named(self) -> int:
        return max(member.snapshot.groups_named for member in self.members)

    def drop_channels(self, channels: tuple[Settled, ...]) -> None:
        """Does nothing until every rank has obeyed the last such request."""
        if channels and all(m.snapshot.generation == self.generation for m in self.present):
            self.generation += 1
            request = DropChannels(self.generation, channels)
            for member in self.present:
                member.expect_drop(request)
                self._tasks.run(member.drop_channels(request))

    def interrupt(self, members: Iterable[RankHandle]) -> None:
        for member in members:
            self.fleet.tell(member.host, hosts.Signal(member.spec.uid, int(signal.SIGINT), True))

    def kill(self, members: Iterable[RankHandle]) -> None:
        for member in members:
            member.killed = True
            self.fleet.tell(member.host, hosts.Signal(member.spec.uid, int(signal.SIGKILL)))

    async def memory(self) -> dict[int, Memory]:
        memory = await self.fleet.memory()
        return {m.rank: memory[m.spec.uid] for m in self.members if m.spec.uid in memory}

    def probe(self, member: RankHandle, probe: Probe) -> RunningProbe:
        name, host = uuid.uuid4().hex, member.host
        running = RunningProbe(lambda: self.fleet.tell(host, hosts.StopProbe(name)))
        self._probes[name] = host, running
        self.fleet.tell(host, hosts.StartProbe(name, member.spec.uid, probe))
        if host.loss:
            self._note(hosts.Probed(name, b""))
        return running

    def close(self) -> asyncio.Future[None]:
        """The future tells when the processes have ended."""
        self._tasks.cancel()
        self.fleet.fail(Loss("the kernel's use of these hosts"))
        if self._channels:
            self._channels.close()
        self.services.release()
        return asyncio.get_running_loop().run_in_executor(None, self.services.wait)

    def _launch(self, spec: hosts.RankSpec, host: Host) -> RankHandle:
        assert self._channels is not None
        store = self.remote.store_address(host) if self.remote else None
        spec = reaching(spec, host, self._connections["engine"], store, self.changes)
        member = self._by_uid[spec.uid] = RankHandle(spec, host, self._channels, self.changed.set)
        self.fleet.tell(host, hosts.Launch(spec, self._spawn, self.changes))
        self._tasks.run(member.reach())
        return member

    def _note(self, report: hosts.Report) -> None:
        if isinstance(report, hosts.Emitted):
            if (member := self._by_uid.get(report.uid)) and (events := member.feed.read(report)):
                self._on_events(member.rank, events)
        elif isinstance(report, hosts.Probed):
            self._probes[report.name][1].feed(report.data)
            if not report.data:
                del self._probes[report.name]
        elif isinstance(report, hosts.Started) and report.uid in self._by_uid:
            self._by_uid[report.uid].pid = report.pid
        elif isinstance(report, hosts.Exited) and (member := self._by_uid.pop(report.uid, None)):
            self._on_events(member.rank, list(report.warnings))
            member.die(report)

    def _lost(self, host: Host, loss: Loss) -> None:
        if self.remote:
            self.remote.links.forget(host)
        for member in (member for member in self.members if member.host is host):
            self._by_uid.pop(member.spec.uid, None)
            member.die(hosts.Exited(member.spec.uid, 1), loss)
        for name in [name for name, (where, _) in self._probes.items() if where is host]:
            self._note(hosts.Probed(name, b""))

    async def _watch(self, child: Child, name: str) -> None:
        self.fleet.fail(Loss(name, await child.watch(self._connect)))

    def _connect(self, line: bytes) -> None:
        if line.startswith(b'{"client"'):
            self._connections = json.loads(line)
            self._channels = Channels(self._connections["client"], self._pushed)
            self.changed.set()

    def _pushed(self, uid: str, content: dict[str, Any]) -> None:
        if member := self._by_uid.get(uid):
            member.on_push(content)
