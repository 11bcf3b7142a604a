"""The requests of the main shell, served one at a time in the order that they came.

ipykernel's own queue won't do. It lets a widget's message overtake any request that awaits, as all
of ours do, and it stops dropping queued cells at the event loop's next turn.
"""

import asyncio
from collections import deque
from dataclasses import dataclass
from typing import Any

import zmq

Frames = list[zmq.Frame]


@dataclass(eq=False)
class Waiting:
    frames: Frames
    aborted: bool = False
    overtakes_by: object = None  # the subshell that it moves to, if a cell holds it up


class ShellQueue:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self.waiting: deque[Waiting] = deque()
        self._arrived = asyncio.Event()
        self.turn = asyncio.Lock()  # held by whoever has the ranks' main threads

    def put(self, frames: Frames) -> Waiting:
        self.waiting.append(Waiting(frames))
        self._arrived.set()
        return self.waiting[-1]

    @property
    def busy(self) -> bool:
        return bool(self.waiting) or self.turn.locked()

    def abort_waiting(self) -> None:
        """Drops every cell that has been sent so far. Other kinds of request are still served."""
        # Only reads: the error's reply must stay unsent, or the client's next cell could be caught.
        self._kernel.shell_stream.flush(zmq.POLLIN)
        for request in self.waiting:
            request.aborted = True

    async def serve(self) -> None:
        while await self._arrived.wait():
            async with self.turn:
                if not self.waiting:
                    self._arrived.clear()
                    continue
                request = self.waiting.popleft()
                self._kernel._aborting = request.aborted
                try:
                    await self._kernel.dispatch_shell(request.frames)
                except Exception:
                    self._kernel.log.exception("A request could not be served")
