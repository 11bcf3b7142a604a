"""The requests on the shell channel, served one at a time in the order that they came.

ipykernel's own queue won't do. It lets a widget's message overtake any request that awaits, as all
of ours do, and it stops dropping queued cells at the event loop's next turn.
"""

import asyncio
from collections.abc import Callable
from typing import Any

import zmq

Frames = list[zmq.Frame]


class ShellQueue:
    def __init__(self, kernel: Any, overtakes: Callable[[Frames], bool]) -> None:
        """`overtakes` sees each message on arrival, and returns whether it has dealt with it."""
        self._kernel, self._overtakes = kernel, overtakes
        self._waiting: asyncio.Queue[Frames] = asyncio.Queue()
        self._to_abort = 0  # how many of the waiting requests came before the last error
        kernel.shell_stream.on_recv(self._receive, copy=False)

    def _receive(self, frames: Frames) -> None:
        if not self._overtakes(frames):
            self._waiting.put_nowait(frames)

    def abort_waiting(self) -> None:
        """Drops every cell that has been sent so far. Other kinds of request are still served."""
        # Only reads: the error's reply must stay unsent, or the client's next cell could be caught.
        self._kernel.shell_stream.flush(zmq.POLLIN)
        self._to_abort = self._waiting.qsize()

    async def serve(self) -> None:
        while True:
            frames = await self._waiting.get()
            self._kernel._aborting = self._to_abort > 0
            self._to_abort = max(self._to_abort - 1, 0)
            try:
                await self._kernel.dispatch_shell(frames)
            except Exception:
                self._kernel.log.exception("A request could not be served")
