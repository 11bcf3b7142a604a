"""Finds what a failed cell has left uneven between ranks, and how to make it equal again."""

import re
from collections.abc import Collection, Mapping

from ddpkernel.protocol.incidents import Differences, UnevenCounter
from ddpkernel.protocol.ranksets import Ranks, format_ranks
from ddpkernel.protocol.training import Counter, OptimizerState, TrainingState
from ddpkernel.recovery.models import diverged_models
from ddpkernel.render.labels import alike

States = Mapping[int, TrainingState]
Optimizer = Mapping[int, OptimizerState]  # by rank

_MOST_MISSED_STEPS = 3  # of a scheduler, that are written out
_NAMES_A_RANK = re.compile(
    r"(?i)(\b|_)(rank|process_(zero|index)|(main|master)_process|is_(main|master))(\b|_)"
)


def find_differences(
    states: States, culprits: Collection[int], loop_variables: Collection[str], asymmetric: bool
) -> Differences:
    """`culprits` raised. Unless the failure is `asymmetric`, it met all ranks at the same place."""
    optimizers = _optimizers(states)
    stepped = [one for one in optimizers if any(part.stepped for part in one.values())]
    if spoiled := [one for one in optimizers if any(part.spoiled for part in one.values())]:
        sharded = any(part.sharded for one in optimizers for part in one.values())
        return Differences(spoiled=spoiled, sharded=sharded)
    uneven = [one for one in stepped if _is_uneven(one)]
    ignored = () if stepped else loop_variables
    counters = _uneven_counters(states, bool(stepped), ignored) if asymmetric or uneven else {}
    diverged = diverged_models(states)
    differences = Differences(
        even=[one for one in stepped if not _is_uneven(one)],
        uneven=uneven,
        pending=[one for one in optimizers if any(part.pending for part in one.values())],
        diverged=diverged,
        counters=[_describe(path, by_rank) for path, by_rank in counters.items()],
        sharded=any(part.sharded for one in optimizers for part in one.values()),
    )
    ranks = {rank for by_rank in (*uneven, *counters.values()) for rank in by_rank}
    ranks.update(rank for sets in diverged.values() for group in sets for rank in group)
    torn = {rank for one in uneven for rank, part in one.items() if part.torn}
    differences.obstacle = _obstacle(uneven, ranks - torn) if uneven else ""
    if ranks and not differences.obstacle:
        ran_on = {rank for rank, state in states.items() if state.ran_past} if diverged else set()
        source = _source(differences, ranks - torn, culprits, ran_on)
        _add_remedy(differences, optimizers, counters, source, ranks)
    return differences


def _optimizers(states: States) -> list[Optimizer]:
    found: dict[object, dict[int, OptimizerState]] = {}
    for rank in sorted(states):
        unnamed = [one for one in states[rank].optimizers if not one.name]
        named = {one.name: one for one in states[rank].optimizers if one.name}
        # From the last, since some ranks may have freed an earlier trial's.
        for key, one in (*named.items(), *enumerate(unnamed, -len(unnamed))):
            found.setdefault(key, {})[rank] = one
    stepped = (one for one in found.values() if any(part.stepped for part in one.values()))
    ranks = max(map(len, stepped), default=0)
    return [
        one
        for key, one in found.items()
        if type(key) is str or len(one) >= ranks or any(p.torn or p.spoiled for p in one.values())
    ]


def _is_uneven(optimizer: Optimizer) -> bool:
    parts = optimizer.values()
    return any(part.torn for part in parts) or len({part.steps for part in parts}) > 1


def _is_replicated(optimizer: Optimizer) -> bool:
    # Only on evidence: a copy would ruin a pipeline's stages, or an ensemble.
    parts = optimizer.values()
    sampled_alike = len({part.sample for part in parts}) == 1
    whole = not any(part.sharded for part in parts)
    return whole and (sampled_alike or all(part.replicated for part in parts))


def _obstacle(uneven: list[Optimizer], whole: set[int]) -> str:
    if any(part.sharded for one in uneven for part in one.values()):
        return "The state is sharded, so no copy can even them. `%ddp load` goes back to a save."
    if not whole:
        return "No rank is whole. `%ddp load` goes back to a save."
    if not all(map(_is_replicated, uneven)):
        return "Their weights or gradients differed already, so no copy is offered."
    if not all(part.variables for one in uneven for part in one.values()):
        return "It is in no variable, or its model is not, so it can't be copied."
    return ""


