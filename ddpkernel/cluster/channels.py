"""Requests to engines, through the controller's queues."""

import asyncio
import hmac
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import zmq
import zmq.asyncio
from jupyter_client.session import Session

from ddpkernel.compat import curve
from ddpkernel.protocol.events import pack
from ddpkernel.protocol.network import EVERYWHERE, LOOPBACK
from ddpkernel.protocol.requests import PUSH

Message = dict[str, Any]


class Channels:
    """Sockets of our own, because ipyparallel's Client passes only the messages that it knows."""

    def __init__(self, connection: dict[str, Any], on_push: Callable[[str, Message], None]) -> None:
        self._on_push = on_push
        self._session = Session(
            key=connection["key"].encode(),
            signature_scheme=connection["signature_scheme"],
            digest_history_size=0,
        )
        self._session.pack = pack
        self._replies: dict[str, asyncio.Future[Message]] = {}
        self._sockets = {name: _connect(connection, name) for name in ("mux", "control")}
        self._readers = [asyncio.ensure_future(self._read(s)) for s in self._sockets.values()]

    def prepare(
        self, queue: str, engine: str, kind: str, content: Message, buffers: Sequence[Any] = ()
    ) -> tuple[asyncio.Future[Message], Callable[[], None]]:
        """A request's reply, and the function that sends the request."""
        message = self._session.msg(kind, content)
        frames = self._session.serialize(message, ident=engine.encode())
        reply = self._replies[message["msg_id"]] = asyncio.get_running_loop().create_future()
        reply.add_done_callback(lambda _: self._replies.pop(message["msg_id"], None))

        def send() -> None:
            if not self._sockets[queue].closed:
                self._sockets[queue].send_multipart([*frames, *buffers])

        return reply, send

    async def _read(self, socket: zmq.asyncio.Socket) -> None:
        while True:
            frames: Any = self._session.feed_identities(await socket.recv_multipart())[1]
            if not hmac.compare_digest(frames[0], self._session.sign(frames[1:5])):
                continue
            # Session.deserialize would spend most of its time on dates.
            header, parent, _, content = (msgspec.json.decode(f) for f in frames[1:5])
            message = {"content": content, "buffers": frames[5:]}
            reply = self._replies.get(parent.get("msg_id"))
            if reply is not None and not reply.done():
                reply.set_result(message)
            elif header["msg_type"] == PUSH:
                self._on_push(header["session"], content)

    def close(self) -> None:
        for reader in self._readers:
            reader.cancel()
        for socket in self._sockets.values():
            socket.close()


def _connect(connection: dict[str, Any], queue: str) -> zmq.asyncio.Socket:
    context, key = zmq.asyncio.Context.instance(), connection["curve_serverkey"]
    socket: zmq.asyncio.Socket = curve.client(context, key, sndhwm=0, rcvhwm=0, reconnect_ivl=10)
    socket.connect(f"{connection['interface'].replace(EVERYWHERE, LOOPBACK)}:{connection[queue]}")
    return socket
