"""The ddpkernel that a host starts, and the host's connection to it. It runs on the host's loop."""

import asyncio
import atexit
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from traitlets.config import Config

from ddpkernel.compat.clients import OwnKernelManager, encryption
from ddpkernel.ports import Reservations
from ddpkernel.protocol.colab import IN_COLAB
from ddpkernel.protocol.errors import RankDied
from ddpkernel.protocol.network import LOOPBACK

Message = dict[str, Any]

_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.1
_START_SECONDS = 120


def is_colab() -> bool:
    return "google.colab" in sys.modules


@dataclass
class _Exchange:
    needs_reply: bool
    reply: Message = field(default_factory=dict)
    idle: bool = False
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    asking: asyncio.Future[None] | None = None


class Guest:
    def __init__(
        self, publish: Callable[[Message], None], ask: Callable[[Message], Awaitable[str]]
    ) -> None:
        self._publish, self._ask = publish, ask
        self._exchanges: dict[str, _Exchange] = {}
        self._subshells: dict[str, str] = {}  # by the host's
        self._control: dict[str, asyncio.Future[Message]] = {}
        self._readers: list[asyncio.Future[None]] = []
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self._ports = Reservations()
        config = Config(KernelManager={**encryption(), **self._ports.hold_for_a_kernel(LOOPBACK)})
        # No kernelspec has that name, so it runs the host's own Python.
        self._manager: Any = OwnKernelManager(config=config, kernel_name="ddpkernel-guest")
        self._client: Any = None
        self.ready = asyncio.ensure_future(self._start())

    async def _start(self) -> None:
        # However the host ends, and its agent then ends the ranks.
        die_with_host = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)
        environment = {**os.environ, **({IN_COLAB: "1"} if is_colab() else {})}
        await self._manager.start_kernel(
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=self._stderr,
            preexec_fn=die_with_host,
        )
        atexit.register(self._manager.cleanup_connection_file)
        client = self._client = self._manager.client()
        client.start_channels(hb=False)
        try:
            await client.wait_for_ready(_START_SECONDS)
        except RuntimeError:
            raise self._ended("could not start") from None
        self._readers = [
            asyncio.ensure_future(_read(channel, receive))
            for channel, receive in (
                (client.iopub_channel, self._on_output),
                (client.shell_channel, self._on_reply),
                (client.stdin_channel, self._on_prompt),
                (client.control_channel, self._on_control),
            )
        ]

    def _ended(self, how: str) -> RankDied:
        self._stderr.seek(0)
        said = self._stderr.read()[-2000:].decode(errors="replace").strip()
        return RankDied(f"the ranks' kernel {how}. The next cell starts a new one.\n{said}".strip())

    async def serve(self, request: Message) -> Message:
        """Returns the reply, once all output is out. Keeping the header gives output its parent."""
        await asyncio.shield(self.ready)
        header = dict(request["header"])
        if subshell := header.get("subshell_id"):
            header["subshell_id"] = await self._subshell_for(subshell)
        exchange = _Exchange(request["msg_type"].endswith("_request"))
        self._exchanges[header["msg_id"]] = exchange
        message = {**request, "header": header, "parent_header": {}}
        try:
            socket = self._client.shell_channel.socket
            self._client.session.send(socket, message, buffers=request.get("buffers"))
            await self._unless_it_ends(exchange.ended.wait())
        finally:
            del self._exchanges[header["msg_id"]]
            if exchange.asking:
                exchange.asking.cancel()
        return exchange.reply

    async def interrupt(self, request_id: str) -> None:
        if exchange := self._exchanges.get(request_id):
            await exchange.begun.wait()  # or it would find nothing to stop
            await self._ask_control("interrupt_request")

    async def close(self) -> None:
        await asyncio.wait([self.ready])
        self.ready.exception()
        for reader in self._readers:
            reader.cancel()
        if self._client:
            self._client.stop_channels()
            await self._manager.shutdown_kernel(now=not await self._manager.is_alive())
        atexit.unregister(self._manager.cleanup_connection_file)
        self._ports.close()

    async def _unless_it_ends(self, work: Awaitable[Any]) -> Any:
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
                if not await self._manager.is_alive():
                    raise self._ended("has ended, and all variables are lost")
        finally:
            task.cancel()
        return task.result()

    async def _subshell_for(self, hosts: str) -> str:
        if hosts not in self._subshells:
            reply = await self._ask_control("create_subshell_request")
            self._subshells[hosts] = reply["subshell_id"]
        return self._subshells[hosts]

    async def _ask_control(self, kind: str) -> Message:
        message = self._client.session.msg(kind, {})
        reply = self._control[message["msg_id"]] = asyncio.get_running_loop().create_future()
        self._client.control_channel.send(message)
        return dict(await self._unless_it_ends(reply))

    def _on_control(self, message: Message) -> None:
        reply = self._control.pop(message["parent_header"].get("msg_id"), None)
        if reply and not reply.done():
            reply.set_result(message["content"])

    def _exchange_of(self, message: Message) -> _Exchange:
        return self._exchanges.get(message["parent_header"].get("msg_id")) or _Exchange(False)

    def _on_output(self, message: Message) -> None:
        if message["msg_type"] == "status":
            exchange = self._exchange_of(message)
            exchange.begun.set()
            exchange.idle = message["content"]["execution_state"] == "idle"
            _end_if_complete(exchange)
        elif message["msg_type"] not in ("execute_input", "iopub_welcome", "shutdown_reply"):
            self._publish(message)

    def _on_reply(self, message: Message) -> None:
        exchange = self._exchange_of(message)
        exchange.reply = message["content"]
        _end_if_complete(exchange)

    def _on_prompt(self, message: Message) -> None:
        async def answer() -> None:
            self._client.input(await self._ask(message["content"]))

        exchange = self._exchange_of(message)
        if exchange.asking:
            exchange.asking.cancel()
        exchange.asking = asyncio.ensure_future(answer())


def _end_if_complete(exchange: _Exchange) -> None:
    if exchange.idle and (exchange.reply or not exchange.needs_reply):
        exchange.ended.set()


async def _read(channel: Any, receive: Callable[[Message], None]) -> None:
    while True:
        receive(await channel.get_msg())
        await asyncio.sleep(0)  # or a flood would keep the host from an interrupt
