"""Chooses the statements that a resume runs again. All else comes from the save.

    imports, and what sets up a library     always
    what made a sharded model or the like   always, with the statements that then worked on it
    what made a value that won't pickle     if it had no effect outside the process
    what was computed from the rank         on a rank that is new, or at another size

A chosen statement takes its inputs from the save. Only where an input has been bound again or
edited since, or is itself rebuilt, is that input's statement chosen too.
"""

import contextlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ddpkernel.protocol.journal import Entry, Facts, Statement, Target
from ddpkernel.protocol.saves import Contents

_KEPT = "_kept"  # a function's locals, which come from the statement that trained


class Step(NamedTuple):
    entry: Entry
    statement: Statement
    saved: tuple[str, ...] = ()  # its inputs from the save
    sized: tuple[Target, ...] = ()  # what it computes in place of the save's


class Plan(NamedTuple):
    steps: dict[int, Step]  # by their place among all statements
    remade: tuple[str, ...]  # the variables that stay as those make them
    barred: dict[str, str]  # why these can't be made again
    stale: tuple[str, ...]  # they came from the rank or the size, and are not computed again


class _Barred(Exception):
    pass


class Rebuilding:
    def __init__(self, entries: Sequence[Entry], contents: Contents) -> None:
        self._contents, self._absent = contents, {*contents.late, *contents.rebuilt}
        self._all = [Step(entry, one) for entry in entries for one in _statements_of(entry)]
        self._binders: dict[str, list[int]] = defaultdict(list)
        self._readers: dict[str, list[int]] = defaultdict(list)
        self._changed_last: dict[str, int] = {}
        self._trainings = [at for at, s in enumerate(self._all) if s.statement.role == "training"]
        for at, (_, statement, *_) in enumerate(self._all):
            for name in statement.facts.binds:
                self._binders[name].append(at)
            self._changed_last.update(dict.fromkeys(statement.facts.changes, at))
            for name in statement.facts.reads:
                self._readers[name].append(at)

    def bound_on(self, rank: int) -> dict[str, bool]:
        """For each variable that a statement has bound anywhere, whether that rank had it."""
        found = {}
        for _, statement, *_ in self._all:
            for name in statement.facts.binds:
                if rank in statement.only.get(name, (rank,)):
                    found[name] = name not in statement.facts.deletes
                found.setdefault(name, False)
        return found

    def is_imported(self, name: str) -> bool:
        binders = self._binders.get(name)
        return bool(binders) and self._all[binders[-1]].statement.role == "library"  # type: ignore[index]

    def makers_of_models(self) -> list[Statement]:
        """If one of these fails, going on would leave the ranks without their model."""
        names = (n.partition(".")[0] for n in self._contents.rebuilt if n in self._contents.holders)
        places = [at for name in names if (at := self._binder(name, len(self._all))) is not None]
        return [
            step.statement
            for at, step in self.plan().steps.items()
            if at in places or (at < max(places, default=0) and step.statement.facts.builds)
        ]

    def sized(self) -> set[str]:
        """The variables that another rank would compute for itself."""
        return {name for _, (name, field) in self._current_targets() if not field}

    def plan(self, resized: bool = False, lost: Collection[str] = ()) -> Plan:
        """A `resized` rank gets values that were made for another place, and none for `lost`."""
        contents, end = self._contents, len(self._all)
        self._chosen = {at for at, s in enumerate(self._all) if s.statement.role == "library"}
        targets = list(self._current_targets()) if resized else []
        self._fresh = {n for at, (n, _) in targets if n in self._all[at].statement.facts.binds}
        absent = (*contents.late, *contents.unpicklable, *contents.lacks, *lost)
        self._absent = {name.partition(".")[0] for name in absent}
        self._for_models: set[int] = set()
        self._is_for_a_model = False
        barred, remade = {}, []
        for name in (*contents.rebuilt, *contents.unpicklable, *lost):
            self._is_for_a_model = name in contents.rebuilt
            try:
                with self._all_or_none():
                    self._provide(
                        name.partition(".")[0], end, name in contents.rebuilt, name in lost
                    )
                remade += [name] * (name not in contents.rebuilt)
            except (_Barred, RecursionError) as error:
                barred[name] = str(error)
        computed: dict[int, list[Target]] = defaultdict(list)
        self._is_for_a_model, stale = False, list(self._dependent()) if resized else []
        for at, target in targets:
            try:
                with self._all_or_none():
                    self._choose(at, needed=False, alone=True)
                computed[at].append(target)
            except (_Barred, RecursionError):
                stale.append(target[0])
        steps = {
            at: self._all[at]._replace(saved=self._from_the_save(at), sized=tuple(computed[at]))
            for at in sorted(self._chosen)
        }
        anew = {name for found in computed.values() for name, field in found if not field}
        stale = [name for name in stale if name not in (*contents.rebuilt, *remade, *anew)]
        return Plan(steps, tuple(remade), barred, tuple(stale))

    def _dependent(self) -> Iterator[str]:
        for at, (_, statement, *_) in enumerate(self._all):
            yield from (
                name for name in statement.facts.depends if not self._is_rebound(name, at + 1)
            )

    def _current_targets(self) -> Iterator[tuple[int, Target]]:
        for at, (_, statement, *_) in enumerate(self._all):
            yield from (
                (at, t) for t in statement.facts.sized if not self._is_rebound(t[0], at + 1)
            )

    def _is_rebound(self, name: str, since: int) -> bool:
        return bool(binders := self._binders.get(name)) and binders[-1] >= since  # type: ignore[index]

    def _is_saved(self, name: str, at: int) -> bool:
        """Whether the save has the value that this statement read."""
        edited = at in self._for_models and self._changed_last.get(name, -1) > at
        return not (
            name in self._absent or name in self._fresh or edited or self._is_rebound(name, at)
        )

    def _from_the_save(self, at: int) -> tuple[str, ...]:
        def is_provided(name: str) -> bool:
            return not self._is_saved(name, at) and self._binder(name, at) in self._chosen

        return tuple(n for n in self._all[at].statement.facts.reads if not is_provided(n))

    def _binder(self, name: str, before: int) -> int | None:
        binders = self._binders.get(name, [])
        if name == _KEPT or (not binders and name in self._absent):  # it was still running
            binders = [at for at in self._trainings if at not in self._readers.get(name, ())]
        return binders[count - 1] if (count := bisect_left(binders, before)) else None

    @contextlib.contextmanager
    def _all_or_none(self) -> Iterator[None]:
        before = set(self._chosen)
        try:
            yield
        except BaseException:
            self._chosen = before
            raise

    def _provide(self, name: str, before: int, needed: bool, alone: bool) -> None:
        """Chooses what gives the variable the value that it had before that statement.

        What is `needed` holds a model, so it is worth a statement whose writes have to be guarded.
        A rank that runs it `alone` can't communicate.
        """
        if (binder := self._binder(name, before)) is None:
            if before == len(self._all):
                raise _Barred("no statement that ran to its end made it")
            return
        self._choose(binder, needed, alone)
        if name in self._contents.unpicklable:  # to use a pool or a connection again would do harm
            return
        pending, seen = [(name, binder)], {name}
        # Such as `fully_shard(net)`, and `block = net[0]` before `fully_shard(block)`.
        while pending:
            name, since = pending.pop()
            for at in (at for at in self._readers.get(name, ()) if since < at < before):
                if self._may_have_built(at):
                    with contextlib.suppress(_Barred), self._all_or_none():
                        self._choose(at, needed, alone)
                        facts = self._all[at].statement.facts
                        pending += ((n, at) for n in facts.binds if facts.builds and n not in seen)
                        seen.update(facts.binds)

    def _may_have_built(self, at: int) -> bool:
        """Once training has begun, a statement that communicates is taken to evaluate."""
        statement = self._all[at].statement
        evaluates = statement.facts.communicated and bisect_left(self._trainings, at)
        return not (statement.role == "training" or statement.facts.effect or evaluates)

    def _choose(self, at: int, needed: bool, alone: bool) -> None:
        if at in self._chosen:
            return
        entry, statement, *_ = self._all[at]
        facts, which = statement.facts, f"its statement in cell {entry.count}"
        if facts.effect and not (needed and facts.guarded):
            raise _Barred(f"{which} {facts.effect}, so it can't run again")
        if not needed and statement.role in ("reading", "training"):
            raise _Barred(f"{which} trained, or used what training made")
        if alone and facts.communicated:
            raise _Barred(f"{which} needs the other ranks")
        self._chosen.add(at)
        self._for_models.update([at] * self._is_for_a_model)
        for name in (name for name in facts.reads if not self._is_saved(name, at)):
            if name in self._absent:
                self._provide(name, at, needed, alone)
            else:  # the save's later value has to do, if the earlier one can't be had
                with contextlib.suppress(_Barred), self._all_or_none():
                    self._provide(name, at, False, alone)


def _statements_of(entry: Entry) -> Sequence[Statement]:
    if not entry.copy:
        return entry.statements
    names = tuple(word.strip(",") for word in entry.copy if word.strip(",").isidentifier())
    copied = tuple(name for name in names if name != "all")
    return [
        Statement((0, 0), "setup", facts=Facts(binds=copied, effect="is a copy", guarded=False))
    ]


def completed(contents: Contents, entries: Sequence[Entry]) -> Contents:
    """With what no statement can make again among what it lacks."""
    plan = Rebuilding(entries, contents).plan()
    barred = {name: f"it has to be rebuilt, and {why}" for name, why in plan.barred.items()}
    anew = {name: f"{contents.lacks[name]}, so its statement makes it anew" for name in plan.remade}
    return replace(
        contents,
        rebuilt=tuple(name for name in contents.rebuilt if name not in barred),
        unpicklable=plan.remade,
        lacks=barred | {name: why for name, why in contents.lacks.items() if name not in anew},
        remarks=contents.remarks | anew,
    )
