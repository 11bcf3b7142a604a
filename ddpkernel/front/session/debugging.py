"""Everything that can stop a rank or ask the user something while a cell runs."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from ddpkernel.debug.listener import Listener
from ddpkernel.debug.prompts import PromptQueue
from ddpkernel.debug.router import Router
from ddpkernel.front.publish.publisher import Publisher
from ddpkernel.front.session.session import Session
from ddpkernel.protocol.events import Prompt
from ddpkernel.protocol.ranksets import Ranks


class Stops(NamedTuple):
    traced: set[int]  # by the visual debugger
    prompting: set[int]  # where breakpoint() opens pdb


class Debugging:
    def __init__(
        self, session: Session, publisher: Publisher, ask: Callable[[str, bool], Awaitable[str]]
    ) -> None:
        self._session, self._publisher, self._ask = session, publisher, ask
        self.router = Router(lambda: session.cluster)
        self.listener = Listener(self.router)
        self.culprits: Ranks = (0,)  # of the last failure, for %debug and %tb
        self._prompts: PromptQueue | None = None

    @contextlib.asynccontextmanager
    async def cell(self, code: str, selected: Ranks) -> AsyncIterator[Stops]:
        router = self.router
        try:
            async with self.prompts(selected):
                traced = await router.begin_cell(code, selected)
                # With the visual debugger on some ranks, the others run on.
                chosen = selected if router.chosen is None else router.chosen
                yield Stops(traced, set() if traced else set(chosen))
        finally:
            router.end_cell()

    @contextlib.asynccontextmanager
    async def prompts(self, selected: Ranks) -> AsyncIterator[None]:
        self._prompts = PromptQueue(
            self._session.cluster, selected, self._put, self._publisher.echo
        )
        try:
            yield
        finally:
            self.release()
            self._prompts = None

    def prompt(self, rank: int, prompt: Prompt) -> None:
        if self._prompts:
            self._prompts.add(rank, prompt)

    def paused(self) -> set[int]:
        paused = self.router.paused | (self._prompts.paused if self._prompts else set())
        return paused - {member.rank for member in self._session.cluster.dead()}

    def release(self) -> None:
        self.router.release()
        if self._prompts:
            self._prompts.close()

    async def _put(self, text: str, password: bool) -> str:
        with self._publisher.asking():
            return await self._ask(text, password)
