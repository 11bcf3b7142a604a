"""What a rank knows about its own communication at one moment."""

import functools
from collections.abc import Callable
from enum import IntEnum
from hashlib import blake2b

from msgspec import Struct
from msgspec.structs import replace

from ddpkernel.protocol.ranksets import Ranks


class Site(Struct, frozen=True, array_like=True):
    """A line of the user's code."""

    file: str
    line: int


class Channel(Struct, frozen=True, array_like=True):
    """A sequence of operations that every member must issue alike, and in the same order.

    A group's collectives are one channel. So are its messages from one rank to another with one
    tag, whose members are (sender, receiver). Receives from any source have only the receiver.
    """

    group: str
    members: Ranks
    tag: int | None = None  # None for collectives
    device: str = ""  # only where a group has a backend for each device type

    def __hash__(self) -> int:
        # Not of all members, which would make each pass over N ranks cost N squared.
        return hash((self.group, self.members[:2], self.tag, self.device))

    @property
    def any_source(self) -> bool:
        return self.tag is not None and len(self.members) == 1


class Call(Struct, frozen=True, array_like=True):
    op: str
    details: str  # dtype, shape and options, for people
    code: int  # equal exactly when two calls may be paired
    sends: tuple[int, ...] = ()  # in an all_to_all, how many elements go to each member
    receives: tuple[int, ...] = ()


class Op(Struct, frozen=True, array_like=True):
    seq: int  # counts from 1 on its channel
    call: Call
    site: Site | None = None
    digest: int | None = None  # call.code plus a hash of the digest before: see chain
    done: bool = True
    blocking: bool = False  # its thread, or its CUDA stream, can't go on until it is done
    awaited: bool = False  # the rank needs it, but may issue other ops meanwhile
    background: bool = False  # issued by a thread that the user started
    age: float = 0.0
    backward: bool = False  # issued during a backward pass, as DDP's and FSDP's are
    on_stream: bool = False  # on NCCL's default stream: it holds up that, and not the host
    balance: int = 0  # of this call and all before it: see balance_of
    holds_host: bool = False  # although it is on that stream, the host waits for it too


_MULTIPLIER, _MODULUS = 0x9E3779B97F4A7C15, 2**61 - 1


def chain(digest: int, code: int) -> int:
    """The digest after one more call. Taking the code away leaves a hash of the history."""
    return (digest * _MULTIPLIER + 1) % _MODULUS + code


def balance_of(call: Call, position: int) -> int:
    """Adds up to zero over a group if each member receives what the others send it."""
    sent = sum(_scrambled(position, peer, size) for peer, size in enumerate(call.sends))
    return sent - sum(_scrambled(peer, position, size) for peer, size in enumerate(call.receives))


def _scrambled(sender: int, receiver: int, size: int) -> int:
    # Not linear, or one size too large and another too small would cancel.
    return int.from_bytes(
        blake2b(b"%d %d %d" % (sender, receiver, size), digest_size=4).digest(), "little"
    )


class ChannelSummary(Struct, frozen=True, array_like=True):
    channel: Channel
    ops: tuple[Op, ...]  # the most recent and the unfinished ones, in order
    queued: int = 0  # how many of the last ones wait behind a blocking op on a CUDA stream
    ordered: bool = True  # False once a receive from any source has overlapped with another

    @property
    def count(self) -> int:
        return self.ops[-1].seq if self.ops else 0


class Settled(Struct, frozen=True, array_like=True):
    """The first messages on a channel, which both ends have finished and agree on."""

    channel: Channel
    count: int
    digest: int  # of the last of them

    def rebase(self, seq: int, digest: int, code: int) -> tuple[int, int]:
        """A later operation's seq and digest, had these never been issued."""
        ours = self.digest * pow(_MULTIPLIER, seq - self.count, _MODULUS)  # chain is linear
        return seq - self.count, (digest - code - ours) % _MODULUS + code

    def removed_from(self, summary: ChannelSummary) -> ChannelSummary:
        ops = []
        for op in (op for op in summary.ops if op.seq > self.count):
            seq, digest = self.rebase(op.seq, op.digest or 0, op.call.code)
            ops.append(replace(op, seq=seq, digest=None if op.digest is None else digest))
        return replace(summary, ops=tuple(ops))


