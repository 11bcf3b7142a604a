"""`%%rank N --gdb SYMBOL`: keeps gdb on a rank for one cell, and shows each hit."""

import asyncio
from collections.abc import Callable

from ddpkernel.cluster.cluster import Cluster
from ddpkernel.protocol.errors import UsageError
from ddpkernel.protocol.events import RankEvent, Warned, Write
from ddpkernel.protocol.stacks import Probe
from ddpkernel.render.sources import Sources
from ddpkernel.render.stacks import lines_of


class NativeBreakpoint:
    def __init__(
        self, cluster: Cluster, rank: int, symbol: str, hits: int, sources: Sources,
        show: Callable[[int, list[RankEvent]], None],
    ) -> None:  # fmt: skip
        self._rank, self._symbol, self._most = rank, symbol, hits
        self._sources, self._show = sources, show
        self._probe = cluster.probe(cluster.members[rank], Probe(symbol=symbol, hits=hits))
        self._reading: asyncio.Future[None] | None = None

    async def arm(self) -> None:
        finding = await self._probe.next()
        if finding and finding.unknown_symbol:
            await self._probe.next()  # gdb has let go
            raise UsageError(f"{finding.problem}.")
        if finding is None or finding.problem:
            problem = finding.problem if finding else "gdb ended"
            message = f"Running without gdb: {problem}. `ddpkernel stacks` shows Python stacks."
            self._show(self._rank, [Warned("UserWarning", message)])
        else:
            self._reading = asyncio.ensure_future(self._read())

    async def _read(self) -> None:
        hits = 0
        while finding := await self._probe.next():
            for thread in finding.threads:
                hits += 1
                head = (
                    f"{self._symbol}, hit {hits} of at most {self._most} (most recent call last):"
                )
                self._print("\n  ".join([head, *lines_of(thread, self._sources)]))
        if not hits:
            self._print(f"{self._symbol} was not called.")

    def _print(self, text: str) -> None:
        self._show(self._rank, [Write("stdout", text + "\n")])

    async def close(self) -> None:
        self._probe.stop()
        if self._reading:
            await asyncio.wait([self._reading], timeout=30)
