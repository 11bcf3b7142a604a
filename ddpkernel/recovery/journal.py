"""The record of what ran, and the plan for running it again."""

import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple, get_args

from msgspec.structs import replace

from ddpkernel.protocol.events import Ran
from ddpkernel.protocol.journal import Entry, Position, RandomStates, Replay, Role, Statement

_ROLES = get_args(Role)


class Journal:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.run = uuid.uuid4().hex  # names these ranks' training, and that of any who resume it
        self.incomplete = False  # a subshell has assigned something, which no replay can place
        self.step = 0  # the last that a rank was seen at
        self.replicated = False  # the last training had equal weights and gradients on all ranks

    def add(self, entry: Entry) -> None:
        """Running a cell again at once adds nothing, unless it builds something."""
        repeats = self.entries and _outline(self.entries[-1]) == _outline(entry)
        builds = any(one.role in ("setup", "derived") for one in entry.statements)
        if entry.copy or (entry.statements and (builds or not repeats)):
            self.entries.append(entry)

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
        )
        for position, by_rank in sorted(found.items())
    )
    return replace(entry, statements=tuple(statements))


class Segment(NamedTuple):
    """Statements that are replayed in one request."""

    role: Role
    statements: tuple[Statement, ...]
    world_size: int  # when they first ran

    @property
    def may_fail(self) -> bool:
        # It first ran on trained weights, and now meets others.
        return self.role != "setup"

    def replay_on(self, rank: int) -> Replay:
        return Replay(
            tuple((s.position, self._random(s, rank)) for s in self.statements), self.role
        )

    def _random(self, statement: Statement, rank: int) -> RandomStates:
        if rank < self.world_size:
            return statement.random.get(rank, {})
        # A new rank draws what the others drew only if they all drew alike.
        first, *others = (statement.random.get(old, {}) for old in range(self.world_size))
        return {n: s for n, s in first.items() if others and all(o.get(n) == s for o in others)}


def segments(entry: Entry) -> Iterator[Segment]:
    for role, run in groupby(entry.statements, lambda statement: statement.role):
        statements = tuple(run)
        if role == "setup":
            yield Segment(role, statements, entry.world_size)
        elif role != "reading":
            yield from (Segment(role, (one,), entry.world_size) for one in statements)
