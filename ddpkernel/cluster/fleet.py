"""The host agents as the front sees them: who has arrived, who is ready and who is lost."""

import asyncio
import hmac
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from ddpkernel.cluster.services import Services
from ddpkernel.protocol import hosts
from ddpkernel.protocol.environment import Changes
from ddpkernel.protocol.errors import RankDied, UsageError
from ddpkernel.protocol.incidents import Loss
from ddpkernel.protocol.insights import Memory
from ddpkernel.protocol.network import Route, choose_route
from ddpkernel.protocol.placement import Inventory

T = TypeVar("T")


@dataclass(eq=False)
class Host:
    name: str
    identity: bytes
    hello: hosts.Hello
    route: Route | None = None
    ready: hosts.Ready | None = None
    resets: int = 0  # that it has not yet answered
    memory: dict[str, Memory] | None = None
    inspected: hosts.Inspected | None = None
    has_file: bool | None = None
    answered: frozenset[str] | None = frozenset()  # hosts that it reached; None until it reports
    is_evicted: bool = False
    loss: Loss | None = None


class Fleet:
    def __init__(
        self,
        services: Services,
        on_report: Callable[[hosts.Report], None],
        on_loss: Callable[[Host, Loss], None],
    ) -> None:
        self._link, self._on_report, self._on_loss = services.link, on_report, on_loss
        self._key = services.key.encode()
        self.hosts: list[Host] = []
        self.complete = False  # all have arrived, and their order is settled
        self.failure: Loss | None = None  # set once nothing is left to run ranks on
        self.changed = asyncio.Event()
        self._by_identity: dict[bytes, Host] = {}

    async def until(self, probe: Callable[[], T | None]) -> T:
        while not (found := probe()):
            if self.failure:
                raise RankDied(self.failure.sentence)
            self.changed.clear()
            await self.changed.wait()
        return found

    @property
    def present(self) -> list[Host]:
        return [host for host in self.hosts if not host.loss]

    @property
    def absent(self) -> list[Host]:
        return [host for host in self.hosts if host.loss]

    async def ready(self) -> None:
        """Until each host that is present can start ranks."""
        self.complete = True
        self.reset([host for host in self.present if host.route is None])
        await self.until(lambda: not self.failure and not any(h.resets for h in self.present))

    def reset(self, chosen: list[Host]) -> None:
        for host in chosen:
            # A host that comes back must keep its store where the other ranks expect it.
            port = host.ready.store_port if host.ready and host.route is None else 0
            host.route = host.route or choose_route(host.hello, [h.hello for h in self.hosts])
            host.resets += 1
            self.tell(host, hosts.Reset(host.route.address, port))

    async def memory(self) -> dict[str, Memory]:
        for host in self.present:
            host.memory = None
            self.tell(host, hosts.Measure())
        await self.until(lambda: all(host.memory is not None for host in self.present))
        return {uid: size for host in self.present for uid, size in (host.memory or {}).items()}

    async def inventories(self, changes: Changes) -> list[Inventory | None]:
        # Of each host, with those changes to its environment.
        if not changes:
            return [host.ready.inventory if host.ready else None for host in self.hosts]
        for host in self.present:
            host.inspected = None
            self.tell(host, hosts.Inspect(changes))
        await self.until(lambda: all(host.inspected for host in self.present))
        for problem in filter(
            None, (host.inspected and host.inspected.problem for host in self.present)
        ):
            raise UsageError(
                f"With {', '.join(changes)} set so, torch can't be imported:\n{problem}"
            )
        found = (host.inspected or host.ready for host in self.hosts)
        return [one.inventory if one else None for one in found]

    async def lacking(self, path: str) -> list[str]:
        """The names of the hosts that can't see that file."""
        for host in self.present:
            host.has_file = None
            self.tell(host, hosts.FindFile(path))
        await self.until(lambda: all(host.has_file is not None for host in self.present))
        return [host.name for host in self.present if not host.has_file]

    def tell(self, host: Host, command: hosts.Command) -> None:
        if not host.loss:
            self._link.send_multipart([host.identity, msgspec.msgpack.encode(command)])

    def lose(self, host: Host, loss: Loss) -> None:
        if not host.loss:
            host.loss = loss
            del self._by_identity[host.identity]
            self._on_loss(host, loss)
            self.failure = self.failure or (None if self.present else loss)
            self.changed.set()

    def fail(self, loss: Loss) -> None:
        self.failure = self.failure or loss
        for host in self.present:
            self.lose(host, loss)
        self.changed.set()

    async def listen(self) -> None:
        decoder = msgspec.msgpack.Decoder(hosts.Report)
        while True:
            identity, frame = await self._link.recv_multipart()
            try:
                self._note(identity, decoder.decode(frame))
            except Exception as error:  # output that can't be shown must not end all output
                context = {"message": "A host agent's report was dropped", "exception": error}
                asyncio.get_running_loop().call_exception_handler(context)
            await asyncio.sleep(0)  # or a flood would keep the loop from everything else

    def _note(self, identity: bytes, report: hosts.Report) -> None:
        if isinstance(report, hosts.Hello):
            if hmac.compare_digest(report.key.encode(), self._key):
                self._admit(identity, report)
        elif (host := self._by_identity.get(identity)) is None:
            return
        elif isinstance(report, hosts.Ready):
            host.ready, host.resets = report, host.resets - 1
        elif isinstance(report, hosts.Measured):
            host.memory = report.memory
        elif isinstance(report, hosts.Inspected):
            host.inspected = report
        elif isinstance(report, hosts.FoundFile):
            host.has_file = report.exists
        elif isinstance(report, hosts.Reachability):
            host.answered = report.answered
        elif isinstance(report, hosts.Evicted):
            host.is_evicted = True
        elif isinstance(report, hosts.Broken):
            where = f" on host {host.name}" if host.hello.versions else ""
            self.lose(host, Loss(f"the process that imports torch{where}", report.stderr))
        else:
            self._on_report(report)
        if not isinstance(report, hosts.Emitted | hosts.Reachability):
            self.changed.set()

    def _admit(self, identity: bytes, hello: hosts.Hello) -> None:
        if not self.complete:
            self.hosts.append(Host(hello.name, identity, hello))
            self._by_identity[identity] = self.hosts[-1]
        elif host := next((host for host in self.absent if host.name == hello.name), None):
            host.identity, host.hello, host.is_evicted = identity, hello, False
            host.route, host.resets, host.loss, host.answered = None, 0, None, frozenset()
            self._by_identity[identity] = host
