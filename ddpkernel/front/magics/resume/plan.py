"""What each new rank gets in a resume: whose values, and which statements."""

from collections.abc import Iterator, Mapping, Sequence

from ddpkernel.front.saves.rebuilding import Plan, Rebuilding, Step
from ddpkernel.protocol.journal import Entry, Statement
from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.saves import Borrowing, Manifest, donor_of


class Resuming:
    def __init__(self, manifest: Manifest, entries: Sequence[Entry], size: int) -> None:
        self._manifest, self.entries, self._size = manifest, entries, size
        self._rebuilding = rebuilding = Rebuilding(entries, manifest.contents)
        self._is_resized = size != manifest.world_size
        self._dead = [r for r in range(min(size, manifest.world_size)) if r not in manifest.ranks]
        self._had = {rank: rebuilding.bound_on(rank) for rank in self._dead}
        self._shared = rebuilding.bound_on(manifest.ranks[-1])
        self._usual = rebuilding.plan(self._is_resized)
        self._plans = {rank: rebuilding.plan(True, self._lost(rank)) for rank in self._dead}
        self._essential = rebuilding.makers_of_models()

    def _plan(self, rank: int) -> Plan:
        return self._plans.get(rank, self._usual)

    def _has(self, rank: int, name: str) -> bool:
        return donor_of(rank, self._manifest.ranks) not in self._manifest.variables.get(
            name, self._manifest.ranks
        )

    def _lost(self, rank: int) -> list[str]:
        """What only the dead rank had."""
        own = (name for name, had in self._had[rank].items() if had and not self._shared.get(name))
        return [name for name in own if not self._has(rank, name)]

    def withheld(self, rank: int) -> tuple[str, ...]:
        return tuple(name for name, had in self._had.get(rank, {}).items() if not had)

    def remade(self, rank: int) -> tuple[str, ...]:
        lost = self._lost(rank) if rank in self._had else ()
        return tuple(n for n in self._plan(rank).remade if n in lost or self._has(rank, n))

    def steps(self) -> list[dict[int, Step]]:
        """In order, each for the ranks that run it."""
        plans = {rank: self._plan(rank).steps for rank in range(self._size)}
        places = sorted({at for steps in plans.values() for at in steps})
        return [{r: steps[at] for r, steps in plans.items() if at in steps} for at in places]

    def reads_values(self, step: Mapping[int, Step]) -> bool:
        return any(
            not self._rebuilding.is_imported(n) and n in self._manifest.variables
            for one in step.values()
            for n in one.saved
        )

    def is_essential(self, step: Mapping[int, Step]) -> bool:
        return any(one.statement is maker for one in step.values() for maker in self._essential)

    def lacks(self, rank: int) -> dict[str, str]:
        """What is known beforehand not to come back on it."""
        lacks = self._manifest.contents.lacks.items()
        known = {
            n: why for n, why in lacks if n not in self._manifest.variables or self._has(rank, n)
        }
        lost = (name for name in self._plan(rank).barred if name not in known)
        return known | dict.fromkeys(lost, "only the rank that died had it")

    def stale(self) -> tuple[str, ...]:
        return tuple(name for name in self._usual.stale if name in self._manifest.variables)

    def borrowing(self) -> Borrowing | None:
        manifest = self._manifest
        takers: Ranks = tuple(rank for rank in range(self._size) if rank not in manifest.ranks)
        dropped = tuple(rank for rank in manifest.ranks if rank >= self._size)
        concerned = manifest.ranks if self._dead else dropped or manifest.ranks[-1:]
        uneven = {name for rank in concerned for name in manifest.own.get(rank, ())}
        uneven.difference_update(manifest.contents.rebuilt)
        if self._dead:  # nothing shows what its values were, so any of these may have differed
            uneven |= {
                *self._plans[self._dead[0]].stale,
                *manifest.lasting,
            } & manifest.variables.keys()
        uneven.difference_update(*(self.withheld(rank) for rank in self._dead))
        if not (self._dead or ((takers or dropped) and uneven)):
            return None
        return Borrowing(
            takers, manifest.ranks[-1], dropped, tuple(sorted(uneven)), bool(self._dead)
        )


def set_up_of(entry: Entry, has_facts: bool) -> Iterator[tuple[Statement, str]]:
    """Its statements that build something, each with the reason not to run it, if there is one."""
    for statement in entry.statements:
        facts, role = statement.facts, statement.role
        if role == "reading" or (has_facts and role == "training" and not facts.builds):
            continue
        barred = facts.effect and not (facts.guarded and (facts.binds or role == "library"))
        yield statement, facts.effect if barred else ""
