"""The running ranks: starting, replacing, signalling and ending them."""

import asyncio
import json
import os
import signal
import tempfile
import uuid
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec

from ddpkernel.cluster.channels import Channels
from ddpkernel.cluster.member import Member
from ddpkernel.cluster.probing import RunningProbe
from ddpkernel.cluster.services import Child, Services
from ddpkernel.model import hosts
from ddpkernel.model.environment import rank_environment
from ddpkernel.model.errors import RankDied
from ddpkernel.model.events import Event
from ddpkernel.model.insights import Memory
from ddpkernel.model.placement import Placement
from ddpkernel.model.snapshots import Snapshot
from ddpkernel.model.stacks import Probe

T = TypeVar("T")


class Cluster:
    def __init__(self, services: Services, on_events: Callable[[int, list[Event]], None]) -> None:
        self.services, self._on_events = services, on_events
        self.members: list[Member] = []
        self.placement: Placement | None = None
        self.epoch = 0
        self.unrepaired: set[str] = set()  # keys of groups that the last repair gave up on
        self.failure: str | None = None  # set once a service is gone, and all ranks with it
        self.changed = asyncio.Event()
        self._by_uid: dict[str, Member] = {}
        self._probes: dict[str, RunningProbe] = {}
        self._spawn = False
        self._agent = b""
        self._ready: hosts.Ready | None = None
        self._resets = 0
        self._measured: hosts.Measured | None = None
        self._connections: dict[str, Any] = {}
        self._channels: Channels | None = None
        self._tasks: set[asyncio.Future[Any]] = set()
        self._run(self._listen())
        self._run(self._watch(services.agent, "the host agent"))
        self._run(self._watch(services.controller, "the controller"))

    async def until(self, probe: Callable[[], T | None]) -> T:
        while not (found := probe()):
            if self.failure:
                raise RankDied(self.failure)
            self.changed.clear()
            await self.changed.wait()
        return found

    async def host(self) -> hosts.Ready:
        await self.until(lambda: self._channels)
        return await self.until(lambda: None if self._resets else self._ready)

    async def launch(self, placement: Placement, spawn: bool) -> None:
        """Starts the ranks' processes. They have no process group yet."""
        host = await self.host()
        self.placement, self._spawn, self.epoch = placement, spawn, 0
        rendezvous = tempfile.mkdtemp(prefix="rendezvous-", dir=self.services.directory)
        size, run_id = len(placement.seats), os.path.basename(self.services.directory)
        self.members = [
            self._launch(
                hosts.RankSpec(
                    uid="",
                    rank=rank,
                    local_rank=rank,
                    world_size=size,
                    device=seat.device,
                    backend=placement.backend,
                    no_nccl=placement.no_nccl,
                    environment=rank_environment(rank, size, seat, host.store_port, run_id),
                    connection=self._connections["engine"],
                    rendezvous=rendezvous,
                )
            )
            for rank, seat in enumerate(placement.seats)
        ]

    def replace(self, rank: int) -> None:
        self.members[rank] = self._launch(self.members[rank].spec)

    async def reached(self) -> None:
        await self.until(lambda: self.dead() or all(member.reachable for member in self.members))
        if dead := self.dead():
            raise RankDied(f"rank {dead[0].rank} died")

    def stop(self) -> None:
        """Ends all ranks, and keeps the services for the next ones."""
        if self.members:
            members, self.members, self.placement = self.members, [], None
            self._by_uid, self.unrepaired = {}, set()
            for member in members:
                member.die(hosts.Exited(member.spec.uid, 0))
            self._resets += 1
            self._tell(hosts.Reset())

    def dead(self) -> list[Member]:
        return [member for member in self.members if member.death]

    def snapshots(self) -> dict[int, Snapshot]:
        snapshots = {member.rank: member.snapshot for member in self.members}
        for rank, snapshot in snapshots.items() if self.unrepaired else ():
            kept = tuple(t for t in snapshot.tallies if t.channel.group not in self.unrepaired)
            groups = tuple(g for g in snapshot.groups if g.key not in self.unrepaired)
            snapshots[rank] = msgspec.structs.replace(snapshot, tallies=kept, groups=groups)
        return snapshots

    @property
    def groups_named(self) -> int:
        return max(member.snapshot.groups_named for member in self.members)

    def interrupt(self, members: Iterable[Member]) -> None:
        for member in members:
            self._tell(hosts.Signal(member.spec.uid, int(signal.SIGINT), children=True))

    def kill(self, members: Iterable[Member]) -> None:
        for member in members:
            member.killed = True
            self._tell(hosts.Signal(member.spec.uid, int(signal.SIGKILL)))

    async def memory(self) -> dict[int, Memory]:
        self._measured = None
        self._tell(hosts.Measure())
        memory = (await self.until(lambda: self._measured)).memory
        return {m.rank: memory[m.spec.uid] for m in self.members if m.spec.uid in memory}

    def probe(self, member: Member, probe: Probe) -> RunningProbe:
        name = uuid.uuid4().hex
        self._probes[name] = RunningProbe(lambda: self._tell(hosts.StopProbe(name)))
        self._tell(hosts.StartProbe(name, member.spec.uid, probe))
        return self._probes[name]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._channels:
            self._channels.close()
        self.services.link.close()
        self.services.close()

    def _launch(self, spec: hosts.RankSpec) -> Member:
        assert self._channels is not None
        spec = msgspec.structs.replace(spec, uid=uuid.uuid4().hex)
        member = self._by_uid[spec.uid] = Member(spec, self._channels, self.changed.set)
        self._tell(hosts.Launch(spec, self._spawn))
        self._run(member.reach())
        return member

    def _run(self, coroutine: Any) -> None:
        task = asyncio.ensure_future(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _tell(self, command: hosts.Command) -> None:
        self.services.link.send_multipart([self._agent, msgspec.msgpack.encode(command)])

    async def _listen(self) -> None:
        decoder = msgspec.msgpack.Decoder(hosts.Report)
        while True:
            self._agent, frame = await self.services.link.recv_multipart()
            try:
                self._note(decoder.decode(frame))
            except Exception as error:  # output that can't be shown must not end all output
                context = {"message": "A host agent's report was dropped", "exception": error}
                asyncio.get_running_loop().call_exception_handler(context)
            await asyncio.sleep(0)  # or a flood would keep the loop from everything else

    def _note(self, report: hosts.Report) -> None:
        if isinstance(report, hosts.Emitted):
            if (member := self._by_uid.get(report.uid)) and (events := member.read(report)):
                self._on_events(member.rank, events)
            return
        if isinstance(report, hosts.Ready):
            self._ready, self._resets = report, max(self._resets - 1, 0)
        elif isinstance(report, hosts.Broken):
            self._fail("the process that imports torch", report.stderr)
        elif isinstance(report, hosts.Probed):
            (self._probes[report.name] if report.data else self._probes.pop(report.name)).feed(
                report.data
            )
        elif isinstance(report, hosts.Measured):
            self._measured = report
        elif isinstance(report, hosts.Started) and report.uid in self._by_uid:
            self._by_uid[report.uid].pid = report.pid
        elif isinstance(report, hosts.Exited) and (member := self._by_uid.pop(report.uid, None)):
            self._on_events(member.rank, list(report.warnings))
            member.die(report)
        self.changed.set()

    async def _watch(self, child: Child, name: str) -> None:
        self._fail(name, await child.watch(self._connect))

    def _connect(self, line: bytes) -> None:
        if line.startswith(b'{"client"'):
            self._connections = json.loads(line)
            self._channels = Channels(self._connections["client"], self._pushed)
            self.changed.set()

    def _pushed(self, uid: str, content: dict[str, Any]) -> None:
        if member := self._by_uid.get(uid):
            member.on_push(content)

    def _fail(self, service: str, stderr: str) -> None:
        self.failure = self.failure or f"{service} ended" + (
            f":\n{stderr.strip()}" if stderr else "."
        )
        for member in self.members:
            member.die(hosts.Exited(member.spec.uid, 1), lost=service)
        for probe in self._probes.values():
            probe.feed(b"")
        self.changed.set()
