"""What the kernel says of saves and of resuming."""

from collections.abc import Mapping, Sequence

from ddpkernel.protocol.events import Bundle
from ddpkernel.protocol.journal import Entry
from ddpkernel.protocol.ranksets import name_ranks
from ddpkernel.protocol.saves import Manifest
from ddpkernel.render.labels import at_most
from ddpkernel.render.tables import size_text, table

_REBUILDS = "`%ddp resume` rebuilds all ranks from"
_KINDS = {
    "manual": "%ddp save",
    "periodic": "--every",
    "first": "--every, before a cell's first step",
    "live": "%ddp resume, from the live state",
}


def age_text(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def saves_table(
    saves: Mapping[str, Manifest], damaged: Sequence[str], where: str, now: float
) -> Bundle:
    rows = [
        [
            name,
            str(m.step),
            age_text(now - m.time),
            size_text(m.size),
            str(m.world_size),
            _KINDS[m.kind],
        ]
        for name, m in saves.items()
    ]
    footer = f"These can't be read: {', '.join(damaged)}" if damaged else ""
    return table(
        f"Saves in {where}", ["name", "step", "age", "size", "ranks", "made by"], rows, footer
    )


def saved(name: str, manifest: Manifest) -> str:
    lines = [f"Saved step {manifest.step} as `{name}`."]
    if absent := set(range(manifest.world_size)).difference(manifest.ranks):
        lines.append(
            f"It is the state of {name_ranks(manifest.ranks)}, without {name_ranks(absent)}."
        )
    if manifest.left_out:
        lines.append(f"Not saved: {', '.join(at_most(list(manifest.left_out)))}.")
    return "\n".join(lines)


def not_back(missing: Mapping[int, Sequence[str]]) -> list[str]:
    ranks: dict[str, list[int]] = {}
    for rank, names in missing.items():
        for name in names:
            ranks.setdefault(name, []).append(rank)
    named = [n if len(r) == len(missing) else f"{n} (on {name_ranks(r)})" for n, r in ranks.items()]
    return [f"Not brought back: {', '.join(at_most(named, 24))}."] if named else []


def replay_line(entry: Entry, remark: str) -> str:
    trains = [one for one in entry.statements if one.role == "training"]
    lines = [
        entry.code.split("\n")[one.position[0] - 1 :][:1] for one in trains or entry.statements
    ]
    first = f"%ddp copy {' '.join(entry.copy)}" if entry.copy else "".join(lines[0]).strip()
    quote = first if len(first) <= 60 else f"{first[:57]}..."
    return f"[{entry.count}] {quote}" + (remark and f"  ({remark})")


def resume_offer(
    step: int, exact: bool, live: int | None, save: tuple[str, Manifest] | None, same_run: bool
) -> str:
    """`step` is the furthest that any rank was seen at, and `live` the one that survives whole."""
    about = "" if exact else "at least "
    if live is not None and (live or not save):
        if not step:
            return "`%ddp resume` runs the cells so far again, on new ranks."
        return f"{_REBUILDS} the live state, and loses {_steps(step - live)}."
    if save is None:
        loss = f", and loses all {about}{step} steps" if step else ""
        advice = " To keep them next time, run `%ddp save --every 10m`." * bool(step)
        return (
            f"There is no save, so `%ddp resume` runs the set-up again on new ranks{loss}.{advice}"
        )
    name, manifest = save
    start = f"{_REBUILDS} the save `{name}`"
    if same_run and step >= manifest.step:
        lost = step - manifest.step
        return f"{start}, and loses {about * bool(lost)}{_steps(lost, exact)}."
    earlier = f"at step {manifest.step} of an earlier run"
    return f"{start}, {earlier}, and loses this run's {about}{step} steps."


def _steps(count: int, exact: bool = True) -> str:
    if count <= 0:
        return "no step" if exact else "any steps since"
    return "1 step" if count == 1 else f"{count} steps"
