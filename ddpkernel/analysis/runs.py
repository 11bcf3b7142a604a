"""The record of a training run, which stays small. Its fields are the format of a file."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

from ddpkernel.protocol.progress import Sample

MarkKind = Literal["save", "warning", "failure", "continue"]
_MOST_POINTS, _MOST_MARKS = 512, 40


class Point(Struct, array_like=True):
    """The mean of some samples. A loss is None where there was none, or it was not finite."""

    step: int  # the last of them
    seconds: float
    loss: float | None
    low: float | None  # of the ranks' losses
    high: float | None
    rate: float | None
    samples: int = 1


def merged(points: Sequence[Point]) -> Point:
    samples = sum(point.samples for point in points)

    def mean(field: str) -> float | None:
        values = [getattr(point, field) for point in points]
        if None in values:
            return None
        return float(sum(v * p.samples for v, p in zip(values, points, strict=True)) / samples)

    loss, low, high, rate = map(mean, ("loss", "low", "high", "rate"))
    return Point(points[-1].step, points[-1].seconds, loss, low, high, rate, samples)


def thinned(points: Sequence[Point], most: int) -> list[Point]:
    each = -(-len(points) // most) or 1
    return [merged(points[at : at + each]) for at in range(0, len(points), each)]


class Curve(Struct):
    """Of one optimizer."""

    first_step: int
    points: list[Point] = []
    width: int = 1  # the samples that a point is to have
    last_loss: str = ""
    last_rate: float | None = None
    backwards: int = 0
    is_unscaled: bool = False

    def add(self, by_rank: Mapping[int, Sample], seconds: float) -> None:
        samples = [one for one in by_rank.values() if one.loss] or list(by_rank.values())
        first, losses = samples[0], [float(one.loss) for one in samples if one.loss]
        point = Point(first.step, seconds, None, None, None, first.rate)
        self.last_rate = first.rate
        if losses:
            mean = sum(losses) / len(losses)
            self.last_loss, self.is_unscaled = f"{mean:.4g}", first.is_unscaled
            self.backwards = max(self.backwards, first.backwards)
            if math.isfinite(mean):
                point.loss, point.low, point.high = mean, min(losses), max(losses)
        while self.points and self.points[-1].step >= first.step:  # it has gone back to a save
            self.points.pop()
        if self.points and self.points[-1].samples < self.width:
            point = merged([self.points.pop(), point])
        self.points.append(point)
        if len(self.points) > _MOST_POINTS:
            self.points, self.width = thinned(self.points[:-1], _MOST_POINTS // 2), self.width * 2
            self.points.append(point)


class Run(Struct):
    number: int
    lineage: str  # as a save names its run
    code: str  # a digest of its cell
    ranks: int
    began: float  # by the wall clock
    ended: float = 0.0
    seconds: float = 0.0
    outcome: str = "running"
    curves: dict[str, Curve] = {}
    settings: dict[str, str] = {}
    marks: list[tuple[MarkKind, int]] = []  # each with its step

    @property
    def main(self) -> Curve:
        return next(iter(self.curves.values()))

    @property
    def step(self) -> int:
        return self.main.points[-1].step

    def mark(self, kind: MarkKind, step: int | None = None) -> None:
        self.marks = [*self.marks[1 - _MOST_MARKS :], (kind, self.step if step is None else step)]


def differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """The settings that differ among the runs that have them, each with its values."""
    settings = [{"ranks": str(run.ranks), **run.settings} for run in runs]
    names = dict.fromkeys(name for one in settings for name in one)
    alike: dict[tuple[str, ...], list[str]] = {}  # names that go together share a column
    for name in sorted(names, key=lambda name: name not in ("ranks", "optimizer")):
        if len({*(values := tuple(one.get(name, "") for one in settings))} - {""}) > 1:
            alike.setdefault(values, []).append(name)
    return {", ".join(names): list(values) for values, names in alike.items()}
