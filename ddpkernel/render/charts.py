"""Line charts in SVG. Their text takes the page's colour, so they suit light and dark themes."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby

from ddpkernel.render.ansi import as_html

# Each has a contrast of 3 or more with both white and near black.
COLOURS = ("#2b8fd6", "#d9730d", "#2a9d5c", "#c95bb0", "#8c7be0", "#a58d12", "#1f9ea6", "#e05555")
GREY = "#888"
Line = Sequence[tuple[float, float | None]]


def svg(width: int, height: int, description: str, parts: Iterable[str]) -> str:
    return (
        f'<svg viewBox="0 0 {width} {height}" width="{width}" height="{height}" role="img" '
        f'aria-label="{as_html(description)}" font-size="11" font-family="sans-serif" '
        f'fill="currentColor" style="display:block;max-width:100%">{"".join(parts)}</svg>'
    )


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = "") -> str:
    look = f'fill="{colour}"' if colour else 'opacity=".75"'
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" {look}>{as_html(words)}</text>'


def legend(x: float, y: float, entries: Iterable[tuple[str, str]]) -> str:
    """Each entry is its words and their colour."""
    spans = (f'<tspan fill="{colour}">{as_html(words)}\u2003</tspan>' for words, colour in entries)
    return f'<text x="{x:.0f}" y="{y:.0f}">{"".join(spans)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str, opacity: float = 1) -> str:
    size = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect {size} fill="{colour}" opacity="{opacity}"/>'


def _ticks(low: float, high: float, most: int) -> list[float]:
    unit = 10.0 ** math.floor(math.log10((high - low) / most))
    step = next(unit * times for times in (1, 2, 5, 10) if unit * times * most >= high - low)
    return [at * step for at in range(math.ceil(low / step), math.floor(high / step) + 1)]


class Plot:
    """A frame on the page, fitted to some lines. Values that span decades get a log scale."""

    def __init__(
        self,
        frame: tuple[int, int, int, int],
        steps: tuple[float, float],
        lines: Iterable[Line],
        from_zero: bool = False,
    ) -> None:
        self._left, self._top, self._width, self._height = frame
        self._first, self._last = steps[0], max(steps[1], steps[0] + 1)
        values = [value for line in lines for _, value in line if value is not None] or [0.0]
        low, high = min(0, *values) if from_zero else min(values), max(values)
        self.is_log = low > 0 and high / low > 100
        low, high = self._scaled(low), self._scaled(high)
        margin = max((high - low) / 20, abs(high) * 1e-6) if high > low else abs(high) / 10 or 1
        self._low, self._high = low - margin * (not from_zero), high + margin

    def _scaled(self, value: float) -> float:
        return math.log10(max(value, 1e-300)) if self.is_log else value

    def x(self, step: float) -> float:
        return self._left + self._width * (step - self._first) / (self._last - self._first)

    def y(self, value: float) -> float:
        share = (self._scaled(value) - self._low) / (self._high - self._low)
        return self._top + self._height * (1 - min(max(share, 0), 1))

    def _paths(self, line: Line) -> list[list[str]]:
        runs = groupby(line, lambda point: point[1] is not None)
        return [
            [f"{self.x(x):.0f},{self.y(y or 0):.1f}" for x, y in run]
            for is_there, run in runs
            if is_there
        ]

    def line(self, line: Line, colour: str, opacity: float = 1) -> str:
        path = "".join(f"M{' '.join(points)}h0" for points in self._paths(line))
        look = (
            f'stroke="{colour}" stroke-width="1.6" stroke-linejoin="round" stroke-linecap="round"'
        )
        return f'<path d="{path}" fill="none" {look} opacity="{opacity}"/>'

    def band(self, lows: Line, highs: Line, colour: str) -> str:
        edges = zip(self._paths(lows), self._paths(highs), strict=True)
        path = "".join(f"M{' '.join([*low, *reversed(high)])}z" for low, high in edges)
        return f'<path d="{path}" fill="{colour}" opacity=".22"/>'

    def values_axis(self, most: int) -> str:
        if self.is_log:
            powers = range(math.ceil(self._low), math.floor(self._high) + 1)
            ticks = [10.0**power for power in powers[:: -(-len(powers) // most)]]
        else:
            ticks = _ticks(self._low, self._high, most)
        return "".join(
            box(self._left, self.y(tick), self._width, 1, GREY, 0.25)
            + text(self._left - 5, self.y(tick) + 4, f"{tick:.4g}", "end")
            for tick in ticks
        )

    def steps_axis(self) -> str:
        ticks = (one for one in _ticks(self._first, self._last, 6) if one == round(one))
        bottom = self._top + self._height
        return box(self._left, bottom, self._width, 1, GREY, 0.6) + "".join(
            text(self.x(tick), bottom + 14, f"{tick:,.0f}", "middle") for tick in ticks
        )
