"""What `%ddp compare` shows."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ddpkernel.analysis.comparison import ByRank, Suspect, paths_of, unreplicated
from ddpkernel.protocol.events import Bundle
from ddpkernel.protocol.insights import CLASS, Gap
from ddpkernel.protocol.ranksets import format_ranks, name_ranks
from ddpkernel.render.labels import alike, at_most, label
from ddpkernel.render.tables import bar, table

_MOST_ROWS = 40


class Report(NamedTuple):
    headline: str
    bundle: Bundle
    holds: bool  # what --assert wants


def report(
    name: str, leaves: ByRank, errors: Mapping[int, str], gaps: Sequence[tuple[Suspect, Gap | None]]
) -> Report:
    differing = [(suspect, gap) for suspect, gap in gaps if not (gap and gap.close)]
    paths, unchecked = paths_of(leaves), unreplicated(leaves)
    has_nan = any("NaN" in leaf.flaws for own in leaves.values() for leaf in own.values())
    everyone, title = name_ranks(leaves), name or "the training state"
    if differing:
        apart = name_ranks(_odd_ranks([suspect for suspect, _ in differing]))
        count = len({suspect.path for suspect, _ in differing})
        headline = f"{title} differs on {apart}" + (
            f", in {count} of {len(paths)} values" if paths[1:] else ""
        )
    elif errors:
        headline = f"{title} is missing on {name_ranks(errors)}" + (
            f", and equal on {everyone}" if leaves else ""
        )
    elif len(unchecked) == len(paths):
        headline = f"{title} has no replicas to compare: each of {everyone} holds its own part"
    else:
        within = (
            f" within tolerance (largest difference {max(g.largest for _, g in gaps if g):.3g})"
            if gaps
            else ""
        )
        headline = f"{title} is equal on {everyone}{within}" + (
            ", but holds NaN" if has_nan else ""
        )
    notes = [f"{label(ranks)} {text}" for ranks, text in alike(errors)]
    notes += _flaws(name, leaves) + _layouts(name, leaves)
    if 0 < len(unchecked) < len(paths):
        notes.append(
            f"{len(unchecked)} of {len(paths)} values have no replicas, and were not compared."
        )
    holds = not (differing or errors or has_nan or len(unchecked) == len(paths))
    if paths == [""] and all(own[""].shown for own in leaves.values()):
        return Report(
            headline,
            table(headline, ("ranks", "value", ""), _chart(leaves), "\n".join(notes)),
            holds,
        )
    if not differing:
        return Report(headline, {"text/plain": "\n".join([headline, *notes])}, holds)
    rows = _rows(name, differing)
    if rows[_MOST_ROWS:]:
        notes.insert(0, f"... and {len(rows) - _MOST_ROWS} more")
    header = ("name", "apart", "from", "difference")
    return Report(headline, table(headline, header, rows[:_MOST_ROWS], "\n".join(notes)), holds)


def _odd_ranks(suspects: list[Suspect]) -> set[int]:
    """Where no two ranks agree, as with BatchNorm's buffers, none of them is the odd one."""
    outvoted = [one for one in suspects if len(one.majority) > len(one.ranks)]
    odd = {rank for one in outvoted or suspects for rank in one.ranks}
    rivals = Counter((one.path, one.majority) for one in suspects if not outvoted)
    return odd.union(*(majority for (_, majority), count in rivals.items() if count > 1))


def _rows(name: str, differing: Sequence[tuple[Suspect, Gap | None]]) -> list[tuple[str, ...]]:
    """One for each leaf and kind of difference, however many values the ranks have."""
    merged: dict[tuple[str, str, str], tuple[list[int], float]] = {}
    for suspect, gap in differing:
        key = (name + suspect.path, format_ranks(suspect.majority), _difference(suspect, gap))
        ranks, largest = merged.get(key, ([], 0.0))
        merged[key] = ([*ranks, *suspect.ranks], max(largest, gap.largest if gap else 0.0))
    return [
        (
            path,
            format_ranks(ranks),
            majority,
            ", ".join(filter(None, [f"up to {largest:.3g}" if largest else "", text])),
        )
        for (path, majority, text), (ranks, largest) in merged.items()
    ]


def _difference(suspect: Suspect, gap: Gap | None) -> str:
    ours, theirs = suspect.leaf, suspect.reference
    if ours is None or theirs is None:
        return "missing" if ours is None else "only here"
    if ours.layout != theirs.layout:
        return f"{ours.layout or 'no DTensor'}, not {theirs.layout or 'a plain tensor'}"
    if ours.form != theirs.form:
        return f"{ours.form}, not {theirs.form}"
    if ours.form == CLASS:
        return f"{ours.shown}, not {theirs.shown}" if ours.shown != theirs.shown else "other code"
    if gap:
        return ours.flaws or ("" if gap.largest else "finite where they are not")
    return f"{ours.shown}, not {theirs.shown}" if ours.shown != theirs.shown else "another value"


def _flaws(name: str, leaves: ByRank) -> list[str]:
    lines = []
    for path in paths_of(leaves):
        flawed = {
            rank: own[path].flaws for rank, own in leaves.items() if path in own and own[path].flaws
        }
        lines += [f"{label(ranks)} {name}{path} holds {flaws}" for ranks, flaws in alike(flawed)]
    return at_most(lines, 8)


def _layouts(name: str, leaves: ByRank) -> list[str]:
    first: dict[tuple[str, str], str] = {}
    counts: Counter[tuple[str, str]] = Counter()
    for path in paths_of(leaves):
        sharded = {
            rank: own[path] for rank, own in leaves.items() if path in own and own[path].layout
        }
        if sharded:
            forms = alike(sharded, lambda leaf: leaf.form)
            key = (
                forms[0][1].layout,
                "; ".join(f"{leaf.form} on {name_ranks(r)}" for r, leaf in forms),
            )
            first.setdefault(key, name + path)
            counts[key] += 1
    return at_most(
        [
            f"{path}{f' and {counts[key] - 1} more' if counts[key] > 1 else ''}: "
            f"DTensor on {key[0]}; local {key[1]}"
            for key, path in first.items()
        ],
        12,
    )


def _chart(leaves: ByRank) -> list[tuple[str, ...]]:
    def number(text: str) -> float:
        try:
            return abs(float(text)) if math.isfinite(float(text)) else 0.0
        except ValueError:
            return 0.0

    values = alike({rank: own[""].shown for rank, own in leaves.items()})
    largest = max(number(text) for _, text in values) or 1.0
    return [(format_ranks(ranks), text, bar(number(text) / largest)) for ranks, text in values]
