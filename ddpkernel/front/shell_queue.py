"""The requests on the shell channel, served one at a time in the order that they came.

ipykernel's own queue won't do. It lets a widget's message overtake any request that awaits, as all
of ours do, and it stops dropping queued cells at the event loop's next turn.
"""

import asyncio
import contextlib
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
        self._unserved = 0
        self.turn = asyncio.Lock()  # held by whoever has the ranks' main threads

    def listen(self) -> None:
        self._kernel.shell_stream.on_recv(self._receive, copy=False)

    def _receive(self, frames: Frames) -> None:
        if not self._overtakes(frames):
            self._unserved += 1
            self._waiting.put_nowait(frames)

    @property
    def busy(self) -> bool:
        return self._unserved > 0

    async def emptied(self, seconds: float) -> bool:
        """Whether all that was sent has been served within that time."""
        if self.busy:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._waiting.join(), seconds)
        return not self.busy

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
                async with self.turn:
                    await self._kernel.dispatch_shell(frames)
            except Exception:
                self._kernel.log.exception("A request could not be served")
            self._unserved -= 1
            self._waiting.task_done()
