"""What the kernel says of saves and of resuming."""

import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence

from ddpkernel.protocol.events import Bundle
from ddpkernel.protocol.journal import Entry, Statement
from ddpkernel.protocol.ranksets import name_ranks
from ddpkernel.protocol.saves import Borrowing, Contents, LiveState, Manifest, Restored
from ddpkernel.render.labels import agree, at_most
from ddpkernel.render.tables import size_text, table

_REBUILDS = "`%ddp resume` rebuilds all ranks from"
_KINDS = {
    "manual": "%ddp save",
    "periodic": "--every",
    "default": "default",
    "first": "--every, before a cell's first step",
    "live": "%ddp resume, from the live state",
    "replaced": "%ddp resume, of the live state that it replaced",
}


def age_text(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def saves_table(
    saves: Mapping[str, Manifest],
    damaged: Sequence[str],
    foreign: Sequence[str],
    where: str,
    now: float,
) -> Bundle:
    rows = [
        [
            name,
            str(m.step),
            age_text(now - m.time),
            size_text(m.size),
            str(m.world_size),
            _KINDS[m.kind],
            ", ".join(at_most(list(m.contents.lacks or m.left_out), 4)),
        ]
        for name, m in saves.items()
    ]
    header = ["name", "step", "age", "size", "ranks", "made by", "lacks"]
    columns = len(header) - (not any(row[-1] for row in rows))
    footer = [f"These can't be read: {', '.join(damaged)}"] * bool(damaged)
    footer += ["These are not known to be this notebook's:", *foreign] * bool(foreign)
    rows = [row[:columns] for row in rows]
    return table(f"Saves in {where}", header[:columns], rows, "\n".join(footer))


def candidate(name: str, manifest: Manifest, sources: Sequence[str], now: float) -> str:
    lines = (line.strip() for source in sources for line in source.split("\n"))
    first = next((line for line in lines if line and not line.startswith("%ddp")), "")
    age = age_text(now - manifest.time)
    return f"  {shlex.quote(name)}: step {manifest.step}, {age} old, begins with {_short(first)}"


def first_default_save(path: str) -> str:
    return (
        f"This training is being saved, now to {path}. `%ddp resume` brings it back, and "
        "`%ddp save --every off` turns this off."
    )


def saved(name: str, manifest: Manifest) -> str:
    lines = [f"Saved step {manifest.step} as `{name}`."]
    if absent := set(range(manifest.world_size)).difference(manifest.ranks):
        lines.append(
            f"It is the state of {name_ranks(manifest.ranks)}, without {name_ranks(absent)}."
        )
    return "\n".join(lines + incomplete(manifest.contents))


def incomplete(contents: Contents, names: Collection[str] | None = None) -> list[str]:
    def chosen(reasons: Mapping[str, str]) -> dict[int, dict[str, str]]:
        return {0: {name: why for name, why in reasons.items() if names is None or name in names}}

    remarks = _listed("Saved, but not quite as it is", chosen(contents.remarks))
    return _listed("Not saved", chosen(contents.lacks)) + remarks


def _listed(title: str, by_rank: Mapping[int, Mapping[str, str]]) -> list[str]:
    """A line for each reason."""
    ranks: dict[tuple[str, str], list[int]] = {}
    for rank, reasons in by_rank.items():
        for pair in reasons.items():
            ranks.setdefault(pair, []).append(rank)
    lines = [
        f"  {name}"
        + f" (on {name_ranks(some)})" * (len(some) < len(by_rank))
        + (why and f": {why}.")
        for (name, why), some in ranks.items()
    ]
    return [f"{title}:", *at_most(lines, 40)] if lines else []


def _names(found: Iterable[str]) -> str:
    return ", ".join(at_most([f"`{name}`" for name in dict.fromkeys(found)], 24))


def outcome(
    resumed: Manifest | None,
    restored: Mapping[int, Restored],
    lacks: Mapping[int, Mapping[str, str]],
    stale: Sequence[str],
) -> list[str]:
    """Of a resume or a load: all that is not as it was saved. `lacks` was known beforehand."""
    missing = {
        rank: one.missing
        | {n: why for n, why in lacks.get(rank, {}).items() if n not in one.present}
        for rank, one in restored.items()
    }
    known = resumed.contents.remarks if resumed else {}
    remarks = {
        rank: {n: why for n, why in (known | one.remarks).items() if n not in missing[rank]}
        for rank, one in restored.items()
    }
    lines = _listed("Not brought back", missing) + _listed("Back, but not quite as it was", remarks)

    def each(field: str) -> list[str]:
        return [name for one in restored.values() for name in getattr(one, field)]

    computing = [
        rank for rank, one in restored.items() if one.computed or set(one.remade) - known.keys()
    ]
    sentences = (
        (
            f"Computed again on {name_ranks(computing or [0])}: {{}}.",
            [*each("computed"), *(n for n in each("remade") if n not in known)],
        ),
        ("These came from the rank or the world size, and keep their old values: {}.", stale),
        ("Left as you have set them since: {}.", each("left")),
        (
            "These modules have changed since the save, and are used as they are now: {}.",
            each("changed_modules"),
        ),
        (
            "What the function was training is back as {}.",
            [f"_kept.{name}" for name in each("kept")],
        ),
    )
    return lines + [text.format(_names(names)) for text, names in sentences if names]


def loaded(name: str, manifest: Manifest, only: Sequence[str]) -> str:
    if only:
        return f"Loaded {_names(only)} from `{name}`, which is of step {manifest.step}."
    return f"Loaded step {manifest.step} from `{name}`."


def changed_by_a_load(restored: Mapping[int, Restored]) -> str:
    names = [*dict.fromkeys(f"`{name}`" for one in restored.values() for name in one.loaded)]
    return f"It has put back {', '.join(at_most(names, 60)) or 'no variable'}."


def borrowed(borrowing: Borrowing | None) -> list[str]:
    if borrowing is None:
        return []
    takers, donor, dropped, names, died = borrowing
    if not takers:
        return [f"What {name_ranks(dropped)} had in these is dropped: {_names(names)}."]
    who = f"{name_ranks(takers).capitalize()} {agree(takers, 'gets', 'get')}"
    line = f"{who} rank {donor}'s variables."
    if died:
        lost = (
            f" {agree(takers, 'Its', 'Their')} own may have differed, above all in {_names(names)}."
        )
        return [line + lost * bool(names)]
    return [f"{line} These differ between ranks: {_names(names)}."]


def _short(line: str) -> str:
    return line if len(line) <= 60 else f"{line[:57]}..."


def replay_line(entry: Entry, statement: Statement) -> str:
    line = "".join(entry.code.split("\n")[statement.position[0] - 1 :][:1]).strip()
    return f"[{entry.count}] {_short(line)}" + "  (up to its first step)" * (
        statement.role == "training"
    )


def plan(
    source: Manifest | None,
    name: str,
    size: int,
    steps: Iterable[tuple[Entry, Statement]],
    more: list[str],
) -> str:
    origin = f"`{name}`" if name else "the live state"
    what = f"step {source.step} from {origin}" if source else ""
    ranks = f"{size} new rank(s)" if size else "new ranks"
    first = f"It would bring {what} to {ranks}." if source else f"There is no save for {ranks}."
    lines = [*dict.fromkeys(replay_line(e, one) for e, one in steps if one.role != "library")]
    again = "Imports would run again, and so would:" if lines else "Only imports would run again."
    return "\n".join([first, again, *lines, *more])


def resumed(save: tuple[str, Manifest] | None, size: int) -> str:
    reached = f"at step {save[1].step}, from `{save[0]}`" if save else "at step 0, with no save"
    return f"Resumed {reached}, on {size} rank{'s' * (size > 1)}."


def resume_offer(
    step: int,
    exact: bool,
    live: LiveState | None,
    save: tuple[str, Manifest] | None,
    same_run: bool,
) -> str:
    """`step` is the furthest that a rank was seen at. With no `save`, the live state is used."""
    about = "" if exact else "at least "
    if live and not save:
        gets = "".join(f" {line}" for line in _gets(live))
        if not step:
            return f"{_REBUILDS} the live state.{gets}"
        cost = _cost(live.contents, _steps(step - live.step))
        return f"{_REBUILDS} the live state, {cost}.{gets}"
    if save is None:
        if not step:
            return "`%ddp resume` runs the set-up again, on new ranks."
        return (
            "There is no save, so `%ddp resume` runs the set-up again on new ranks, and loses all "
            f"{about}{step} steps. To keep them next time, run `%ddp save --every 2m`."
        )
    name, manifest = save
    start = f"{_REBUILDS} the save `{name}`"
    if not same_run or step < manifest.step:
        earlier = f"at step {manifest.step} of an earlier run"
        return f"{start}, {earlier}, and loses this run's {about}{step} steps."
    lost = step - manifest.step
    offer = f"{start}, {_cost(manifest.contents, about * bool(lost) + _steps(lost, exact))}."
    own = [name for rank in live.absent for name in manifest.own.get(rank, ())] if live else []
    if live and live.step and own:
        offer += (
            f" Only there {agree(live.absent, 'has', 'have')} {name_ranks(live.absent)} "
            f"{agree(live.absent, 'its', 'their')} own {_names(own)}. `%ddp resume --live` goes on "
            f"from step {live.step} with rank {live.ranks[-1]}'s."
        )
    return offer


def _gets(live: LiveState) -> list[str]:
    return borrowed(Borrowing(live.absent, live.ranks[-1], (), (), True) if live.absent else None)


def _cost(contents: Contents, steps: str) -> str:
    if lost := contents.lost_training:
        return f"but without {', '.join(lost)}: {contents.lacks[lost[0]]}"
    return f"and loses {steps}"


def _steps(count: int, exact: bool = True) -> str:
    if count <= 0:
        return "no step" if exact else "any steps since"
    return "1 step" if count == 1 else f"{count} steps"
