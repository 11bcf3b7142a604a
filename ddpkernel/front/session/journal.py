"""The record of what ran."""

import uuid
from collections.abc import Collection, Mapping, Sequence
from typing import Any, get_args

from msgspec.structs import replace

from ddpkernel.protocol.events import Ran
from ddpkernel.protocol.journal import Entry, Facts, Position, RandomStates, Role, Statement
from ddpkernel.protocol.saves import Manifest

_ROLES = get_args(Role)


class Journal:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.run = uuid.uuid4().hex  # names these ranks' training, and that of any who resume it
        self.experiment = uuid.uuid4().hex  # it changes when training starts over, or goes back
        self.half_resumed = ""  # the path of a save that these ranks have only a part of
        self.is_half_replayed = False  # likewise, where there was no save
        self.base = ""  # the path of the save that this experiment went on from
        self._saved_step = 0
        self.step = 0  # the last that a rank was seen at
        self.is_unfinished = False  # the last cell that trained
        self.replicated = False  # the last training had equal weights and gradients on all ranks

    def add(self, entry: Entry) -> None:
        """Running a cell again at once adds nothing, unless it builds something."""
        repeats = self.entries and _outline(self.entries[-1]) == _outline(entry)
        builds = any(one.role in ("library", "setup", "derived") for one in entry.statements)
        if entry.copy or (entry.statements and (builds or not repeats)):
            self.entries.append(entry)

    def note_training(self, steps_before: int) -> None:
        self.half_resumed, self.is_half_replayed = "", False
        if steps_before < self.step:
            self.start_over()

    def start_over(self) -> None:
        self.experiment, self._saved_step, self.base = uuid.uuid4().hex, 0, ""

    def experiment_at(self, step: int) -> str:
        """For a save. One cell may train several models in turn."""
        if step < self._saved_step:
            self.start_over()
        self._saved_step = step
        return self.experiment

    def go_on_from(self, save: Manifest, path: str, branches: bool) -> None:
        """What a branch trains must not push out, or be taken for, what it has left behind."""
        self.step, self.run, self.half_resumed = save.step, save.run, ""
        self.experiment = uuid.uuid4().hex if branches else save.experiment
        self._saved_step, self.base = save.step, path

    def note_samples(self, ran: Mapping[int, Sequence[Ran]], world_size: int) -> None:
        samples = [
            [one.sample for one in notes if one.role == "training"] for notes in ran.values()
        ]
        if any(samples):
            last = {found[-1] if found else None for found in samples}
            self.replicated = len(ran) == world_size and len(last) == 1


def _outline(entry: Entry) -> object:
    return entry.code, entry.lines, [(one.position, one.role) for one in entry.statements]


def with_statements(
    entry: Entry, ran: Mapping[int, Sequence[Ran]], unfinished: Collection[int]
) -> Entry:
    """Those that every rank got through. One that failed or killed a rank is not run again."""
    reached = (ran[rank][-1].position if ran[rank] else (0, 0) for rank in unfinished)
    limit = min(reached, default=None)
    found: dict[Position, dict[int, Ran]] = {}
    shared: dict[bytes, bytes] = {}  # ranks with one seed have equal states
    for rank, notes in ran.items():
        for one in (one for one in notes if limit is None or one.position <= limit):
            found.setdefault(one.position, {})[rank] = one
    statements = (
        Statement(
            position,
            max((one.role for one in by_rank.values()), key=_ROLES.index),
            {
                rank: {name: shared.setdefault(state, state) for name, state in one.random.items()}
                for rank, one in by_rank.items()
                if one.random
            },
            _merged([one.facts for one in by_rank.values()]),
            _partly_bound(by_rank, entry.world_size),
        )
        for position, by_rank in sorted(found.items())
    )
    return replace(entry, statements=tuple(statements))


def _merged(facts: Sequence[Facts]) -> Facts:
    """What it did on any rank."""
    if len(distinct := set(facts)) == 1:
        return facts[0]
    worst = max(distinct, key=lambda one: (not one.guarded, one.effect))
    listed: dict[str, Any] = {
        field: tuple(sorted({item for one in distinct for item in getattr(one, field)}))
        for field in ("reads", "binds", "deletes", "changes", "sized", "depends")
    }
    builds, communicated = any(f.builds for f in facts), any(f.communicated for f in facts)
    return replace(worst, builds=builds, communicated=communicated, **listed)


def _partly_bound(by_rank: Mapping[int, Ran], world_size: int) -> dict[str, tuple[int, ...]]:
    ranks: dict[str, list[int]] = {}
    for rank, one in by_rank.items():
        for name in one.facts.binds:
            ranks.setdefault(name, []).append(rank)
    return {name: tuple(some) for name, some in ranks.items() if len(some) < world_size}


def random_states_for(statement: Statement, rank: int, world_size: int) -> RandomStates:
    """`world_size` is that at which it first ran."""
    if rank < world_size:
        return statement.random.get(rank, {})
    # A new rank draws what the others drew only if they all drew alike.
    first, *others = (statement.random.get(old, {}) for old in range(world_size))
    return {n: s for n, s in first.items() if others and all(o.get(n) == s for o in others)}
