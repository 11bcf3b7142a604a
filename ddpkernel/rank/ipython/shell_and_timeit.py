"""IPython's commands that go wrong if every rank acts alone: shell commands and %timeit."""

import os
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from ddpkernel.protocol.execute import Execute
from ddpkernel.protocol.snapshots import Site
from ddpkernel.rank import frames, patches
from ddpkernel.rank.collectives.op_log import OpLog
from ddpkernel.rank.collectives.rendezvous import Rendezvous
from ddpkernel.rank.environment import Environment

_LEADER_SECONDS = 1.0
_TIMEIT_ENOUGH = 0.2  # %timeit grows its loop until a run takes this long


class ShellAndTimeit:
    def __init__(
        self, op_log: OpLog, rendezvous: Rendezvous, local_rank: int, environment: Environment
    ) -> None:
        self._environment = environment
        self._op_log, self._rendezvous, self._leads = op_log, rendezvous, local_rank == 0
        self._request: Execute | None = None
        self._seen: Counter[tuple[str, Site | None]] = Counter()
        self._pid, self._host = os.getpid(), os.environ["GROUP_RANK"]
        patches.wrap("ipykernel.zmqshell:system", lambda real: partial(self._once_per_host, real))
        patches.wrap("IPython.core.magics.execution:Timer.timeit", self._agreeing_timeit)

    def _agreeing_timeit(self, real: Callable[..., float]) -> Callable[..., float]:
        op_log = self._op_log

        def timeit_in_step(timer: Any, *args: Any, **kwargs: Any) -> float:
            issued, seconds = op_log.issued, real(timer, *args, **kwargs)
            tuning = sys._getframe(1).f_code.co_name == "timeit"
            return self._agree(seconds) if tuning and op_log.issued != issued else seconds

        return timeit_in_step

    def begin(self, request: Execute) -> None:
        self._request, self._seen = request, Counter()

    def _key(self, kind: str) -> str | None:
        """Equal on ranks that reach the same line for the same time."""
        if self._request is None or frames.in_user_thread() or os.getpid() != self._pid:
            return None
        site = frames.site_of(frames.cell_frame(sys._getframe()))
        self._seen[kind, site] += 1
        return f"{kind}/{self._request.token}/{site}/{self._seen[kind, site]}"

    def _agree(self, seconds: float) -> float:
        """The first rank to finish a trial decides for all whether the loop is long enough."""
        key, enough = self._key("timeit"), seconds >= _TIMEIT_ENOUGH
        if key is None or self._rendezvous.agrees(key, enough):
            return seconds
        return _TIMEIT_ENOUGH * (0.99 if enough else 1)

    def _once_per_host(self, system: Callable[[str], int | None], command: str) -> int | None:
        # For a command inside a block. The front gives one at the top level to a single rank.
        request = self._request
        if request is None or request.chosen or frames.in_subshell():
            return system(command)
        callers = (f for f in frames.walk(sys._getframe()) if f.f_code.co_filename == request.file)
        if any(frame.f_lineno in request.chosen_lines for frame in callers):
            return system(command)
        with self._environment.as_in_a_terminal(command):
            return self._on_the_first_to_come(system, command)

    def _on_the_first_to_come(
        self, system: Callable[[str], int | None], command: str
    ) -> int | None:
        rendezvous = self._rendezvous
        # One that a rank has filled in with its own values is that rank's own.
        text = zlib.crc32(command.encode(errors="replace"))
        if (key := self._key(f"shell{self._host}-{text}")) is None:
            return system(command)
        store, deadline = rendezvous.store(key), time.monotonic() + _LEADER_SECONDS
        if not self._leads:  # so that runs repeat, the first rank goes if it comes at all
            rendezvous.wait_until(lambda: store.check(["claimed"]) or time.monotonic() > deadline)
        if store.add("claimed", 1) > 1:
            rendezvous.wait_until(lambda: store.check(["status"]))
            return int(store.get("status"))
        status: int | None = 1
        try:
            status = system(command)
        finally:
            store.set("status", str(status or 0))
        return status
