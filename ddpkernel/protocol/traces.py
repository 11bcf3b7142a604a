"""Reads waiting and traffic out of a torch.profiler trace."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

from ddpkernel.protocol.insights import Profile, Traffic

SLICES = 240
_WIDTHS = {
    1: ("bool", "char", "byte", "float8"),
    2: ("half", "short"),
    8: ("double", "long", "complex<float>"),
}

TraceEvent = dict[str, Any]
Span = tuple[float, float]


def summarise(events: Sequence[TraceEvent], start: float, end: float) -> Profile:
    """A rank waits while a collective is under way and no operator of its own is running.

    Times in events are microseconds, and `start` and `end` are seconds, from one origin.
    """
    spans = [event for event in events if event.get("ph") == "X"]
    on_gpu = any(_is_nccl(event) for event in spans)
    traffic = [event for event in spans if _is_nccl(event) or event["name"].startswith("gloo:")]
    work = (
        event
        for event in spans
        if (event.get("cat") == "kernel" and not _is_nccl(event))
        # Other operators, such as autograd's and c10d's, may hold the wait inside them.
        or (not on_gpu and event.get("cat") == "cpu_op" and event["name"].startswith("aten::"))
    )
    waits = _without(_union(traffic), _union(work))
    collectives: dict[str, Traffic] = {}
    for event in traffic:
        name = event.get("args", {}).get("Collective name") or event["name"].removeprefix("gloo:")
        calls, seconds, size = (collectives.get(name) or Traffic()).parts()
        collectives[name] = Traffic(calls + 1, seconds + event["dur"] / 1e6, size + _bytes(event))
    return Profile(start, end, _slice(waits, start, end), collectives)


def _is_nccl(event: TraceEvent) -> bool:
    return event.get("cat") == "kernel" and str(event["name"]).lower().startswith("nccl")


def _bytes(event: TraceEvent) -> int:
    args = event.get("args", {})
    if "In msg nelems" in args:
        return int(args["In msg nelems"]) * _width(args.get("dtype", ""))
    inputs = zip(args.get("Input Dims", ()), args.get("Input type", ()), strict=False)
    return sum(prod(shape) * _width(kind) for shape, kind in inputs if list not in map(type, shape))


def _width(kind: str) -> int:
    kind = kind.lower().replace("bfloat16", "half")
    return next((width for width, names in _WIDTHS.items() if any(n in kind for n in names)), 4)


def _union(events: Iterable[TraceEvent]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted((e["ts"] / 1e6, (e["ts"] + e["dur"]) / 1e6) for e in events):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def _without(spans: list[Span], holes: list[Span]) -> list[Span]:
    left, at = [], 0
    for start, end in spans:
        while at < len(holes) and holes[at][0] < end:
            if holes[at][0] > start:
                left.append((start, holes[at][0]))
            start = max(start, holes[at][1])
            if start >= end:
                break  # the hole may reach into the next span
            at += 1
        if start < end:
            left.append((start, end))
    return left


def _slice(spans: list[Span], start: float, end: float) -> tuple[float, ...]:
    shares, scale = [0.0] * SLICES, SLICES / max(end - start, 1e-9)
    for span in spans:
        first, last = (min(max((time - start) * scale, 0), SLICES) for time in span)
        for index in range(int(first), min(int(last) + 1, SLICES)):
            shares[index] += min(last, index + 1) - max(first, index)
    return tuple(shares)
