"""Looks at the ranks while a cell runs, and accepts a verdict only when a second look agrees."""

import asyncio
import contextlib
from collections.abc import Callable

from traitlets.log import get_logger

from ddpkernel.cluster.cluster import Cluster
from ddpkernel.cluster.rank_handle import RankError, RankHandle
from ddpkernel.protocol.errors import RankDied
from ddpkernel.protocol.repair import GetSnapshot
from ddpkernel.protocol.snapshots import Site, Snapshot
from ddpkernel.protocol.verdicts import Activity, Mismatch, Verdict
from ddpkernel.recovery.diagnosis import Diagnosis, diagnose
from ddpkernel.recovery.settled import find_settled

_FIRST_LOOK = 0.25
_SLOWEST = 0.5
_QUICKEST = 0.005
_ANSWER_SECONDS = 0.25


async def take_snapshots(
    cluster: Cluster, deep: bool = False, patience: float = _ANSWER_SECONDS, last: bool = False
) -> set[int]:
    """Refreshes the ranks' snapshots, and returns those that answered in time.

    A rank that still owes an answer is left for the next look, unless this is the last.
    """

    async def ask(member: RankHandle) -> int | None:
        try:
            await member.ask(GetSnapshot(deep), Snapshot)
        except RankDied:
            return None
        except RankError as error:
            get_logger().warning("A rank could not be looked at: %s", error)
            return None
        return member.rank

    asked = [m for m in cluster.members if m.answering or (last and m.reachable and not m.death)]
    tasks = [asyncio.ensure_future(ask(member)) for member in asked]
    done = (await asyncio.wait(tasks, timeout=patience + 0.01 * len(tasks)))[0] if tasks else ()
    return {rank for task in done if (rank := task.result()) is not None}


class Poller:
    def __init__(
        self, cluster: Cluster, activity: Callable[[], dict[int, Activity]], drops: bool
    ) -> None:
        """Under --check it `drops` no channels, since their numbers are keys in the store."""
        self._cluster, self._activity, self._drops = cluster, activity, drops
        self.diagnosis: Diagnosis | None = None
        self.verdict: Verdict | None = None
        self.places: dict[int, Site | None] = {}  # of the ranks that answered
        self._pause = _FIRST_LOOK
        self._hurried = asyncio.Event()
        # Most cells end before the first look, and are spared the task.
        self._timer = asyncio.get_running_loop().call_later(_FIRST_LOOK, self._look_now)
        self._task: asyncio.Future[None] | None = None

    @property
    def fault(self) -> BaseException | None:
        task = self._task
        return task.exception() if task and task.done() and not task.cancelled() else None

    def hurry(self) -> None:
        """Something happened, so look now and often, then ease off again."""
        self._pause = _QUICKEST
        self._look_now()

    def stop(self) -> None:
        self._timer.cancel()
        if self._task:
            self._task.cancel()

    def drop_settled(self) -> None:
        if self._drops and not (self._cluster.unrepaired or self._cluster.dead()):
            self._cluster.drop_channels(find_settled(self._cluster.snapshots()))

    def _look_now(self) -> None:
        self._hurried.set()
        if not (self._task or self._timer.cancelled()):
            self._task = asyncio.ensure_future(self._run())
            self._task.add_done_callback(lambda _: self._cluster.changed.set())

    async def _run(self) -> None:
        suspect: Verdict | None = None
        while not self._timer.cancelled():  # before Python 3.12, wait_for can swallow a cancel
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._hurried.wait(), self._pause)
            self._hurried.clear()
            self._pause = min(self._pause * 1.5, _SLOWEST)
            if suspect:
                await asyncio.sleep(_time_to_confirm(suspect))
            answered = await take_snapshots(self._cluster, deep=isinstance(suspect, Mismatch))
            snapshots = self._cluster.snapshots()
            self.places = {rank: snapshots[rank].where for rank in answered}
            self.diagnosis = diagnose(snapshots, self._activity())
            verdict = self.diagnosis.verdict
            if verdict and suspect and _gist(verdict) == _gist(suspect):
                self.verdict = verdict if _witnesses(verdict) <= answered else self.verdict
            if verdict and not suspect:
                self._hurried.set()
            suspect = verdict
            if not verdict:
                self.drop_settled()
            self._cluster.changed.set()


def _time_to_confirm(verdict: Verdict) -> float:
    # A cycle may rest on a thread that was seen asleep for a moment, so it gets longer to break.
    return 0.0 if isinstance(verdict, Mismatch) else 0.4 if verdict.cycle else 0.03


def _gist(verdict: Verdict) -> object:
    if isinstance(verdict, Mismatch):
        return verdict.channel
    return {(wait.rank, wait.channel, wait.op.seq) for wait in verdict.waits}


def _witnesses(verdict: Verdict) -> set[int]:
    if isinstance(verdict, Mismatch):
        return set()  # it is on record, and can't be undone
    return {wait.rank for wait in verdict.waits}
