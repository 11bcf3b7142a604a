"""What a failed cell's error says of optimizers, models and counters."""

from collections.abc import Mapping

from ddpkernel.protocol.incidents import Differences, UnevenCounter
from ddpkernel.protocol.ranksets import format_ranks, name_ranks
from ddpkernel.protocol.training import OptimizerState
from ddpkernel.render.labels import agree, alike, at_most

Optimizer = Mapping[int, OptimizerState]


def about_steps(differences: Differences, world_size: int, remedy: bool = True) -> list[str]:
    lines = _stopped_after(differences.even, world_size) + at_most(
        [*map(_uneven, differences.uneven)], 8
    )
    lines += at_most([*map(_spoiled, differences.spoiled)], 8)
    for name, sets in differences.diverged.items():
        agreeing = " / ".join(at_most([name_ranks(ranks) for ranks in sets], 8))
        model = f"`{name}`" if name else "a DDP model"
        lines.append(f"The replicas of {model} now have different weights ({agreeing}).")
    for before, when in ((True, "this cell"), (False, "the failure")):
        counters = [_counter(one) for one in differences.counters if one.older == before]
        if counters:
            lines.append(f"Equal before {when}, now different: {', '.join(at_most(counters, 8))}.")
    return lines + _remedy(differences, world_size) if remedy else lines


def about_gradients(differences: Differences) -> list[str]:
    if differences.uneven or not differences.pending:
        return []
    names = [*map(_name, differences.pending)]
    # As ZeRO holds another, with the same gradients.
    names = [name for name in names if not any(name.startswith(f"{n[:-1]}.") for n in names)]
    who = " and ".join(at_most(names, 4)) + (" have" if names[1:] else " has")
    return [
        f"There are gradients that {who} not applied, and the next backward adds to them. "
        "To take that step from its start, begin with zero_grad()."
    ]


def _name(optimizer: Optimizer) -> str:
    first = next(iter(optimizer.values()))
    return f"`{first.name}`" if first.name else f"the {first.kind} optimizer"


def _stopped_after(optimizers: list[Optimizer], world_size: int) -> list[str]:
    steps: dict[tuple[int, ...], list[str]] = {}
    for one in optimizers:
        count = next(iter(one.values())).steps
        steps.setdefault(tuple(one), []).append(f"step {count} of {_name(one)}")
    return [
        f"{'All ranks' if len(ranks) == world_size else name_ranks(ranks).capitalize()} stopped "
        f"after {' and '.join(at_most(reached, 4))}."
        for ranks, reached in steps.items()
    ]


def _uneven(optimizer: Optimizer) -> str:
    places = [
        f"{name_ranks(ranks)} {agree(ranks, 'is', 'are')} torn, inside step {part.steps + 1}"
        if part.torn
        else f"{name_ranks(ranks)} stopped after step {part.steps}"
        for ranks, part in alike(optimizer, lambda part: (part.steps, part.torn))
    ]
    return f"The steps of {_name(optimizer)} did not end evenly: {'; '.join(at_most(places, 8))}."


def _spoiled(optimizer: Optimizer) -> str:
    ranks = [rank for rank, part in optimizer.items() if part.spoiled]
    return (
        f"On {name_ranks(ranks)}, a step of {_name(optimizer)} was queued on the GPU behind a "
        "collective that never finished. It and its weights may be spoiled, and will not be saved."
    )


def _counter(counter: UnevenCounter) -> str:
    if counter.kind == "scaler":
        return f"the loss scale of `{counter.path}`, or when it will next grow"
    values = [f"{value} on {name_ranks(ranks)}" for ranks, value in counter.values]
    return f"`{counter.path}` ({', '.join(at_most(values, 4))})"


def _remedy(differences: Differences, world_size: int) -> list[str]:
    if differences.obstacle:
        return [differences.obstacle]
    commands = list(differences.statements)
    if differences.names:
        targets = (
            "all" if len(differences.targets) == world_size else format_ranks(differences.targets)
        )
        commands.insert(
            0, f"%ddp copy {' '.join(differences.names)} --from {differences.source} --to {targets}"
        )
    lines = ["To make them equal, run:", *(f"  {line}" for line in commands)] if commands else []
    if differences.left_out:
        lines.append(
            f"Set these by hand: {', '.join(f'`{path}`' for path in differences.left_out)}."
        )
    return lines
