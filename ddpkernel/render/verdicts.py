"""Explains waits, deadlocks and mismatches."""

from collections.abc import Iterable, Mapping

from ddpkernel.protocol.ranksets import Ranks, name_ranks
from ddpkernel.protocol.snapshots import Channel
from ddpkernel.protocol.verdicts import Activity, Deadlock, Mismatch, Wait
from ddpkernel.render.labels import agree, alike, at_most, label
from ddpkernel.render.sources import Sources
from ddpkernel.render.tables import text_table


def grouped(waits: Iterable[Wait]) -> list[tuple[Ranks, Wait]]:
    by_rank = {wait.rank: wait for wait in reversed(list(waits))}
    return alike(by_rank, lambda w: (w.channel.group, w.op.call.op, w.op.site, w.missing))


def operation(wait: Wait, world_size: int, sources: Sources) -> str:
    """'all_reduce on the group of ranks 0-1 (cell 7, line 5: loss.backward())'."""
    where = sources.describe(wait.op.site)
    return f"{wait.op.call.op}{_on_group(wait.channel, world_size)} ({where})"


def awaited(wait: Wait) -> str:
    return ("any of " if wait.channel.any_source and wait.missing[1:] else "") + name_ranks(
        wait.missing
    )


def _on_group(channel: Channel, world_size: int) -> str:
    if channel.tag is not None:
        return f" with tag {channel.tag}" if channel.tag else ""
    whole = len(channel.members) == world_size
    return "" if whole else f" on the group of {name_ranks(channel.members)}"


def explain_deadlock(
    deadlock: Deadlock, activity: Mapping[int, Activity], sources: Sources
) -> tuple[str, list[str]]:
    """A one-line summary, and the lines that follow it."""
    size = len(activity)
    groups = grouped(deadlock.waits)
    missing = {rank for wait in deadlock.waits for rank in wait.missing}
    ranks, first = groups[0]
    if deadlock.cycle:
        ring = " -> ".join(
            [*at_most([f"rank {r}" for r in deadlock.cycle]), f"rank {deadlock.cycle[0]}"]
        )
        summary = f"ranks wait for each other in a cycle: {ring}"
    elif deadlock.unmatched:
        summary = f"{name_ranks(ranks)} issued {first.op.call.op}, and {awaited(first)} never did"
    else:
        verb = agree(ranks, "waits", "wait")
        summary = f"{name_ranks(ranks)} {verb} in {first.op.call.op} for {awaited(first)}"
    lines = [
        f"{label(ranks)} issued {operation(wait, size, sources)}, which {awaited(wait)} did not."
        if deadlock.unmatched
        else f"{label(ranks)} waited for {awaited(wait)} in {operation(wait, size, sources)}."
        for ranks, wait in groups
    ]
    lines = at_most(lines)
    blocked = {wait.rank for wait in deadlock.waits}
    gone = {
        state: tuple(r for r in sorted(missing - blocked) if activity[r] is state)
        for state in Activity
    }
    if left := gone[Activity.LEFT]:
        lines.append(f"{label(left)} had finished the cell.")
    if absent := gone[Activity.ABSENT]:
        lines.append(f"{label(absent)} {agree(absent, 'was', 'were')} not running this cell.")
    return summary, [*lines, _remedy(deadlock, bool(absent))]


def _remedy(deadlock: Deadlock, absent: bool) -> str:
    ops = {wait.op.call.op for wait in deadlock.waits}
    if "new_group" in ops:
        return "Call new_group on all ranks, in the same order, even on those outside the group."
    if deadlock.cycle and ops <= {"send", "recv"}:
        return "Let one side send first and the other receive first, or use batch_isend_irecv."
    if deadlock.cycle:
        return "Issue collectives in the same order on every rank, across all groups."
    if ops <= {"send", "recv"}:
        return "Each send needs a recv in the same cell, with the same group and tag."
    if absent:
        return (
            "Run this on all ranks. A DDP or FSDP model's forward and backward, and a DTensor's "
            "full_tensor(), communicate too: on one rank, use model.module or to_local()."
        )
    return (
        "Every rank must issue the same collectives within a cell. Look for a branch on the "
        "rank, or for uneven batches, which `with model.join():` allows."
    )


def explain_mismatch(
    mismatch: Mismatch, world_size: int, sources: Sources
) -> tuple[str, list[str]]:
    channel = mismatch.channel
    what = "message" if channel.tag is not None else "collective"
    untrusted = f"Don't trust the result of that {what}, or anything computed from it."
    if not mismatch.rows:
        return f"ranks disagreed about an earlier {what}{_on_group(channel, world_size)}", [
            "It is no longer on record. After `%ddp start --check`, the cell stops at it.",
            untrusted,
        ]
    calls = [f"{row.call.op}({row.call.details})" for row in mismatch.rows]
    first = mismatch.rows[0]
    if pair := mismatch.pair:
        summary = (
            f"in {first.call.op}{_on_group(channel, world_size)}, rank {pair.sender} sends "
            f"{pair.sent} element(s) to rank {pair.receiver}, which expects {pair.expected}"
        )
        remedy = "Each member's output sizes must be the input sizes that the others have for it."
    else:
        other = next(i for i, row in enumerate(mismatch.rows) if row.call.code != first.call.code)
        summary = (
            f"{name_ranks(first.ranks)} called {calls[0]}{_on_group(channel, world_size)}, but "
            f"{name_ranks(mismatch.rows[other].ranks)} called {calls[other]}"
        )
        remedy = f"Every member must give a {what} the same op, dtype, shape and options."
    rows = [
        (label(row.ranks), call, sources.describe(row.site))
        for row, call in zip(mismatch.rows, calls, strict=True)
    ]
    return summary, [*at_most(text_table(rows).split("\n")), f"{remedy} {untrusted}"]
