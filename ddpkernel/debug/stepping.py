"""Makes several ranks stop and step as one.

Whenever any rank is stopped, the client is soon shown a stop. So a step that waits in a
collective for a stopped rank never leaves the user with nothing to press.
"""

import asyncio
import contextlib
from collections.abc import Callable

from ddpkernel.debug.peer import Json, Peer
from ddpkernel.debug.waiting import wait_briefly
from ddpkernel.protocol.errors import KernelError

_GATHER_SECONDS = 0.5
_STEP_SECONDS = 3.0  # for the rank in view to finish its step, before the view moves on


def thread_of(rank: int) -> int:
    return rank + 1


class Stepping:
    def __init__(self, tell: Callable[[str, Json], None], notify: Callable[[], None]) -> None:
        self._tell, self._notify = tell, notify
        self.active: list[Peer] = []  # the ranks that stop in this cell
        self.view: Peer | None = None
        self.chosen: Peer | None = None  # to be in view from the next stop on
        self.shown = False
        self._stepped = False
        self._gathering: asyncio.Future[None] | None = None
        self._another_stopped = asyncio.Event()

    @property
    def stopped(self) -> list[Peer]:
        """The one in view first."""
        stopped = [peer for peer in self.active if peer.stop and not peer.member.death]
        return sorted(stopped, key=lambda peer: peer is not self.view)

    def on_stop(self, peer: Peer) -> None:
        self._another_stopped.set()
        self._notify()
        if not self.shown and (self._gathering is None or self._gathering.done()):
            self._gathering = asyncio.ensure_future(self._gather())

    async def _gather(self) -> None:
        await wait_briefly(
            lambda: len(self.stopped) == len(self.active), self._another_stopped, _GATHER_SECONDS
        )
        if self._stepped:
            await wait_briefly(
                lambda: self.view in self.stopped, self._another_stopped, _STEP_SECONDS
            )
        if stopped := self.stopped:
            self.view, self.shown = stopped[0], True
            assert self.view.stop is not None
            thread = {"threadId": thread_of(self.view.rank), "allThreadsStopped": False}
            self._tell("stopped", {**self.view.stop.event, **thread, "preserveFocusHint": False})

    async def resume(self, command: str) -> None:
        self._stepped = command != "continue"
        stopped, stop = self.stopped, self.view.stop if self.view else None
        for peer in self.active:
            if not self._stepped:
                peer.owed = []
            elif stop and not peer.stop:
                peer.owed.append((stop.place, command))
        self._withdraw()
        self.view, self.chosen = self.chosen or self.view, None
        with contextlib.suppress(KernelError):
            await asyncio.gather(*(peer.resume(command) for peer in stopped))
        self._notify()

    def end(self) -> None:
        """The cell is over, or its ranks have been told to stop."""
        for peer in self.active:
            peer.forget_stop()
        self._stepped = False
        self._withdraw()

    def _withdraw(self) -> None:
        if self._gathering:
            self._gathering.cancel()
            self._gathering = None
        if self.shown and self.view:
            self._tell(
                "continued", {"threadId": thread_of(self.view.rank), "allThreadsContinued": True}
            )
        self.shown = False
