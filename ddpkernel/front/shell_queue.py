"""The requests of the main shell, served one at a time in the order that they came.

ipykernel's own queue won't do. It lets a widget's message overtake any request that awaits, as all
of ours do, and it stops dropping queued cells at the event loop's next turn.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import zmq

Frames = list[zmq.Frame]


@dataclass(eq=False)
class Waiting:
    frames: Frames
    client: str
    aborted: bool = False
    overtakes_by: object = None  # the subshell that it moves to, if a cell holds it up


class ShellQueue:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self.waiting: deque[Waiting] = deque()
        self._arrived = asyncio.Event()
        self._unaware: set[str] = set()  # clients that may not have seen their cell's error yet
        self.turn = asyncio.Lock()  # held by whoever has the ranks' main threads

    def put(self, frames: Frames, client: str) -> Waiting:
        self.waiting.append(Waiting(frames, client))
        self._arrived.set()
        return self.waiting[-1]

    @property
    def busy(self) -> bool:
        return bool(self.waiting) or self.turn.locked()

    def abort_waiting(self, client: str) -> Callable[[bool], None]:
        """Drops every cell that has been sent so far. Other kinds of request are still served.

        A page may still be sending the rest of Run All. So its requests wait until the result is
        called with whether it has seen the error just now, and if so they are dropped too.
        """
        # Only reads: the error's reply must stay unsent, or the client's next cell could be caught.
        self._kernel.shell_stream.flush(zmq.POLLIN)
        for request in self.waiting:
            request.aborted = True
        self._unaware.add(client)

        def on_receipt(has_just_seen_it: bool) -> None:
            for request in self.waiting:
                request.aborted |= has_just_seen_it and request.client == client
            self._unaware.discard(client)
            self._arrived.set()

        return on_receipt

    async def serve(self) -> None:
        while await self._arrived.wait():
            async with self.turn:
                ready = (r for r in self.waiting if r.aborted or r.client not in self._unaware)
                if not (request := next(ready, None)):
                    self._arrived.clear()
                    continue
                self.waiting.remove(request)
                self._kernel._aborting = request.aborted
                try:
                    await self._kernel.dispatch_shell(request.frames)
                except Exception:
                    self._kernel.log.exception("A request could not be served")
