"""Hosts on other machines: having them launched, waiting for them, and noticing when they go."""

import asyncio
import contextlib
import math
import re
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence

import msgspec
import zmq

from ddpkernel.cluster.fleet import Fleet, Host
from ddpkernel.cluster.links import Links
from ddpkernel.cluster.services import Services
from ddpkernel.cluster.tasks import Tasks
from ddpkernel.protocol.errors import RankDied
from ddpkernel.protocol.hosts import Quit, StoreAddress, heartbeat_options
from ddpkernel.protocol.incidents import Loss
from ddpkernel.protocol.launches import Order, Progress
from ddpkernel.protocol.store import Query, Table

_PULSE_SECONDS = 0.25
_INQUIRY_SECONDS = 3.0
_LEAST_START_SECONDS = 30.0

Note = Callable[[str], None]


class Remote:
    def __init__(self, services: Services, fleet: Fleet, tasks: Tasks, ranks: int | None) -> None:
        self._services, self._fleet, self._tasks = services, fleet, tasks
        self._target = target = services.target
        self._pulse, port = services.listen(
            router_mandatory=True, **heartbeat_options(target.timeout)
        )
        self._store, self._store_port = services.listen()
        self.table, self.links = Table(), Links(fleet, target.timeout)
        self.notice = ""
        self.has_a_job = target.launcher == "slurm"
        self.ends_at = math.inf  # by the wall clock
        self.last_save: Callable[[], Awaitable[None]] | None = None  # of the running cell
        self._answers: deque[asyncio.Future[Progress]] = deque()
        self._last = self._ask(Order(target, services.bootstrap(port), ranks, services.directory))
        tasks.run(self._watch_launcher())
        tasks.run(self._watch_pulses())
        tasks.run(self._watch_evictions())
        tasks.run(self.links.watch())
        tasks.run(self._serve_store())

    def store_address(self, host: Host) -> StoreAddress:
        return StoreAddress(f"tcp://{host.hello.front}:{self._store_port}", self._services.key)

    async def gather(self, note: Note, on_queued: Callable[[], None]) -> None:
        """Until every agent has said hello. Raises RankDied with the launcher's own words."""
        fleet, named = self._fleet, self._target.hosts

        def missing(progress: Progress) -> list[str]:
            arrived, count = {host.name for host in fleet.hosts}, len(fleet.hosts)
            unnamed = [f"{progress.agents - count} of {progress.agents}"]
            return [name for name in named if name not in arrived] or (
                unnamed if count < progress.agents else []
            )

        await self._await_agents(missing, note, on_queued, any_host=True)
        fleet.hosts.sort(key=lambda h: [named.index(h.name)] if named else _natural(h.name))

    async def regain(self, note: Note) -> None:
        """Starts agents again on the hosts that were lost."""
        self._last = self._ask([host.name for host in self._fleet.absent])
        await self._await_agents(lambda _: [h.name for h in self._fleet.absent], note, lambda: None)

    async def _await_agents(
        self,
        missing: Callable[[Progress], list[str]],
        note: Note,
        on_queued: Callable[[], None],
        any_host: bool = False,
    ) -> None:
        patience = max(self._target.timeout, _LEAST_START_SECONDS) * (
            1 if self._target.hosts else 4
        )
        since, pause = time.monotonic(), 0.1
        while names := missing(progress := await asyncio.shield(self._last)):
            self.notice = progress.notice
            ended = {n: words for n, words in progress.ended.items() if any_host or n in names}
            if ended or progress.finished:
                causes = (f"host {name} failed:\n{words}" for name, words in ended.items())
                raise RankDied("\n".join(causes) or progress.finished)
            if progress.blocked:
                on_queued()
            if progress.waiting:
                since = time.monotonic()
            elif time.monotonic() - since > patience:
                raise RankDied(f"host(s) {', '.join(names)} did not answer in {patience:.0f} s.")
            note(progress.waiting or f"Waiting for host(s) {', '.join(names)}...")
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._fleet.until(lambda: not missing(progress)), pause)
                return
            pause, self._last = min(pause * 1.2, 5), self._ask([])

    def look_at_the_job(self) -> None:
        if not (self._answers or self._fleet.failure):
            self._ask([])

    def _ask(self, request: Order | Sequence[str]) -> asyncio.Future[Progress]:
        self._answers.append(asyncio.get_running_loop().create_future())
        self._services.starter.send_line(msgspec.json.encode(request))
        return self._answers[-1]

    async def _watch_launcher(self) -> None:
        def answered(line: bytes) -> None:
            progress = msgspec.json.decode(line, type=Progress)
            if progress.seconds_left is not None:
                self.ends_at = time.time() + progress.seconds_left
            self._answers.popleft().set_result(progress)

        loss = Loss("the process that launches hosts", await self._services.starter.watch(answered))
        self._fleet.fail(loss)
        while self._answers:
            self._answers.popleft().set_result(Progress(1, finished=loss.sentence))

    async def _watch_pulses(self) -> None:
        """ZeroMQ's own threads exchange heartbeats, so a busy or paused process is never missed.

        It drops a silent connection, and sending to that peer then fails.
        """
        misses: Counter[bytes] = Counter()
        while True:
            await asyncio.sleep(_PULSE_SECONDS)
            await self._pulse.poll(0)
            for host in self._fleet.present:
                try:
                    await self._pulse.send_multipart([host.identity, b""], zmq.NOBLOCK)
                    misses.pop(host.identity, None)
                except zmq.ZMQError:
                    misses[host.identity] += 1  # the first may come before it is listed
                    if misses[host.identity] == 2:
                        self._tasks.run(self._give_up(host))

    async def _watch_evictions(self) -> None:
        def evicted() -> list[Host]:
            return [host for host in self._fleet.present if host.is_evicted]

        with contextlib.suppress(RankDied):
            while await self._fleet.until(evicted):
                if self.last_save:
                    await self.last_save()
                for host in evicted():
                    host.is_evicted = False
                    self._fleet.tell(host, Quit())

    async def _give_up(self, host: Host) -> None:
        progress = Progress(0)
        with contextlib.suppress(asyncio.TimeoutError):
            patience = min(_INQUIRY_SECONDS, self._target.timeout / 4)
            progress = await asyncio.wait_for(asyncio.shield(self._ask([])), patience)
        if progress.finished:
            self._fleet.fail(Loss("the job", progress.finished))
        else:
            why = progress.ended.get(host.name) or "It stopped answering, or its agent ended."
            self._fleet.lose(host, Loss(f"host {host.name}", why))

    async def _serve_store(self) -> None:
        decoder = msgspec.msgpack.Decoder(Query)
        while True:
            identity, frame = await self._store.recv_multipart()
            answer = self.table.answer(decoder.decode(frame))
            await self._store.send_multipart([identity, msgspec.msgpack.encode(answer)])
            await asyncio.sleep(0)


def _natural(name: str) -> list[int | str]:
    # So that node9 comes before node10.
    return [int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]+)", name))]
