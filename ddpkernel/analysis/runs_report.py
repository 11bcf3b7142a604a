"""What `%ddp runs` shows, and writes."""

from collections.abc import Iterator, Mapping, Sequence

from ddpkernel.analysis.panel import line_of, loss_label
from ddpkernel.analysis.runs import Run, differences, thinned
from ddpkernel.protocol.events import Bundle
from ddpkernel.render import charts
from ddpkernel.render.charts import COLOURS, Plot
from ddpkernel.render.tables import duration_text, table

_MOST_SETTINGS = 8


def report(runs: Sequence[Run], last_saves: Mapping[int, str], left_out: int) -> Bundle:
    """`last_saves` are by the runs' numbers."""
    differing = differences(runs)
    shown = dict(list(differing.items())[:_MOST_SETTINGS])
    header = ["run", "steps", "time", "last loss", "ended", "last save", *shown]
    rows = [
        [
            str(run.number),
            f"{run.step - run.main.first_step + 1:,}",
            duration_text(run.seconds),
            ", ".join(curve.last_loss for curve in run.curves.values() if curve.last_loss),
            run.outcome,
            last_saves.get(run.number, ""),
            *(values[at] for values in shown.values()),
        ]
        for at, run in enumerate(runs)
    ]
    remarks = [f"They also differ in {', '.join([*differing][_MOST_SETTINGS:])}."] * (
        differing != shown
    )
    remarks += [f"{left_out} earlier runs are left out. Give their numbers to see them."] * bool(
        left_out
    )
    bundle = table("", header, rows, "\n".join(remarks))
    return {**bundle, "text/html": bundle["text/html"] + _plot(runs)}


def _plot(runs: Sequence[Run]) -> str:
    curves = [
        (f"{run.number}: {loss_label(name, curve, len(run.curves) == 1)}", curve)
        for run in runs
        for name, curve in run.curves.items()
        if curve.last_loss
    ]
    drawn = curves[-2 * len(COLOURS) :]
    if not drawn:
        return ""
    lines = [line_of(thinned(curve.points, 160)) for _, curve in drawn]
    steps = min(curve.first_step for _, curve in drawn), max(line[-1][0] for line in lines)
    plot = Plot((48, 10, 470, 230), steps, lines)
    parts = [plot.values_axis(5), plot.steps_axis()]
    parts.append(
        charts.text(283, 270, "step" + " (the loss has a log scale)" * plot.is_log, "middle")
    )
    for at, ((label, _), line) in enumerate(zip(drawn, lines, strict=True)):
        colour = COLOURS[at % len(COLOURS)]
        dashes = ' stroke-dasharray="4 4"' * (at >= len(COLOURS))
        key = f'<path d="M530,{16 + 15 * at}h16" stroke="{colour}" stroke-width="2"/>'
        parts += [
            f"<g{dashes}>{plot.line(line, colour)}{key}</g>",
            charts.text(552, 20 + 15 * at, label),
        ]
    return charts.svg(780, 276, "The loss of each run, by step", parts)


def csv_rows(runs: Sequence[Run]) -> Iterator[Sequence[object]]:
    yield "run", "optimizer", "step", "seconds", "loss", "lowest", "highest", "lr", "samples"
    for run in runs:
        for name, curve in run.curves.items():
            for p in curve.points:
                yield (
                    run.number,
                    name,
                    p.step,
                    round(p.seconds, 3),
                    p.loss,
                    p.low,
                    p.high,
                    p.rate,
                    p.samples,
                )
