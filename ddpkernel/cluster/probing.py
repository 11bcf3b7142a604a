"""A probe that a host agent is running for us."""

import asyncio
from collections.abc import Callable

import msgspec

from ddpkernel.protocol.stacks import Finding


class RunningProbe:
    def __init__(self, stop: Callable[[], None]) -> None:
        self.stop = stop
        self._findings: asyncio.Queue[Finding | None] = asyncio.Queue()
        self._partial = b""

    def feed(self, data: bytes) -> None:
        # No data means that it has ended.
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in lines:
            self._findings.put_nowait(msgspec.json.decode(line, type=Finding))
        if not data:
            self._findings.put_nowait(None)

    async def next(self) -> Finding | None:
        return await self._findings.get()
