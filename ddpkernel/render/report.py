"""The one error of a failed cell: the cause first, then what followed, then what is left."""

from typing import NamedTuple

from ddpkernel.protocol.execute import Failure
from ddpkernel.protocol.incidents import Incident
from ddpkernel.protocol.ranksets import Ranks, name_ranks
from ddpkernel.protocol.verdicts import Deadlock, Mismatch, Wait
from ddpkernel.render import deaths, verdicts
from ddpkernel.render.aftermath import what_is_left
from ddpkernel.render.hosts import unreachable
from ddpkernel.render.labels import agree, alike, at_most, label
from ddpkernel.render.sources import Sources

# Failures this close together are simultaneous, and go in rank order, so that runs repeat.
_SIMULTANEOUS = 0.25
_MOST_TRACEBACKS = 4


class Error(NamedTuple):
    ename: str
    evalue: str
    traceback: list[str]


def _headline(ename: str, evalue: str, ranks: Ranks = ()) -> str:
    text = f"\x1b[31m{ename}\x1b[0m" + (f": {evalue}" if evalue else "")
    return f"{label(ranks)} {text}" if ranks else text


def kernel_error(ename: str, evalue: str, lines: list[str] | None = None) -> Error:
    return Error(ename, evalue, [_headline(ename, evalue), *(lines or [])])


def report(incident: Incident, sources: Sources) -> Error:
    error = cause(incident, sources)
    lines = _stopped(incident, sources) + what_is_left(incident, sources)
    return error._replace(traceback=error.traceback + lines)


def cause(incident: Incident, sources: Sources) -> Error:
    own = _own_failures(incident)
    raised = _raised(own, sources) if own else None
    died = _died(incident, sources) if incident.deaths else None
    verdict = incident.verdict
    over_sizes = any(deaths.killed_over_sizes(death) for death in incident.deaths.values())
    if isinstance(verdict, Mismatch) or over_sizes:
        # Whatever was raised came after the mismatch, and most likely from its garbage.
        return _mismatch(incident, sources, over_sizes, died, own)
    if isinstance(verdict, Deadlock):
        summary, lines = verdicts.explain_deadlock(verdict, incident.activity, sources)
        if reasons := _why_they_parted(incident, sources):
            lines[-1:] = reasons  # in place of the general remedy
        first = kernel_error("CollectiveDeadlock", summary, lines)
        return _join(first, died, raised)
    if incident.stalled_by:
        return _join(
            kernel_error("CollectiveDeadlock", unreachable(incident.stalled_by)), died, raised
        )
    by_user = incident.interrupted and not any(not d.killed for d in incident.deaths.values())
    if died and not (by_user or all(death.killed for death in incident.deaths.values())):
        return _join(died, raised)
    if raised:
        return _join(raised, died)
    if incident.interrupted:
        return _join(kernel_error("KeyboardInterrupt", ""), died)
    return died or kernel_error("CollectiveDeadlock", "the process group could not be repaired")


def _why_they_parted(incident: Incident, sources: Sources) -> list[str]:
    lines = []
    evaluating = tuple(sorted(r for r, failure in incident.failures.items() if failure.evaluates))
    if 0 < len(evaluating) < len(incident.activity):
        lines.append(
            f"{label(evaluating)} evaluated through the DDP wrapper, whose forward needs every "
            "rank. Call the model inside it, as in `model.module(x)`."
        )
    caught = {rank: [f.ename for f in own] for rank, own in incident.survived.items()}
    if len(set(map(tuple, caught.values()))) > 1:
        last = {rank: own[-1] for rank, own in incident.survived.items() if own}
        for ranks, failure in alike(last, lambda one: (one.ename, one.where))[:_MOST_TRACEBACKS]:
            told = _one_line((), failure, sources)
            lines.append(f"{label(ranks)} had caught an error, and gone on: {told}")
        lines.append(
            "If that skipped a batch on only some ranks, let the error end the cell instead. "
            "`%ddp continue --skip` then leaves the batch out on all."
        )
    return lines


def _join(first: Error, *others: Error | None) -> Error:
    lines = [line for other in others if other for line in other.traceback]
    return first._replace(traceback=first.traceback + lines)


def _own_failures(incident: Incident) -> dict[int, Failure]:
    failures = incident.failures
    own = {rank: f for rank, f in failures.items() if not f.is_knock_on(bool(incident.deaths))}
    if own or incident.deaths or incident.verdict or incident.stalled_by or incident.interrupted:
        return own
    return {rank: f for rank, f in failures.items() if not f.halted} or failures


def how_it_ended(incident: Incident, sources: Sources) -> str:
    if not incident.failed:
        return "stopped" if incident.interrupted else "finished"
    name = cause(incident, sources).ename
    return "stopped" if name == "KeyboardInterrupt" else f"failed with {name}"


def culprits(incident: Incident) -> Ranks:
    """The ranks whose tracebacks tell of the failure, and first the one that says the most."""
    if failures := _own_failures(incident) or incident.failures:
        return tuple(rank for ranks, _ in _in_order(failures) for rank in ranks)
    return (0,)


def _in_order(failures: dict[int, Failure]) -> list[tuple[Ranks, Failure]]:
    late = min(failure.time for failure in failures.values()) + _SIMULTANEOUS
    groups = alike(failures, lambda failure: (failure.ename, failure.evalue, failure.path))
    return sorted(groups, key=lambda group: min(failures[rank].time for rank in group[0]) > late)