class Threads(IntEnum):
    """What the user's background threads might still do."""

    IDLE = 0
    BUSY = 1
    COMMUNICATING = 2


class GroupStatus(Struct, frozen=True, array_like=True):
    key: str
    members: Ranks
    backend: str
    aborted: bool = False  # its connections were closed to release a rank
    faulted: bool = False  # an operation on it raised, so its state is unknown
    bypassed: bool = False  # its backend was called directly, so its counts prove nothing


STEP = "optimizer.step"


class Meeting(Struct, frozen=True):
    """A wait outside any operation, until other ranks' positions under a key have reached ours."""

    key: str
    channel: Channel
    awaited: Ranks
    op: Op  # describes the wait. Its seq is the position, and it is done if an error has ended it


class Blocker(Struct, frozen=True):
    """What a rank waits for, other than ranks: a DataLoader's worker, or a lock on a file."""

    what: str
    stack: str = ""  # the worker's, as faulthandler writes it


class Snapshot(Struct, frozen=True, omit_defaults=True):
    serial: int = 0  # orders the snapshots of one rank
    summaries: tuple[ChannelSummary, ...] = ()
    groups: tuple[GroupStatus, ...] = ()
    threads: Threads = Threads.IDLE
    asleep: bool = False  # where torch's C++ waits for one of its unfinished ops, and nothing else
    maybe_waiting: bool = False  # asleep elsewhere in torch, perhaps for something unrelated
    where: Site | None = None
    groups_named: int = 0  # torch's counter for group names
    issued: int = 0  # operations since the rank started
    blocker: Blocker | None = None  # once it has lasted
    step: int = 0  # of the optimizer that stepped last
    per_second: float = 0.0  # iterations, of late
    training: bool = False  # a cell is running, and has begun an optimizer step
    generation: int = 0  # of the last DropChannels that it has obeyed
    meeting: Meeting | None = None
    positions: dict[str, int] = {}  # in this cell
    finished: bool = False  # the cell, so no step waits for it
    held_up_at: int | None = None  # `issued`, at the first that an abort found holding its stream
    gpu_error: str = ""  # that has made its GPU unusable for good


class LastOp(Struct, frozen=True, array_like=True):
    """Kept in shared memory, so that it outlives a rank that crashes."""

    channel: Channel
    call: Call
    site: Site | None
    seq: int = 0


LAST_OP_BYTES = 8192
LAST_OP_SEQ_BYTES = 8  # the record starts with seq; JSON follows, up to a NUL


# Each of N ranks would list N members. So evenly spaced ones travel as this mark and a range.
_RANGE = -1


def with_members(snapshot: Snapshot, change: Callable[[Ranks], Ranks]) -> Snapshot:
    summaries = tuple(
        replace(one, channel=replace(one.channel, members=change(one.channel.members)))
        if len(one.channel.members) > 3
        else one
        for one in snapshot.summaries
    )
    groups = tuple(
        replace(one, members=change(one.members)) if len(one.members) > 3 else one
        for one in snapshot.groups
    )
    return replace(snapshot, summaries=summaries, groups=groups)


@functools.lru_cache(4096)
def as_range(members: Ranks) -> Ranks:
    spacing = members[1] - members[0]
    bounds = (members[0], members[-1] + spacing, spacing)
    return (_RANGE, *bounds) if spacing and members == tuple(range(*bounds)) else members


@functools.lru_cache(4096)
def as_listed(members: Ranks) -> Ranks:
    """All ranks' snapshots then share one tuple, which also makes comparing them quick."""
    return tuple(range(*members[1:])) if members[0] == _RANGE else members
