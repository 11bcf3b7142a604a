"""Everything that went wrong in a cell, and what was done about it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ddpkernel.protocol.execute import Failure
from ddpkernel.protocol.hosts import Exited
from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.snapshots import Site
from ddpkernel.protocol.training import ModelError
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


@dataclass
class Damage:
    """What the models' repair needs to know of a cell. It is kept until that repair succeeds."""

    mark: str
    failed: bool = False
    communicated: bool = False
    aborted_in_backward: set[str] = field(default_factory=set)  # keys of groups


@dataclass
class Incident:
    activity: dict[int, Activity] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)
    deaths: dict[int, Death] = field(default_factory=dict)
    verdict: Verdict | None = None
    waits: tuple[Wait, ...] = ()  # operations left without a partner
    interrupted: bool = False
    before_cell: bool = False  # found between cells, so this one did not run

    rebuilt: bool = False
    aborted_nccl: bool = False
    replaced: set[int] = field(default_factory=set)
    unreplaced: Ranks = ()  # their hosts are lost, or no new process would start
    stalled_by: tuple[Partition, ...] = ()  # the reason that the cell was stopped, if they were
    partitions: tuple[Partition, ...] = ()  # that are left, with the groups across them disabled
    lost_groups: set[Ranks] = field(default_factory=set)
    diverged: dict[str, tuple[Ranks, ...]] = field(default_factory=dict)
    uneven: dict[str, tuple[Ranks, ...]] = field(default_factory=dict)  # schedules, likewise
    uneven_scalers: dict[str, tuple[Ranks, ...]] = field(default_factory=dict)
    caveats: set[str] = field(default_factory=set)  # what resetting models has changed
    model_errors: dict[int, set[ModelError]] = field(default_factory=dict)
    start_errors: dict[int, str] = field(default_factory=dict)  # of replacements
    discarded: set[str] = field(default_factory=set)  # models whose half-done step was
    sharded_steps: dict[int, int] = field(default_factory=dict)  # that each rank took in the cell
    unrepaired: str = ""  # why the repair was given up

    @property
    def failed(self) -> bool:
        """An interrupt that every rank caught, and that broke nothing, is no failure."""
        trouble = self.failures or self.deaths or self.verdict or self.stalled_by or self.unrepaired
        return bool(
            trouble or (self.interrupted and (self.rebuilt or self.diverged or self.model_errors))
        )