def _raised(failures: dict[int, Failure], sources: Sources) -> Error:
    groups = _in_order(failures)
    full: dict[object, list[str]] = {}
    brief = []
    for ranks, failure in groups:
        place = (failure.ename, failure.path)
        if place in full or len(full) >= _MOST_TRACEBACKS:
            brief.append(_one_line(ranks, failure, sources))
        else:
            full[place] = [_headline(failure.ename, failure.evalue, ranks), *failure.traceback]
            if not failure.traceback and failure.where:
                full[place].append(f"  at {sources.describe(failure.where)}")
    first = groups[0][1]
    lines = [line for traceback in full.values() for line in traceback]
    return Error(first.ename, first.evalue, lines + at_most(brief))


def _one_line(ranks: Ranks, failure: Failure, sources: Sources) -> str:
    headline = _headline(failure.ename, failure.evalue.partition("\n")[0][:300], ranks)
    return headline + (f" ({sources.describe(failure.where)})" if failure.where else "")


def _died(incident: Incident, sources: Sources) -> Error:
    when = " between cells" if incident.before_cell else ""
    told = {r: (deaths.how(d), *deaths.details(d, sources)) for r, d in incident.deaths.items()}
    summaries, lines = [], []
    for index, (ranks, (_, *details)) in enumerate(alike(told)):
        summaries.append(deaths.summary(ranks, incident.deaths[ranks[0]], when))
        lines.append(_headline("RankDied", summaries[-1]))
        lines += details if index < _MOST_TRACEBACKS else []
    return Error("RankDied", summaries[0], lines)


def _mismatch(
    incident: Incident,
    sources: Sources,
    over_sizes: bool,
    died: Error | None,
    own: dict[int, Failure],
) -> Error:
    summary = "ranks sent tensors of different sizes"
    lines: list[str] = []
    if isinstance(incident.verdict, Mismatch):
        summary, lines = verdicts.explain_mismatch(
            incident.verdict, len(incident.activity), sources
        )
        lines += _why_they_parted(incident, sources)
    if over_sizes:
        victims = name_ranks(r for r, d in incident.deaths.items() if deaths.killed_over_sizes(d))
        lines.append(
            f"Gloo killed {victims} because the sizes differ. "
            "After `%ddp start --check`, ranks compare before sending, and none dies."
        )
    others = {rank: f for rank, f in own.items() if f.ename != "CollectiveMismatch"}
    groups = alike(others, lambda failure: (failure.ename, failure.evalue, failure.where))
    lines += at_most([_one_line(ranks, failure, sources) for ranks, failure in groups])
    lines += at_most(_handling({rank: f for rank, f in own.items() if rank not in others}))
    return _join(kernel_error("CollectiveMismatch", summary, lines), died)


def _handling(failures: dict[int, Failure]) -> list[str]:
    return [
        f"{label(ranks)} got there while handling {text}"
        for ranks, text in alike({r: f.handling for r, f in failures.items() if f.handling})
    ]


def _stopped(incident: Incident, sources: Sources) -> list[str]:
    """A line for each set of ranks that failed only because something else did."""
    own = _own_failures(incident)
    stopped = {rank: f for rank, f in incident.failures.items() if rank not in own}
    lines = _handling(stopped)
    verdict = incident.verdict
    if isinstance(verdict, Mismatch):
        return at_most(lines)
    if verdict:
        told = {wait.rank for wait in verdict.waits}
        stopped = {rank: f for rank, f in stopped.items() if rank not in told}
    culprits = own.keys() | incident.deaths.keys()
    by_rank: dict[int, list[Wait]] = {rank: [] for rank in incident.failures}
    for wait in (wait for wait in incident.waits if not wait.op.background):
        by_rank.get(wait.rank, []).append(wait)
    found = (_wait_of(by_rank[r], f, culprits, r in incident.held_up) for r, f in stopped.items())
    waits = list(filter(None, found))
    for ranks, wait in verdicts.grouped(waits):
        were = agree(ranks, "was", "were")
        operation = verdicts.operation(wait, len(incident.activity), sources)
        lines.append(
            f"{label(ranks)} {were} waiting for {verdicts.awaited(wait)} in {operation} "
            f"and {were} released."
        )
    for wait in waits:
        del stopped[wait.rank]
    for index, (ranks, failure) in enumerate(alike(stopped, lambda f: (f.where, f.op_failed))):
        were = agree(ranks, "was", "were")
        did = "released from a collective" if failure.op_failed else "interrupted"
        place = f"at {sources.describe(failure.where)}" if failure.where else "between statements"
        lines.append(f"{label(ranks)} {were} {did} {place}")
        if (
            incident.interrupted
            and not (culprits or failure.op_failed)
            and index < _MOST_TRACEBACKS
        ):
            lines[-1] = "\n".join([lines[-1], *failure.traceback])
    return at_most(lines)


def _wait_of(waits: list[Wait], failure: Failure, culprits: set[int], held_up: bool) -> Wait | None:
    here = [wait for wait in waits if wait.op.site == failure.where]
    # On NCCL a rank runs on past the operation, and is held up somewhere later.
    passed = [w for w in waits if not here and (held_up or w.op.awaited)]
    first = max(passed, key=lambda w: w.op.age, default=None)
    last = min(here or (waits if failure.op_failed else []), key=lambda w: w.op.age, default=None)
    wait = first or last
    if wait and (blamed := tuple(rank for rank in wait.missing if rank in culprits)):
        return Wait(wait.rank, wait.channel, wait.op, blamed)
    return wait
