"""The picture of a run that a training cell shows. Its size never changes."""

from collections.abc import Iterator, Mapping, Sequence

from ddpkernel.analysis.pace import Use
from ddpkernel.analysis.runs import Curve, Point, Run, thinned
from ddpkernel.protocol.events import Bundle
from ddpkernel.render import charts
from ddpkernel.render.ansi import as_html
from ddpkernel.render.charts import COLOURS, GREY, Line, Plot
from ddpkernel.render.tables import duration_text, size_text

_WIDTH, _HEIGHT = 740, 208
_LOSS, _RATE = (48, 22, 440, 122), (48, 158, 440, 32)
_RANKS_LEFT, _RANKS_WIDTH, _ROWS, _ROW_HEIGHT = 512, 226, 8, 18
_WORKS, _DATA = COLOURS[0], COLOURS[1]
_MARKS = {"save": COLOURS[2], "warning": COLOURS[5], "failure": COLOURS[7], "continue": COLOURS[4]}
_TITLE_STYLE = (
    "font:13px/22px sans-serif;font-variant-numeric:tabular-nums;"
    "height:22px;padding-left:8px;white-space:nowrap;overflow:hidden"
)
_MOST_POINTS, _MOST_RANKS = 360, 16


def loss_label(name: str, curve: Curve, is_alone: bool) -> str:
    remarks = [f"sum of {curve.backwards} backwards"] * (curve.backwards > 1)
    remarks += ["unscaled"] * curve.is_unscaled
    return ("loss" if is_alone else f"loss of {name}") + f" ({', '.join(remarks)})" * bool(remarks)


def line_of(points: Sequence[Point], field: str = "loss") -> Line:
    return [(point.step, getattr(point, field)) for point in points]


def panel(
    run: Run,
    earlier: Sequence[Run],
    per_second: float,
    seconds_left: float | None,
    uses: Mapping[int, Use],
) -> Bundle:
    """`earlier` are the runs of its cell before it."""
    losses = {name: curve for name, curve in run.curves.items() if curve.last_loss}
    labels = [loss_label(name, curve, len(losses) == 1) for name, curve in losses.items()]
    facts = [f"Run {run.number}", f"step {run.step:,}"]
    names = ["loss"] if len(losses) == 1 else [f"loss of {name}" for name in losses]
    facts += [
        f"{name} {curve.last_loss}" for name, curve in zip(names, losses.values(), strict=True)
    ]
    facts += [f"lr {run.main.last_rate:.3g}"] if run.main.last_rate is not None else []
    if run.outcome == "running":
        facts.append(
            f"{per_second:,.0f} steps/s" if per_second >= 100 else f"{per_second:.3g} steps/s"
        )
        facts += [] if seconds_left is None else [f"about {duration_text(seconds_left)} left"]
    else:
        facts.append(f"{run.outcome} after {duration_text(run.seconds)}")
    heading, shown = " \u00b7 ".join(facts), _worth_showing(uses)
    parts = [*_curves(run, earlier, list(losses.values()), labels), *_ranks(shown, len(uses))]
    title = f"<b>{facts[0]}</b>{as_html(heading.removeprefix(facts[0]))}"
    html = f'<div style="{_TITLE_STYLE}">{title}</div>{charts.svg(_WIDTH, _HEIGHT, heading, parts)}'
    lines = [
        f"{label}: {_sparkline(curve)}"
        for label, curve in zip(labels, losses.values(), strict=True)
    ]
    lines += [
        f"rank {rank} waits {use.for_ranks:.0%} for ranks and {use.for_data:.0%} for data, "
        f"and holds {size_text(use.memory)}"
        for rank, use in shown.items()
    ]
    return {"text/plain": "\n".join([heading, *lines]), "text/html": html}


def _sparkline(curve: Curve) -> str:
    values = [point.loss for point in thinned(curve.points, 40)]
    known = [value for value in values if value is not None] or [0.0]
    low, span = min(known), max(known) - min(known) or 1.0
    return "".join(" " if v is None else chr(0x2581 + round(7 * (v - low) / span)) for v in values)


