"""Everything that went wrong in a cell, and what was done about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ddpkernel.protocol.execute import Failure
from ddpkernel.protocol.hosts import Exited
from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.snapshots import Op, Site
from ddpkernel.protocol.training import CounterKind, MemoryUse, ModelError, OptimizerState
from ddpkernel.protocol.verdicts import Activity, Verdict, Wait


class Loss(NamedTuple):
    """Something went missing, and ranks with it."""

    what: str
    why: str = ""

    @property
    def sentence(self) -> str:
        return f"{self.what} ended" + (f":\n{self.why.strip()}" if self.why else ".")


class Partition(NamedTuple):
    """Two hosts that can't reach each other."""

    hosts: tuple[str, str]
    ranks: tuple[Ranks, Ranks]

    def divides(self, members: Ranks) -> bool:
        return all(not set(side).isdisjoint(members) for side in self.ranks)


@dataclass(frozen=True)
class Death:
    exit: Exited
    last_words: str = ""
    last_seen: Site | None = None
    killed: bool = False  # by the kernel, because it would not stop
    lost: Loss | None = None


class UnevenCounter(NamedTuple):
    path: str
    kind: CounterKind
    values: list[tuple[Ranks, str]]
    older: bool  # it was there, and equal, before the cell


@dataclass
class Differences:
    """Where training stopped, what is unequal between ranks, and what makes it equal."""

    even: list[Mapping[int, OptimizerState]] = field(default_factory=list)
    uneven: list[Mapping[int, OptimizerState]] = field(default_factory=list)
    diverged: dict[str, tuple[Ranks, ...]] = field(default_factory=dict)  # with those that agree
    counters: list[UnevenCounter] = field(default_factory=list)
    spoiled: list[Mapping[int, OptimizerState]] = field(default_factory=list)
    pending: list[Mapping[int, OptimizerState]] = field(default_factory=list)
    sharded: bool = False  # some optimizer or its model is

    obstacle: str = ""  # why nothing can
    names: tuple[str, ...] = ()  # to copy
    source: int = 0
    targets: Ranks = ()
    statements: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    @property
    def needed(self) -> bool:
        return bool(self.uneven or self.spoiled or self.diverged or self.counters)


@dataclass
class Damage:
    """What the models' repair needs to know of a cell. It is kept until that repair succeeds."""

    cell_id: str
    failed: bool = False
    communicated: bool = False
    stepped: bool = False  # some optimizer did, or began to
    loop_variables: frozenset[str] = frozenset()
    aborted_in_backward: set[str] = field(default_factory=set)  # keys of groups


@dataclass
class Incident:
    activity: dict[int, Activity] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)
    deaths: dict[int, Death] = field(default_factory=dict)
    survived: dict[int, tuple[Failure, ...]] = field(default_factory=dict)  # as in Executed
    verdict: Verdict | None = None
    waits: tuple[Wait, ...] = ()  # operations left without a partner
    held_up: set[int] = field(default_factory=set)  # ranks whose GPUs waited for one of those
    interrupted: bool = False
    outran_stop: bool = False  # a rank finished the cell while it looked for a place to stop
    before_cell: bool = False  # found between cells, so this one did not run

    rebuilt: bool = False
    replaced: set[int] = field(default_factory=set)
    unreplaced: Ranks = ()  # their hosts are lost, or no new process would start
    stalled_by: tuple[Partition, ...] = ()  # the reason that the cell was stopped, if they were
    partitions: tuple[Partition, ...] = ()  # that are left, with the groups across them disabled
    lost_groups: set[Ranks] = field(default_factory=set)
    differences: Differences = field(default_factory=Differences)
    unknown_models: set[str] = field(default_factory=set)  # cut mid-step, and not reset
    caveats: set[str] = field(default_factory=set)  # what resetting models has changed
    model_errors: dict[int, set[ModelError]] = field(default_factory=dict)
    start_errors: dict[int, str] = field(default_factory=dict)  # of replacements
    discarded: set[str] = field(default_factory=set)  # models whose half-done step was
    lost_gpus: dict[int, str] = field(default_factory=dict)  # each with its error
    launch_blocking: bool = False  # as in TrainingState
    ran_past: dict[int, Op] = field(default_factory=dict)  # as in TrainingState
    reset_graphs: set[str] = field(default_factory=set)  # likewise
    memory: dict[int, MemoryUse] = field(default_factory=dict)  # after a rank has run out
    resume: str = ""  # what `%ddp resume` would do, if it is worth offering
    continue_offer: str = ""  # in place of that, and of any other remedy
    unrepaired: str = ""  # why the repair was given up

    @property
    def needs_resume(self) -> bool:
        return bool(self.deaths or self.unrepaired or self.lost_gpus or self.differences.spoiled)

    @property
    def failed(self) -> bool:
        """An interrupt that every rank caught, and that broke nothing, is no failure."""
        trouble = self.failures or self.deaths or self.verdict or self.stalled_by or self.unrepaired
        return bool(
            trouble
            or (self.interrupted and (self.rebuilt or self.outran_stop or self.differences.needed))
        )
