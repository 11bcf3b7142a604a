"""One rank's process, as the front sees it."""

import asyncio
import codecs
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, TypeVar

import msgspec

from ddpkernel.cluster.channels import Channels, Message
from ddpkernel.cluster.fleet import Host
from ddpkernel.model import requests
from ddpkernel.model.errors import KernelError, RankDied
from ddpkernel.model.events import Event, EventReader, Mark, RawWrite, Relay, Write
from ddpkernel.model.hosts import Emitted, Exited, RankSpec
from ddpkernel.model.incidents import Death, Loss
from ddpkernel.model.snapshots import Op, Snapshot, Tally

T = TypeVar("T")

_LAST_WORDS = 4000
_Decoder = codecs.getincrementaldecoder("utf-8")


class RankError(KernelError):
    """A rank could not serve a request."""


class Member:
    def __init__(
        self, spec: RankSpec, host: Host, channels: Channels, notify: Callable[[], None]
    ) -> None:
        self.spec, self.rank, self.host = spec, spec.rank, host
        self._channels, self._notify = channels, notify
        self.pid = 0
        self.reachable = False
        self.joined = False  # has the default group
        self.death: Death | None = None
        self.vacant = False  # its death has been told, and its host is still away
        self.gone: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.on_push: Callable[[Message], None] = lambda content: None
        self.killed = False
        self.snapshot = Snapshot()
        self.seconds: float | None = None  # in its last cell
        self.ended = ""  # the token of the last request whose output has all arrived
        self._announced = asyncio.Event()
        self._muted = True  # start-up and repairs show only if the rank dies in them
        self._last_words = ""
        self._events = EventReader()
        self._decoders = {name: _Decoder("replace") for name in ("stdout", "stderr")}
        self._unanswered: dict[asyncio.Future[Message], str] = {}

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
        reply = self._channels.request(queue, self.spec.uid, kind, content, buffers)
        self._unanswered[reply] = queue
        reply.add_done_callback(self._answered)
        if self.death:
            reply.set_exception(RankDied(f"rank {self.rank} died"))
        return reply

    def tell(self, relay: Relay) -> None:
        """Passes on a message that has no reply."""
        self._channels.send("mux", self.spec.uid, relay.msg_type, relay.content, relay.buffers)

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
        if isinstance(snapshot, Snapshot) and snapshot.serial > self.snapshot.serial:
            self.snapshot = snapshot
        return result

    async def ask(self, request: requests.Request, kind: type[T], *buffers: Any) -> T:
        # Shielded: the rank stays busy with the request, whether or not we still want the reply.
        return self.result(await asyncio.shield(self.post(request, *buffers)), kind)

    async def download(self, size: int) -> AsyncIterator[tuple[int, Any]]:
        """The bytes that the rank has ready, by offset."""
        # One past the end, since a short chunk tells the rank that it can free them.
        for offset in range(0, size + 1, requests.CHUNK_BYTES):
            [data] = (await asyncio.shield(self.post(requests.Chunk(offset))))["buffers"]
            yield offset, data

    async def reach(self) -> None:
        """The controller drops what it gets for an engine that has not yet connected."""
        await self._announced.wait()
        for queue in ("control", "mux"):
            pings: list[asyncio.Future[Message]] = []
            while not any(ping.done() for ping in pings):
                pings.append(self.request(queue, "connect_request", {}))
                patience = min(0.02 * len(pings), 1)
                await asyncio.wait(pings, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
            for ping in pings:
                ping.cancel()
        self.reachable = True
        self._notify()

    def read(self, emitted: Emitted) -> list[Event]:
        """The events to show, from a piece of its output."""
        events = self._events.feed(emitted.journal)
        for stream, data in (("stdout", emitted.stdout), ("stderr", emitted.stderr)):
            if data:
                events.append(RawWrite(stream, self._decoders[stream].decode(data)))
        shown: list[Event] = []
        start = 0
        for at in [at for at, event in enumerate(events) if type(event) is Mark]:
            shown += self._audible(events[start:at]) + self._passed(events[at])  # type: ignore[arg-type]
            start = at + 1
        return shown + self._audible(events[start:])

    def _audible(self, events: list[Event]) -> list[Event]:
        texts = (event.text for event in events[-64:] if isinstance(event, Write | RawWrite))
        self._last_words = (self._last_words + "".join(texts))[-_LAST_WORDS:]
        return [event for event in events if type(event) is Relay] if self._muted else events

    def _passed(self, mark: Mark) -> list[Event]:
        if mark.name == "ready":
            self._announced.set()
        elif mark.name == "begin":
            self._last_words = ""
        elif mark.name == "end":
            self.ended = mark.token
            self._notify()
        self._muted = mark.name in ("ready", "mute")
        halves = (
            (name, decoder.decode(b"", final=True)) for name, decoder in self._decoders.items()
        )
        return [RawWrite(name, text) for name, text in halves if text]

    def die(self, exited: Exited, lost: Loss | None = None) -> None:
        if self.death:
            return
        last_op = exited.last_op
        seen = self.snapshot.where
        self.death = Death(exited, self._last_words, seen, self.killed, lost)
        if last_op:
            tally = Tally(last_op.channel, (Op(last_op.seq, last_op.call, last_op.site),))
            others = (t for t in self.snapshot.tallies if t.channel != last_op.channel)
            self.snapshot = msgspec.structs.replace(self.snapshot, tallies=(*others, tally))
        self._announced.set()
        self.gone.set_result(None)
        for reply in list(self._unanswered):
            if not reply.done():
                reply.set_exception(RankDied(f"rank {self.rank} died"))
        self._notify()
