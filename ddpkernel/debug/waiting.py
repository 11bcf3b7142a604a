"""Waiting a short while for other ranks to do the same thing."""

import asyncio
import contextlib
from collections.abc import Callable


async def wait_briefly(
    condition: Callable[[], bool], changed: asyncio.Event, seconds: float
) -> None:
    async def until() -> None:
        while not condition():
            changed.clear()
            await changed.wait()

    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(until(), seconds)
