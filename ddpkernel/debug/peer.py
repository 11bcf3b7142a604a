"""The debug session with one rank's debugpy."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ddpkernel.cluster.rank_handle import RankHandle
from ddpkernel.protocol.debug import Dap
from ddpkernel.protocol.errors import KernelError

Json = dict[str, Any]


class DapError(KernelError):
    """A request that failed, with the words for the client."""


@dataclass
class Stop:
    event: Json
    frames: list[Json]

    @property
    def place(self) -> tuple[str, int]:
        return (
            (self.frames[0]["source"].get("path"), self.frames[0]["line"])
            if self.frames
            else ("", 0)
        )


class Peer:
    def __init__(self, member: RankHandle, cells: str, on_stop: Callable[["Peer"], None]) -> None:
        self.member, self.rank = member, member.rank
        self._cells, self._on_stop = cells, on_stop
        self.stop: Stop | None = None
        # Steps that the others took while this rank was on its way, by where they took them.
        self.owed: list[tuple[tuple[str, int], str]] = []
        self._numbers = itertools.count(1)
        self._responses: dict[int, asyncio.Future[Json]] = {}
        self._attached = False
        self._sent: dict[str, Json] = {}
        self._syncing = asyncio.Lock()
        self._stopping: asyncio.Future[None] | None = None
        member.on_push = self._receive

    async def request(self, command: str, arguments: Json | None = None) -> Json:
        number = next(self._numbers)
        message = {
            "seq": number,
            "type": "request",
            "command": command,
            "arguments": arguments or {},
        }
        response = self._responses[number] = asyncio.get_running_loop().create_future()
        try:
            await self.member.ask(Dap(message), type(None))
            await asyncio.wait([response, self.member.gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._responses[number]
        if not response.done():
            raise DapError(f"Rank {self.rank} has died.")
        if not response.result().get("success"):
            raise DapError(response.result().get("message", f"{command} failed"))
        return response.result().get("body") or {}

    async def sync(self, breakpoints: Mapping[str, Json], exceptions: Json) -> None:
        """Attaches if need be, and sends whatever has changed."""
        async with self._syncing:
            if not self._attached:
                await self.request("initialize", {"adapterID": "python", "pathFormat": "path"})
                await self.request("attach")  # the rank fills in what only it knows
                await self.request("configurationDone")
                self._attached = True
            for path in (self._sent.keys() | breakpoints.keys()) - {""}:
                wanted = breakpoints.get(path, {"source": {"path": path}, "breakpoints": []})
                await self._send_changed(path, "setBreakpoints", wanted)
            await self._send_changed("", "setExceptionBreakpoints", exceptions)

    async def _send_changed(self, key: str, command: str, arguments: Json) -> None:
        if self._sent.get(key) != arguments:
            await self.request(command, arguments)
            self._sent[key] = arguments

    async def resume(self, command: str) -> None:
        if stop := self.stop:
            self.stop = None
            await self.request(command, {"threadId": stop.event["threadId"]})

    async def pause(self) -> None:
        threads = (await self.request("threads"))["threads"]
        main = next(thread for thread in threads if thread["name"] == "MainThread")
        await self.request("pause", {"threadId": main["id"]})

    def forget_stop(self) -> None:
        if self._stopping:
            self._stopping.cancel()
        self.stop, self.owed = None, []

    def _receive(self, message: Json) -> None:
        if response := self._responses.get(message.get("request_seq", 0)):
            response.set_result(message)
        elif message.get("event") == "stopped":
            self._stopping = asyncio.ensure_future(self._stopped(message["body"]))

    async def _stopped(self, event: Json) -> None:
        with contextlib.suppress(KernelError):
            trace = await self.request("stackTrace", {"threadId": event["threadId"]})
            frames = [f for f in trace["stackFrames"] if "/ddpkernel/rank/" not in _path(f)]
            in_cells = [
                at for at, frame in enumerate(frames, 1) if _path(frame).startswith(self._cells)
            ]
            for at in in_cells:  # the file is on the kernel's machine, even if not on the rank's
                frames[at - 1]["source"]["sourceReference"] = 0
            self.stop = Stop(event, frames[: in_cells[-1]] if in_cells else frames)
            if event["reason"] == "step" and not in_cells:
                await self.resume("stepOut")  # between two statements, in code that IPython calls
            elif self.owed and self.owed[0][0] == self.stop.place:
                await self.resume(self.owed.pop(0)[1])
            else:
                self.owed = []
                self._on_stop(self)


def _path(frame: Json) -> str:
    return str(frame.get("source", {}).get("path", ""))
