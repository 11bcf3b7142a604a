"""What `%%ddp profile` shows."""

import statistics
from collections.abc import Mapping
from html import escape
from itertools import groupby

from ddpkernel.protocol.events import Bundle
from ddpkernel.protocol.insights import Profile
from ddpkernel.protocol.ranksets import Ranks, name_ranks
from ddpkernel.render.labels import agree
from ddpkernel.render.tables import seconds_text, size_text, table, text_table

_COMPUTING, _WAITING, _OUTSIDE = "\u2588", "\u00b7", " "
_COLOURS = {_COMPUTING: "#2b8fd6", _WAITING: "#ee6c2c", _OUTSIDE: "transparent"}
_MOST_COLLECTIVES = 6
_MOST_LANES = 64


def find_stragglers(profiles: Mapping[int, Profile]) -> Ranks:
    """Those well past the middle rank's time, as long as others did wait."""
    longest = max(profile.computing for profile in profiles.values())
    typical = statistics.median_low(profile.computing for profile in profiles.values())
    lead = longest - typical
    if lead < max(0.2 * typical, 0.005) or max(p.waiting for p in profiles.values()) < lead / 2:
        return ()
    return tuple(rank for rank, p in sorted(profiles.items()) if p.computing > typical + 0.7 * lead)


def _headline(profiles: Mapping[int, Profile]) -> str:
    slow = find_stragglers(profiles)
    if not slow:
        return "No rank holds the others up."
    others = [profile for rank, profile in profiles.items() if rank not in slow]
    computing, waiting = (
        seconds_text(statistics.median(times))
        for times in ([p.computing for p in others], [p.waiting for p in others])
    )
    return (
        f"{name_ranks(slow).capitalize()} {agree(slow, 'is the straggler', 'are the stragglers')}: "
        f"{seconds_text(max(profiles[rank].computing for rank in slow))} of compute, while the "
        f"others computed for {computing} and waited for {waiting}."
    )


def _lane(profile: Profile, start: float, end: float, width: int) -> str:
    span, slices, marks, owed = max(profile.end - profile.start, 1e-9), len(profile.waits), [], 0.0
    for column in range(width):
        first, last = (
            (start + (end - start) * at / width - profile.start) / span
            for at in (column, column + 1)
        )
        shares = profile.waits[max(int(first * slices), 0) : max(int(last * slices) + 1, 0)]
        if last <= 0 or not shares:
            marks.append(_OUTSIDE)
            continue
        # Carrying the remainder keeps many short waits visible, in their true proportion.
        owed += sum(shares) / len(shares)
        marks.append(_WAITING if owed >= 0.5 else _COMPUTING)
        owed -= owed >= 0.5
    return "".join(marks)


def _lane_html(lane: str) -> str:
    boxes = "".join(
        f'<span style="display: inline-block; height: 12px; width: {2 * len(list(run))}px; '
        f'background-color: {_COLOURS[mark]}"></span>'
        for mark, run in groupby(lane)
    )
    return f'<div style="white-space: nowrap; text-align: left">{boxes}</div>'


def _collectives(profiles: Mapping[int, Profile]) -> list[tuple[str, ...]]:
    totals: dict[str, list[tuple[int, float, int]]] = {}
    for profile in profiles.values():
        for name, traffic in profile.collectives.items():
            totals.setdefault(name, []).append(traffic.parts())
    means = {
        name: [statistics.mean(c) for c in zip(*rows, strict=True)] for name, rows in totals.items()
    }
    by_time = sorted(means, key=lambda name: -means[name][1])
    heaviest = sorted(means, key=lambda name: -means[name][2])[:2]
    return [
        (name, f"{means[name][0]:.0f}", seconds_text(means[name][1]), size_text(means[name][2]))
        for at, name in enumerate(by_time)
        if at < _MOST_COLLECTIVES or name in heaviest
    ]


def profile_bundle(profiles: Mapping[int, Profile], footer: str) -> Bundle:
    blind = [rank for rank, profile in profiles.items() if profile.blind]
    unseen = (
        f"The profiler saw no GPU events on {name_ranks(blind)}, so it can't tell computing from "
        "waiting there. Either nothing ran on the GPU, or CUPTI is missing or not permitted."
    )
    if len(blind) == len(profiles) and not any(p.collectives for p in profiles.values()):
        return {"text/plain": f"{unseen}\n{footer}"}
    start, end = min(p.start for p in profiles.values()), max(p.end for p in profiles.values())
    headline, span = unseen if blind else _headline(profiles), seconds_text(end - start)
    shown = list(dict.fromkeys([*find_stragglers(profiles), *sorted(profiles)]))[:_MOST_LANES]
    if len(shown) < len(profiles):
        footer = f"{len(profiles) - len(shown)} ranks have no lane here. {footer}"
    times = {
        r: (str(r), seconds_text(profiles[r].computing), seconds_text(profiles[r].waiting))
        for r in sorted(shown)
    }
    header = ("rank", "compute", "waiting")
    legend = f"{span}: {_COMPUTING} computing, {_WAITING} waiting in collectives"
    lanes = [(*times[rank], _lane(profiles[rank], start, end, 56)) for rank in times]
    rows = "".join(
        f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}"
        f"<td>{_lane_html(_lane(profiles[rank], start, end, 200))}</td></tr>"
        for rank, cells in times.items()
    )
    key = "".join(
        f' <span style="color: {_COLOURS[mark]}">\u25a0</span> {name}'
        for mark, name in ((_COMPUTING, "computing"), (_WAITING, "waiting in collectives"))
    )
    head = "".join(f"<th>{cell}</th>" for cell in (*header, f"{span}:{key}"))
    text = f"{headline}\n{text_table([(*header, legend), *lanes])}"
    html = f"<p>{escape(headline)}</p><table><thead><tr>{head}</tr></thead>"
    html += f"<tbody>{rows}</tbody></table>"
    top = table(
        "Collectives, on an average rank:",
        ("op", "calls", "time", "input"),
        _collectives(profiles),
        footer,
    )
    return {"text/plain": f"{text}\n\n{top['text/plain']}", "text/html": html + top["text/html"]}