def _curves(
    run: Run, earlier: Sequence[Run], curves: list[Curve], labels: list[str]
) -> Iterator[str]:
    steps = run.main.first_step, max(one.points[-1].step for one in run.curves.values())
    drawn = [thinned(curve.points, _MOST_POINTS // max(len(curves), 2)) for curve in curves]
    faint = [line_of(thinned(one.main.points, 60)) for one in earlier[-4:]]
    faint = [[point for point in line if point[0] >= steps[0]] for line in faint]
    steps = steps[0], max([steps[1], *(int(line[-1][0]) for line in faint if line)])
    means = [*map(line_of, drawn), *faint]
    edges = [line_of(points, edge) for points in drawn for edge in ("low", "high")]
    plot = Plot(_LOSS, steps, means + edges)
    yield plot.values_axis(4)
    yield from (plot.line(line, GREY, 0.45) for line in faint)
    for points, colour in zip(drawn, COLOURS, strict=False):
        yield plot.band(line_of(points, "low"), line_of(points, "high"), colour)
        yield plot.line(line_of(points), colour)
    rates = line_of(thinned(run.main.points, 120), "rate")
    below = Plot(_RATE, steps, [rates], from_zero=True)
    yield below.line(rates, GREY) + below.steps_axis()
    yield charts.text(_RATE[0] - 5, _RATE[1] + 20, "lr", "end")
    for kind, step in (mark for mark in run.marks if steps[0] <= mark[1] <= steps[1]):
        yield charts.box(plot.x(step), _LOSS[1], 1, _LOSS[3], _MARKS[kind], 0.7)
        yield f'<path d="M{plot.x(step) - 3.5:.1f},{_LOSS[1] - 4}h8l-4,6z" fill="{_MARKS[kind]}"/>'
    kinds = [
        (f"\u25be {kind}", c) for kind, c in _MARKS.items() if any(kind == k for k, _ in run.marks)
    ]
    names = [*zip(labels, COLOURS, strict=False)] or [("backward() was called on no scalar", GREY)]
    yield charts.legend(_LOSS[0], 11, names + [("log scale", GREY)] * plot.is_log + kinds)


def _worth_showing(uses: Mapping[int, Use]) -> dict[int, Use]:
    """Of many, those that the others wait for, a typical one, and the extremes."""
    if len(uses) <= _MOST_RANKS:
        return dict(uses)
    by_wait = sorted(uses, key=lambda rank: uses[rank].for_ranks)
    most_data = max(uses, key=lambda rank: uses[rank].for_data)
    most_memory = max(uses, key=lambda rank: uses[rank].memory)
    chosen = {*by_wait[:4], by_wait[len(uses) // 2], by_wait[-1], most_data, most_memory}
    return {rank: uses[rank] for rank in by_wait if rank in chosen}


def _ranks(uses: Mapping[int, Use], count: int) -> Iterator[str]:
    columns = 1 + (len(uses) > _ROWS)
    width = _RANKS_WIDTH / columns
    some = f"{len(uses)} of {count} ranks" if len(uses) < count else "rank"
    yield charts.text(_RANKS_LEFT, 11, some)
    yield charts.text(
        _RANKS_LEFT + _RANKS_WIDTH, 11, "waiting, memory" if columns == 1 else "memory", "end"
    )
    for at, (rank, use) in enumerate(uses.items()):
        left, top = _RANKS_LEFT + width * (at // _ROWS), 22 + _ROW_HEIGHT * (at % _ROWS)
        begins, length = left + (32 if columns == 1 else 18), 100 if columns == 1 else 42
        works = max(1 - use.for_ranks - use.for_data, 0)
        yield charts.text(begins - 5, top + 10, str(rank), "end")
        yield charts.box(begins, top, length, 12, GREY, 0.3)
        yield charts.box(begins, top, length * works, 12, _WORKS)
        yield charts.box(begins + length * works, top, length * use.for_data, 12, _DATA)
        if columns == 1:
            yield charts.text(begins + length + 36, top + 10, f"{1 - works:.0%}", "end")
        yield charts.text(left + width - 4 * (columns > 1), top + 10, size_text(use.memory), "end")
    key = [("\u25a0 works", _WORKS), ("\u25a0 waits for data", _DATA), ("\u25a0 for ranks", GREY)]
    yield charts.legend(_RANKS_LEFT, 22 + _ROW_HEIGHT * min(len(uses), _ROWS) + 14, key)
