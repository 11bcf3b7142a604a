"""What a cell says while it runs. None of it is left when the cell ends."""

from collections.abc import Iterable, Mapping

from ddpkernel.protocol.execute import Failure
from ddpkernel.protocol.incidents import Death, Incident
from ddpkernel.protocol.ranksets import Ranks, name_ranks
from ddpkernel.protocol.snapshots import Blocker, Site
from ddpkernel.protocol.verdicts import Wait
from ddpkernel.render import verdicts
from ddpkernel.render.deaths import stack_lines
from ddpkernel.render.labels import agree, alike, at_most, label
from ddpkernel.render.report import cause
from ddpkernel.render.sources import Sources

SLOW_SECONDS = 10.0

Places = Mapping[int, Site | None]  # of the ranks that answered; None outside a cell's code


def early_cause(failures: dict[int, Failure], deaths: dict[int, Death], sources: Sources) -> str:
    own = {rank: f for rank, f in failures.items() if not f.is_knock_on(bool(deaths))}
    if not (own or deaths):
        return ""
    return "\n".join(cause(Incident(failures=own, deaths=deaths), sources).traceback)


def slow(
    waits: Iterable[Wait], places: Places, paused: set[int], world_size: int, sources: Sources
) -> str:
    waits = [w for w in waits if w.op.age >= SLOW_SECONDS or paused.intersection(w.missing)]
    lines = [
        f"{label(ranks)} {_waiting(ranks, wait)} for "
        f"{verdicts.awaited(wait)} in {verdicts.operation(wait, world_size, sources)}."
        for ranks, wait in verdicts.grouped(waits)
    ]
    awaited = {rank for wait in waits for rank in wait.missing} - {wait.rank for wait in waits}
    if held := tuple(sorted(awaited & paused)):
        lines.append(f"{label(held)} {agree(held, 'is', 'are')} paused in the debugger.")
    return "\n".join([*at_most(lines), *_whereabouts(awaited - paused, places, sources)])


def _waiting(ranks: Ranks, wait: Wait) -> str:
    if wait.op.age < SLOW_SECONDS:
        return f"{'may be' if wait.guessed else agree(ranks, 'is', 'are')} waiting"
    have = "may have" if wait.guessed else agree(ranks, "has", "have")
    return f"{have} waited {wait.op.age:.0f} s"


def unresponsive(ranks: Ranks, places: Places, sources: Sources) -> str:
    has, it, its = agree(ranks, "has it its", "have them their").split()
    advice = (
        f"{name_ranks(ranks).capitalize()} {has} not stopped. You can wait, or interrupt again "
        f"to replace {it}, which loses {its} variables."
    )
    return "\n".join([*_whereabouts(ranks, places, sources), advice])


def stopping_at_step(
    ranks: Ranks, places: Places, sources: Sources, interrupted: bool, imports: bool
) -> str:
    again = "Another interrupt stops" if interrupted else "Two interrupts stop"
    work = "an import" if imports else "the optimizer step"
    harm = "leave that library broken" if imports else "tear it"
    advice = f"Waiting for {name_ranks(ranks)} to finish {work}. {again} at once, and may {harm}."
    return "\n".join([*_whereabouts(ranks, places, sources), advice])


def repairing(busy: Ranks) -> str:
    return "Repairing the process group" + (
        f", and waiting for {name_ranks(busy)}." if busy else "."
    )


def _whereabouts(ranks: Iterable[int], places: Places, sources: Sources) -> list[str]:
    def place(rank: int) -> str:
        if rank not in places:
            return "not answering: in C code that holds the GIL, or stopped"
        return f"at {sources.describe(places[rank])}" if places[rank] else "outside any cell"

    found = alike({rank: place(rank) for rank in ranks})
    return at_most([f"{label(group)} {agree(group, 'is', 'are')} {text}" for group, text in found])


def blocked(blockers: Mapping[int, Blocker], sources: Sources) -> list[str]:
    lines = []
    for ranks, blocker in alike(blockers, lambda one: (one.what, *stack_lines(one.stack, sources))):
        stack = stack_lines(blocker.stack, sources)
        waits = f"{label(ranks)} {agree(ranks, 'waits', 'wait')} for {blocker.what}"
        lines.append(f"{waits}, which is at:" if stack else f"{waits}.")
        lines += [f"    {line}" for line in stack[-8:]]
    return at_most(lines, 40)
