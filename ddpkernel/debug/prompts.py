"""Puts the ranks' input() and pdb prompts to the user, one at a time."""

import asyncio
import re
from collections.abc import Awaitable, Callable

from ddpkernel.cluster.cluster import Cluster
from ddpkernel.debug.waiting import wait_briefly
from ddpkernel.protocol.debug import Answer
from ddpkernel.protocol.events import Prompt
from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.render.labels import label

_GATHER_SECONDS = 0.3
# A rank that steps over a collective can't come back until the others have had their turn.
# Any other command seldom needs them, and the next prompt is expected from the same rank.
_FLOOR_SECONDS_IF_RUNNING, _FLOOR_SECONDS = 0.7, 5.0
_RUNS_ON = re.compile(r"\s*(n|next|s|step|r|return|c|cont|continue|(unt|until)\b.*)?\s*")


class PromptQueue:
    # For one run of code on the `selected` ranks.

    def __init__(
        self,
        cluster: Cluster,
        selected: Ranks,
        ask: Callable[[str, bool], Awaitable[str]],
        echo: Callable[[int, str], None],
    ) -> None:
        self._cluster, self._selected, self._ask, self._echo = cluster, selected, ask, echo
        self._waiting: dict[int, Prompt] = {}
        self._answers: dict[Prompt, str] = {}
        self._arrived = asyncio.Event()
        self._floor: int | None = None
        self._floor_seconds = _FLOOR_SECONDS
        self._serving: asyncio.Future[None] | None = None

    @property
    def paused(self) -> set[int]:
        return {rank for rank, prompt in self._waiting.items() if prompt.debugger}

    def add(self, rank: int, prompt: Prompt) -> None:
        self._waiting[rank] = prompt
        self._hand_out()
        self._arrived.set()
        self._cluster.changed.set()
        if self._waiting and (self._serving is None or self._serving.done()):
            self._serving = asyncio.ensure_future(self._serve())

    def close(self) -> None:
        self._waiting.clear()
        if self._serving:
            self._serving.cancel()

    async def _serve(self) -> None:
        while self._waiting:
            if self._floor is None:
                await wait_briefly(
                    lambda: len(self._waiting) >= len(self._selected),
                    self._arrived,
                    _GATHER_SECONDS,
                )
            else:
                await wait_briefly(
                    lambda: self._floor in self._waiting, self._arrived, self._floor_seconds
                )
            # Otherwise the rank that has waited longest, or at first the lowest.
            fair = min(self._waiting, key=lambda rank: (self._waiting[rank].number, rank))
            rank = self._floor if self._floor in self._waiting else fair
            assert rank is not None
            await self._put(rank, self._waiting[rank])

    async def _put(self, rank: int, prompt: Prompt) -> None:
        alike = tuple(sorted(r for r, other in self._waiting.items() if other == prompt))
        ranks = (rank,) if prompt.debugger else alike
        labelled = prompt.debugger or ranks != self._selected
        answer = await self._ask(
            (f"{label(ranks)} " if labelled else "") + prompt.text, prompt.password
        )
        self._floor = rank if prompt.debugger else None
        if prompt.debugger:
            running = _RUNS_ON.fullmatch(answer)
            self._floor_seconds = _FLOOR_SECONDS_IF_RUNNING if running else _FLOOR_SECONDS
            self._echo(rank, f"{prompt.text}{answer}\n")
            self._answer(rank, answer)
        else:
            self._answers[prompt] = answer  # for slower ranks too
            self._hand_out()

    def _hand_out(self) -> None:
        for rank, prompt in list(self._waiting.items()):
            if prompt in self._answers:
                self._answer(rank, self._answers[prompt])

    def _answer(self, rank: int, text: str) -> None:
        self._cluster.members[rank].post(Answer(self._waiting.pop(rank).number, text))
        self._cluster.changed.set()