def _uneven_counters(
    states: States, stepped: bool, ignored: Collection[str]
) -> dict[str, dict[int, Counter]]:
    found: dict[str, dict[int, Counter]] = {}
    for rank in sorted(states):
        for path, counter in states[rank].counters.items():
            found.setdefault(path, {})[rank] = counter
    uneven = {
        path: by_rank
        for path, by_rank in found.items()
        if path not in ignored
        and not _NAMES_A_RANK.search(path)
        and len({(one.kind, one.variable) for one in by_rank.values()}) == 1
        and len({one.value for one in by_rank.values()}) > 1
        and _should_be_equal(list(by_rank.values()), stepped)
    }
    # A wrapper's train() sets the mode of what it wraps.
    modes = {
        path.removesuffix(".training") for path in uneven if _first(uneven[path]).kind == "mode"
    }
    inner = {f"{path}.training" for path in modes if path.rpartition(".")[0] in modes}
    return {path: by_rank for path, by_rank in uneven.items() if path not in inner}


def _should_be_equal(counters: list[Counter], stepped: bool) -> bool:
    befores = {one.before for one in counters}
    if len({one.at_first_step for one in counters} - {None}) > 1:  # as a rank's own flags do
        return False
    if counters[0].kind != "number":
        return len(befores) == 1 and (befores != {None} or stepped or counters[0].kind == "scaler")
    if steps := set.intersection(*(set(one.at_steps) for one in counters)):
        return len({one.at_steps[max(steps, key=int)] for one in counters}) == 1
    if len(befores) > 1 or befores == {None}:
        return False
    # With no step to compare at, it must look like a statement that only some ranks reached.
    numbers = [int(one.value) for one in counters if one.value.lstrip("-").isdigit()]
    one_apart = stepped and bool(numbers) and max(numbers) - min(numbers) == 1
    return one_apart or any(one.value == one.before for one in counters)


def _first(by_rank: Mapping[int, Counter]) -> Counter:
    return next(iter(by_rank.values()))


def _describe(path: str, by_rank: Mapping[int, Counter]) -> UnevenCounter:
    befores = {one.before for one in by_rank.values()}
    values = alike({rank: one.value for rank, one in by_rank.items()})
    return UnevenCounter(
        path, _first(by_rank).kind, values, len(befores) == 1 and befores != {None}
    )


def _source(
    differences: Differences, whole: set[int], culprits: Collection[int], ran_on: set[int]
) -> int:
    """The rank that got furthest. Those that `ran_on` past an aborted operation come last."""

    def merit(rank: int) -> tuple[int, ...]:
        steps = sum(one[rank].steps for one in differences.uneven if rank in one)
        sets: list[Ranks] = [ranks for sets in differences.diverged.values() for ranks in sets]
        sets += [ranks for counter in differences.counters for ranks, _ in counter.values]
        own = [len(ranks) for ranks in sets if rank in ranks]
        return steps, rank not in ran_on, len(own), rank not in culprits, sum(own), -rank

    return max(whole, key=merit)


def _add_remedy(
    differences: Differences,
    optimizers: list[Optimizer],
    counters: Mapping[str, Mapping[int, Counter]],
    source: int,
    ranks: set[int],
) -> None:
    touched = {*differences.diverged} | {
        _first(one).variable for one in counters.values() if _first(one).kind == "plateau"
    }
    names = [name for name in differences.diverged if name]
    for one in (one for one in optimizers if source in one and _is_replicated(one)):
        if one in differences.uneven or touched.intersection(one[source].variables):
            names += one[source].variables
    for path, by_rank in sorted(counters.items(), key=lambda item: _first(item[1]).kind == "rate"):
        counter = by_rank.get(source)
        copied = counter and counter.variable in names and counter.kind not in ("mode", "number")
        if counter is None or copied:
            continue
        if path == counter.variable:  # a number or a scaler, in a variable of its own
            names.append(path)
        elif statements := _statements(path, by_rank, counter):
            differences.statements += statements
        else:
            differences.left_out.append(path)
    differences.names, differences.source = tuple(dict.fromkeys(names)), source
    differences.targets = tuple(sorted(ranks))


def _statements(path: str, by_rank: Mapping[int, Counter], wanted: Counter) -> list[str]:
    """Python that gives the other ranks the wanted value. Nothing, if there is none."""
    others = alike({rank: one.value for rank, one in by_rank.items() if one.value != wanted.value})
    prefix = f"%rank {format_ranks(rank for ranks, _ in others for rank in ranks)}"
    if wanted.kind == "mode":  # back to how the cell began, and not on to one rank's evaluation
        method, mode = ("eval", "False") if wanted.before == "False" else ("train", "True")
        prefix = f"%rank {format_ranks(r for r, one in by_rank.items() if one.value != mode)}"
        return [f"{prefix} {path.removesuffix('training')}{method}();"]
    if wanted.kind in ("number", "rate"):
        return [f"{prefix} {path} = {wanted.value}"]
    if wanted.kind != "scheduler":
        return []
    missed = [(ranks, int(wanted.value) - int(value)) for ranks, value in others]
    if not all(0 < count <= _MOST_MISSED_STEPS for _, count in missed):
        return []
    call = path.removesuffix("last_epoch") + "step()"
    return [f"%rank {format_ranks(r)} {call}" for r, n in missed for _ in range(n)]
