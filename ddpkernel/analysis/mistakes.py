"""Finds the mistakes in what ranks have observed during one cell. A warning needs evidence."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ddpkernel.protocol import evidence
from ddpkernel.protocol.evidence import Observation
from ddpkernel.protocol.ranksets import Ranks, format_ranks, name_ranks
from ddpkernel.render.labels import alike, at_most

_MOST_OPEN = 2000  # observations that not all of their ranks have made
_SEEDS = {
    "torch": ("random_split", "generator=torch.Generator().manual_seed(0)"),
    "datasets": ("train_test_split", "seed=0"),
    "sklearn": ("train_test_split", "random_state=0"),
}


class Mistake(NamedTuple):
    message: str
    location: str
    ranks: Ranks
    is_error: bool


class Mistakes:
    def __init__(self) -> None:
        self._open: dict[tuple[str, Ranks], dict[int, Observation]] = {}
        self._found: dict[str, Mistake | None] = {}  # by kind; None if it is filtered out

    def add(self, rank: int, observation: Observation) -> None:
        key = observation.key, observation.ranks
        by_rank = self._open.setdefault(key, {})
        by_rank[rank] = observation
        if len(by_rank) == len(observation.ranks):
            self._judge(self._open.pop(key))
        elif len(self._open) > _MOST_OPEN:
            del self._open[next(iter(self._open))]

    def end(self) -> None:
        """Two ranks are enough for some mistakes."""
        for _, by_rank in sorted(self._open.items()):
            if isinstance(
                next(iter(by_rank.values())).evidence,
                evidence.Written | evidence.Logged | evidence.Finding,
            ):
                self._judge(by_rank)

    @property
    def found(self) -> list[Mistake]:
        return [mistake for _, mistake in sorted(self._found.items()) if mistake]

    def _judge(self, by_rank: Mapping[int, Observation]) -> None:
        first = by_rank[min(by_rank)]
        seen: Any = {rank: by_rank[rank].evidence for rank in sorted(by_rank)}
        kind = getattr(first.evidence, "kind", type(first.evidence).__name__)
        if kind not in self._found and (message := _JUDGES[type(first.evidence)](seen)):
            actions = (action for action, text in first.filters if re.match(text, message, re.I))
            action = next(actions, "default")
            mistake = Mistake(message, first.location, tuple(seen), action == "error")
            self._found[kind] = None if action == "ignore" else mistake


def _sets(groups: list[tuple[Ranks, Any]]) -> str:
    return " / ".join(at_most([name_ranks(ranks) for ranks, _ in groups], 6))


def _drift(seen: Mapping[int, evidence.Weights]) -> str:
    first = next(iter(seen.values()))
    apart = [n for n in first.digests if len({one.digests.get(n) for one in seen.values()}) > 1]
    if not apart:
        return ""
    if any(one.bypassed for one in seen.values()):
        cause = "The forward did not go through DDP. Call the wrapper, and not its `.module`."
    elif set(apart) <= {name for one in seen.values() for name in one.unknown}:
        cause = "DDP syncs only what was there and trainable when it was made, so wrap it again."
    elif any(one.unreduced for one in seen.values()):
        cause = "DDP saw no gradients, as after a cast or a move. Do that first, and then wrap it."
    elif any(one.unfinished for one in seen.values()):
        cause = (
            "DDP still waits for a parameter that was replaced or not used. Wrap the model again, "
            "with find_unused_parameters=True if need be."
        )
    elif len({one.rates for one in seen.values()}) > 1:
        cause = "The learning rate differs by rank. Set it, and step its scheduler, alike on all."
    else:
        cause = "Look for what changes weights, gradients or the optimizer on only some ranks."
    groups = alike(seen, lambda one: tuple(one.digests.get(name) for name in apart))
    names = ", ".join(at_most(apart, 4))
    if first.to_copy:
        source, *others = seen
        targets = format_ranks(others)
        cause += f" Then run `%ddp copy {' '.join(first.to_copy)} --from {source} --to {targets}`."
    return (
        f"The replicas of {first.model} have drifted apart ({_sets(groups)}), in {names}. {cause}"
    )


def _same_batches(seen: Mapping[int, evidence.Batches]) -> str:
    first = next(iter(seen.values()))
    # One batch over and over is a smoke test, and no sampler would help.
    if len(seen) < 2 or len(set(first.digests)) < 2 or len({o.digests for o in seen.values()}) > 1:
        return ""
    return (
        f"Every rank trains {first.model} on the same batches, so the others add nothing. Give the "
        "DataLoader a DistributedSampler, or each rank its own data."
    )


def _overlap(seen: Mapping[int, evidence.Share]) -> str:
    first = next(iter(seen.values()))
    if first.replicas < 2 or len({(one.length, one.replicas) for one in seen.values()}) > 1:
        return ""
    start = "The ranks' shares of the data overlap, and some of it is never seen."
    if len({one.order and sum(one.order) for one in seen.values()}) > 1:
        return (
            f"{start} Give every DistributedSampler the same seed, and set_epoch the same number."
        )
    if first.replicas == len(seen) > len({one.rank for one in seen.values()}):
        return f"{start} Give each DistributedSampler its own rank, or leave that argument out."
    return ""


def _split(seen: Mapping[int, evidence.Split]) -> str:
    groups = alike(seen, lambda one: one.indices)
    if len(groups) < 2 or len({one.dataset for one in seen.values()}) > 1:
        return ""
    function, seed = _SEEDS[groups[0][1].library]
    return (
        f"{function} differs by rank ({_sets(groups)}), so one rank trains on another's "
        f"validation data. Pass it {seed}."
    )


def _logged(seen: Mapping[int, evidence.Logged]) -> str:
    first = next(iter(seen.values()))
    return (
        f"{name_ranks(seen).capitalize()} all log {first.tag!r} to {first.folder}, so TensorBoard "
        "shows each step several times. Log under `if rank == 0:`, or give each rank a folder."
    ) * (len(seen) > 1)


def _written(seen: Mapping[int, evidence.Written]) -> str:
    if len(seen) < 2:
        return ""
    return (
        f"{name_ranks(seen).capitalize()} all write {next(iter(seen.values())).path}, which may "
        "leave it mixed or cut short. Write it under `%%rank 0` or `if rank == 0:`."
    )


def _not_a_number(seen: Mapping[int, evidence.NotANumber]) -> str:
    start = f"The weights of {next(iter(seen.values())).optimizer} are NaN."
    firsts = {rank: (one.step, one.stage) for rank, one in seen.items() if one.step is not None}
    if not firsts:
        return f"{start} Where that began was not seen. `%ddp load` goes back to a save."
    step, stage = min(firsts.values())
    ranks = name_ranks(rank for rank, first in firsts.items() if first == (step, stage))
    in_the_model = "Try a lower learning rate." if step > 1 else "Check the initial weights."
    hint = ("Check that batch.", in_the_model, "Check the loss and its targets.")[stage]
    return f"{start} It began in step {step} on {ranks}, in the {evidence.STAGES[stage]}. {hint}"


_JUDGES: dict[type, Any] = {
    evidence.Weights: _drift,
    evidence.Batches: _same_batches,
    evidence.Share: _overlap,
    evidence.Split: _split,
    evidence.Written: _written,
    evidence.Logged: _logged,
    evidence.NotANumber: _not_a_number,
    evidence.Finding: lambda seen: next(iter(seen.values())).message,
}
