"""Puts the ranks' samples of a step together, and finds from them who waits for what."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from ddpkernel.protocol.progress import Pace, Sample

ByRank = dict[int, Sample]

_PATIENCE_SECONDS = 3.0
_SMOOTHED_OVER = 6


class Gathering:
    """A step is complete once all ranks that train have sampled it."""

    def __init__(self, ranks: Collection[int]) -> None:
        self._expected = set(ranks)
        self._open: dict[tuple[int, str, int], tuple[float, ByRank]] = {}

    def add(self, rank: int, sample: Sample, now: float) -> Iterator[ByRank]:
        key = sample.run, sample.optimizer, sample.step
        self._expected.add(rank)
        self._open.setdefault(key, (now, {}))[1][rank] = sample
        if next(iter(self._open.values()))[0] < now - _PATIENCE_SECONDS and len(self._open) > 2:
            self._expect_those_heard()
        return self._complete()

    def rest(self) -> Iterator[ByRank]:
        self._expect_those_heard()
        return self._complete()

    def _expect_those_heard(self) -> None:
        self._expected = {rank for _, by_rank in self._open.values() for rank in by_rank}

    def _complete(self) -> Iterator[ByRank]:
        for key in [
            key for key, (_, found) in self._open.items() if len(found) >= len(self._expected)
        ]:
            if key in self._open:
                yield dict(sorted(self._open.pop(key)[1].items()))
                # Only some ranks chose those, and their mean would be another's.
                self._open = {k: v for k, v in self._open.items() if k[:2] != key[:2] or k > key}
        while len(self._open) > 200:
            del self._open[next(iter(self._open))]


def waits(paces: Mapping[int, Pace]) -> dict[int, float]:
    """Each rank's seconds between issuing an operation and the last rank's doing so.

    One that has gone on to issue another by then was not waiting.
    """
    latest: dict[int, float] = {}
    for key, when in (one for pace in paces.values() for one in pace.operations):
        latest[key] = max(latest.get(key, when), when)
    found = dict.fromkeys(paces, 0.0)
    for rank, pace in paces.items():
        own = sorted(pace.operations, key=lambda one: one[1])
        for (key, when), (_, following) in pairwise([*own, (0, 0.0)]):
            if following - when >= 0.9 * (latest[key] - when):  # clocks agree only roughly
                found[rank] += max(min(latest[key], following) - when, 0.0)
    return found


class Use(NamedTuple):
    """Of a rank's time and memory."""

    for_ranks: float
    for_data: float
    memory: int


class Speed:
    def __init__(self) -> None:
        self._paces: deque[tuple[Mapping[int, Pace], dict[int, float]]] = deque(
            maxlen=_SMOOTHED_OVER
        )
        self._steps: deque[tuple[float, int]] = deque(maxlen=64)
        self._done: list[tuple[float, float]] = []  # the first and the last, each with its time

    def add(self, by_rank: ByRank, now: float) -> None:
        step = next(iter(by_rank.values())).step
        if self._steps and step <= self._steps[-1][1]:
            self._steps.clear()
        self._steps.append((now, step))
        paces = {rank: one.pace for rank, one in by_rank.items() if one.pace}
        if len(paces) == len(by_rank):
            self._paces.append((paces, waits(paces)))
            if (done := next(iter(paces.values())).done) is None:
                self._done = []
            else:
                goes_on = bool(self._done) and done >= self._done[-1][1]
                self._done = [*self._done[:goes_on], (now, done)]

    def per_second(self, now: float) -> float:
        """It falls while the next sample is overdue."""
        if len(self._steps) < 2:
            return 0.0
        (first, earlier), (last, step) = self._steps[0], self._steps[-1]
        overdue = max(now - last - 2 * (last - first) / (len(self._steps) - 1), 0.0)
        return (step - earlier) / max(last - first + overdue, 1e-6)

    @property
    def seconds_left(self) -> float | None:
        if len(self._done) < 2 or self._done[1][1] <= self._done[0][1]:
            return None
        (first, earlier), (last, done) = self._done
        return max(1 - done, 0.0) * (last - first) / (done - earlier)

    def uses(self) -> dict[int, Use]:
        found = {}
        for rank, last in self._paces[-1][0].items() if self._paces else ():
            own = [(paces[rank], waited[rank]) for paces, waited in self._paces if rank in paces]
            data = min(sum(p.loading for p, _ in own) / sum(p.since for p, _ in own), 1.0)
            ranks = sum(waited for _, waited in own) / max(sum(p.step for p, _ in own), 1e-9)
            found[rank] = Use(min(ranks, 1 - data), data, last.memory)
        return found
