"""One rank's process, as the front sees it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, TypeVar, cast

import msgspec

from ddpkernel.cluster.channels import Channels, Message
from ddpkernel.cluster.feed import Feed
from ddpkernel.cluster.fleet import Host
from ddpkernel.protocol import requests
from ddpkernel.protocol.copy import CHUNK_BYTES, Chunk
from ddpkernel.protocol.errors import KernelError, RankDied
from ddpkernel.protocol.events import Output, SubshellEnded, SubshellOutput
from ddpkernel.protocol.hosts import Exited, RankSpec
from ddpkernel.protocol.incidents import Death, Loss
from ddpkernel.protocol.repair import DropChannels
from ddpkernel.protocol.snapshots import ChannelSummary, Op, Snapshot, as_listed, with_members
from ddpkernel.protocol.subshells import Outcome, RunInSubshell, StopSubshell

T = TypeVar("T")
_PING = "connect_request"


class RankError(KernelError):
    """A rank could not serve a request."""


class RankHandle:
    def __init__(
        self, spec: RankSpec, host: Host, channels: Channels, notify: Callable[[], None]
    ) -> None:
        self.spec, self.rank, self.host = spec, spec.rank, host
        self._channels, self._notify = channels, notify
        self.pid = 0
        self.reachable = False
        self.joined = False  # has the default group
        self.replacement = False  # so it lacks what earlier cells made
        self.death: Death | None = None
        self.unreplaced = False  # its death has been told, and no new process could be started
        self.gone: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.on_push: Callable[[Message], None] = lambda content: None
        self.killed = False
        self.startup_run = 0  # how many of the front end's start-up requests it has had
        self.snapshot = Snapshot()
        self.seconds: float | None = None  # in its last cell
        self._dropping: DropChannels | None = None
        self.feed = Feed(notify)
        self._unanswered: dict[asyncio.Future[Message], str] = {}
        self._unsent: list[Callable[[], None]] = []  # until it is reachable

    @property
    def busy(self) -> bool:
        """Whether its main thread owes us anything."""
        return self.death is None and (not self.reachable or "mux" in self._unanswered.values())

    @property
    def answering(self) -> bool:
        return self.reachable and self.death is None and "control" not in self._unanswered.values()

    def request(
        self, queue: str, kind: str, content: Message, buffers: Sequence[Any] = ()
    ) -> asyncio.Future[Message]:
        """The future fails with RankDied if the rank does."""
        reply, send = self._channels.prepare(queue, self.spec.uid, kind, content, buffers)
        if self.reachable or kind == _PING:
            send()
        else:
            self._unsent.append(send)
        self._unanswered[reply] = queue
        reply.add_done_callback(self._answered)
        if self.death:
            reply.set_exception(RankDied(f"rank {self.rank} died"))
        return reply

    def _answered(self, reply: asyncio.Future[Message]) -> None:
        del self._unanswered[reply]
        if not reply.cancelled():
            reply.exception()  # whoever asked may have stopped caring
        self._notify()

    def post(self, request: requests.Request, *buffers: Any) -> asyncio.Future[Message]:
        queue = "control" if isinstance(request, requests.ON_CONTROL) else "mux"
        kind = requests.message_type(type(request))
        return self.request(queue, kind, msgspec.to_builtins(request), buffers)

    def result(self, reply: Message, kind: type[T]) -> T:
        if "error" in reply["content"]:
            raise RankError(f"on rank {self.rank}, {reply['content']['error']}")
        result = msgspec.convert(reply["content"]["result"], kind)
        snapshot = getattr(result, "snapshot", result)
        if not isinstance(snapshot, Snapshot):
            return result
        snapshot = with_members(snapshot, as_listed)
        if snapshot.serial > self.snapshot.serial:
            behind = self._dropping and snapshot.generation < self._dropping.generation
            self.snapshot = (
                self._dropping.applied_to(snapshot) if self._dropping and behind else snapshot
            )
        return cast(T, snapshot) if kind is Snapshot else result

    async def drop_channels(self, request: DropChannels) -> None:
        with contextlib.suppress(KernelError):
            await self.ask(request, Snapshot)

    def expect_drop(self, request: DropChannels) -> None:
        # From now on its snapshots are numbered as if it had obeyed.
        self._dropping, self.snapshot = request, request.applied_to(self.snapshot)

    async def ask(self, request: requests.Request, kind: type[T], *buffers: Any) -> T:
        # Shielded: the rank stays busy with the request, whether or not we still want the reply.
        return self.result(await asyncio.shield(self.post(request, *buffers)), kind)

    async def run_in_subshell(
        self, request: RunInSubshell, on_output: Callable[[Output], None] = lambda _: None
    ) -> Outcome:
        """Beside whatever its main thread is doing. Cancelling this interrupts the code."""
        ended: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

        def receive(event: SubshellOutput | SubshellEnded) -> None:
            if isinstance(event, SubshellOutput):
                on_output(event.output)
            else:
                ended.set_result(msgspec.convert(event.outcome, Outcome))

        self.feed.subshell_requests[request.token] = receive
        try:
            await self.ask(request, type(None))
            either: list[asyncio.Future[Any]] = [ended, self.gone]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self.feed.subshell_requests[request.token]
            if not ended.done():
                self.post(StopSubshell(request.token))
        if not ended.done():
            raise RankDied(f"rank {self.rank} died")
        return ended.result()

    async def download(self, size: int) -> AsyncIterator[tuple[int, Any]]:
        """The bytes that the rank has ready, by offset."""
        # One past the end, since a short chunk tells the rank that it can free them.
        for offset in range(0, size + 1, CHUNK_BYTES):
            [data] = (await asyncio.shield(self.post(Chunk(offset))))["buffers"]
            yield offset, data

    async def reach(self) -> None:
        """The controller drops what it gets for an engine that has not yet connected."""
        await self.feed.announced.wait()
        for queue in ("control", "mux"):
            pings: list[asyncio.Future[Message]] = []
            while not any(ping.done() for ping in pings):
                pings.append(self.request(queue, _PING, {}))
                patience = min(0.02 * len(pings), 1)
                await asyncio.wait(pings, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
            for ping in pings:
                ping.cancel()
        self.reachable = True
        while self._unsent:
            self._unsent.pop(0)()
        self._notify()

    def leave_unreplaced(self) -> None:
        self.die(Exited(self.spec.uid, 1))
        self.unreplaced, self.joined, self.snapshot = True, False, Snapshot()

    def die(self, exited: Exited, lost: Loss | None = None) -> None:
        if self.death:
            return
        last_op = exited.last_op
        seen = self.snapshot.where
        self.death = Death(exited, self.feed.last_words, seen, self.killed, lost)
        if last_op:
            summary = ChannelSummary(
                last_op.channel, (Op(last_op.seq, last_op.call, last_op.site),)
            )
            others = (t for t in self.snapshot.summaries if t.channel != last_op.channel)
            self.snapshot = msgspec.structs.replace(self.snapshot, summaries=(*others, summary))
        self.feed.announced.set()
        self.gone.set_result(None)
        for reply in list(self._unanswered):
            if not reply.done():
                reply.set_exception(RankDied(f"rank {self.rank} died"))
        self._notify()
