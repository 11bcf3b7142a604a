"""Holds the ranks just before the same optimizer step, while a subshell's code runs on them.

A new learning rate that one rank got a step before another would part their weights for good.
"""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator

from ddpkernel.cluster.rank_handle import RankHandle
from ddpkernel.protocol.errors import KernelError
from ddpkernel.protocol.training import MeetAt, Progress

_POLL_SECONDS = 0.01


class Pause:
    def __init__(self, members: list[RankHandle], patience: float, lease: float) -> None:
        """Ranks get `patience` seconds to line up, and then wait for `lease` more at most."""
        self._patience = patience
        self._members, self._token = members, uuid.uuid4().hex
        self._give_up = time.monotonic() + patience
        self._end = self._give_up + lease
        self._progress: dict[int, Progress] = {}

    @property
    def answering(self) -> list[RankHandle]:
        return [member for member in self._members if member.rank in self._progress]

    @property
    def held(self) -> bool:
        """Whether the ranks that train together, even now, all wait before the same step."""
        places = [(one.begun, one.paused) for one in self._training().values()]
        level = len(set(places)) == 1 and places[0][1]
        return len(places) < 2 or (level and time.monotonic() < self._end)

    def _worth_waiting(self) -> bool:
        # Not for a rank that has taken no step for longer than we would wait.
        late = (one for one in self._training().values() if not one.paused)
        stalled = any(one.idle > self._patience for one in late if one.begun)
        return not (self.held or stalled) and time.monotonic() < self._give_up

    @contextlib.asynccontextmanager
    async def holding(self) -> AsyncIterator[None]:
        try:
            await self._ask(self._members, None)
            while self._worth_waiting():
                await self._ask(self.answering, max(p.begun for p in self._training().values()))
                await asyncio.sleep(0 if self.held else _POLL_SECONDS)
            yield
        finally:
            for member in self._members:
                member.post(MeetAt("pause", self._token, None))

    def _training(self) -> dict[int, Progress]:
        together = {rank: one for rank, one in self._progress.items() if one.communicated}
        furthest = max((one.begun for one in together.values()), default=0)
        return {rank: one for rank, one in together.items() if one.begun or furthest == 1}

    async def _ask(self, members: list[RankHandle], limit: int | None) -> None:
        request = MeetAt("pause", self._token, limit, self._end - time.monotonic())

        async def ask(member: RankHandle) -> None:
            with contextlib.suppress(KernelError):  # it has died
                self._progress[member.rank] = await member.ask(request, Progress)

        patience = max(self._give_up - time.monotonic(), _POLL_SECONDS)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.gather(*map(ask, members)), patience)
