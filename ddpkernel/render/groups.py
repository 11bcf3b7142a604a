"""Tables of the process groups, and of what was last done on them."""

from collections import Counter
from collections.abc import Mapping

from ddpkernel.protocol.events import Bundle
from ddpkernel.protocol.ranksets import format_ranks
from ddpkernel.protocol.snapshots import Channel, Op, Snapshot
from ddpkernel.render.sources import Sources
from ddpkernel.render.tables import seconds_text, table

_MOST_GROUPS = 32
_MOST_COLLECTIVES = 12


def _name(key: str) -> str:
    return key.partition("-")[0][:8]


def groups_table(snapshots: Mapping[int, Snapshot]) -> Bundle:
    groups = {group.key: group for snapshot in snapshots.values() for group in snapshot.groups}
    counts: dict[Channel, int] = {}
    for summary in (summary for snapshot in snapshots.values() for summary in snapshot.summaries):
        if not summary.channel.any_source:
            counts[summary.channel] = max(summary.count, counts.get(summary.channel, 0))
    totals: Counter[tuple[str, bool]] = Counter()
    for channel, count in counts.items():
        totals[channel.group, channel.tag is None] += count
    rows = [
        (
            _name(key),
            format_ranks(g.members),
            g.backend,
            str(totals[key, True]),
            str(totals[key, False]),
        )
        for key, g in sorted(groups.items(), key=lambda item: _name(item[0]).zfill(8))
    ]
    footer = f"... and {len(rows) - _MOST_GROUPS} more" if rows[_MOST_GROUPS:] else ""
    header = ("group", "members", "backend", "collectives", "messages")
    return table(
        "Process groups, with counts since their last repair:", header, rows[:_MOST_GROUPS], footer
    )


def collectives_table(snapshots: Mapping[int, Snapshot], sources: Sources) -> Bundle:
    issuers: dict[tuple[object, ...], tuple[str, Op, list[int]]] = {}
    for rank, snapshot in snapshots.items():
        for summary in snapshot.summaries:
            for op in summary.ops[-_MOST_COLLECTIVES:]:
                key = (summary.channel, op.seq, op.call, op.site)
                issuers.setdefault(key, (summary.channel.group, op, []))[2].append(rank)
    recent = sorted(issuers.values(), key=lambda item: -item[1].age)[-_MOST_COLLECTIVES:]
    rows = [
        (
            seconds_text(op.age),
            _name(group),
            format_ranks(ranks),
            f"{op.call.op}({op.call.details})",
            sources.describe(op.site),
        )
        for group, op, ranks in recent
    ]
    return table("The most recent collectives:", ("ago", "group", "ranks", "call", "at"), rows)
