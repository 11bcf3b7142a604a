"""Why a cell can't finish, with the evidence."""

from enum import Enum, auto

from msgspec import Struct

from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.snapshots import Call, Channel, Op, Site


class Activity(Enum):
    RUNNING = auto()
    LEFT = auto()  # finished the cell, or failed in it
    ABSENT = auto()  # was never in it
    DEAD = auto()


class Wait(Struct, frozen=True):
    """An operation that `rank` has issued and the `missing` ranks have not."""

    rank: int
    channel: Channel
    op: Op
    missing: Ranks
    guessed: bool = False  # the rank may be waiting for something else


class Deadlock(Struct, frozen=True):
    waits: tuple[Wait, ...]
    cycle: Ranks = ()
    unmatched: bool = False  # nobody is blocked, but the cell ended with these left over


class Row(Struct, frozen=True):
    ranks: Ranks
    call: Call
    site: Site | None


class SizeMismatch(Struct, frozen=True):
    """One pair of ranks in an all_to_all, and the elements that each counts on."""

    sender: int
    receiver: int
    sent: int
    expected: int


class Mismatch(Struct, frozen=True):
    channel: Channel
    seq: int
    rows: tuple[Row, ...]  # empty if it happened at or before seq, and is no longer on record
    pair: SizeMismatch | None = None  # where the calls are alike, but their sizes don't fit


Verdict = Deadlock | Mismatch
