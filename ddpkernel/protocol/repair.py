"""Watching, halting and repairing a rank."""

from msgspec import Struct

from ddpkernel.protocol.snapshots import Snapshot


class GetSnapshot(Struct, frozen=True):
    """Ask for a snapshot."""

    deep: bool = False  # with every operation on record


class Halt(Struct, frozen=True):
    """Stop the request with this token, and release the rank from any collective."""

    token: str


class Replica(Struct, frozen=True):
    """One rank's copy of a DDP model."""

    key: str  # the same on every rank
    name: str
    group: str
    phase: str  # equal on ranks whose next step will issue the same collectives
    torn: bool  # a step was left half done
    checksum: int | None = None
    changed: bool = True  # since the last checksum
    ran: bool = True  # a backward, in this cell
    static_graph: bool = False
    power_sgd: bool = False


class Shard(Struct, frozen=True):
    """One rank's part of an FSDP model."""

    key: str
    name: str
    mid_step: bool  # it awaits a backward, or holds gradients that are not yet reduced
    touched: bool  # this cell changed that
    torn: bool  # the cell's failure passed through some module


class Schedule(Struct, frozen=True):
    """Of an optimizer or a scheduler."""

    state: str
    changed: bool  # in this cell


class GetState(Struct, frozen=True):
    """Ask an idle rank for its RankState."""

    cell: str  # the token of the one that has just ended


class RankState(Struct, frozen=True):
    snapshot: Snapshot
    replicas: tuple[Replica, ...] = ()
    shards: tuple[Shard, ...] = ()
    schedules: dict[str, Schedule] = {}  # by variable
    scalers: dict[str, str] = {}  # each GradScaler's state, likewise. Only with checksums


class Repair(Struct, frozen=True):
    """Bring groups and models back in step. A rank with no group yet joins the default one."""

    token: str
    epoch: int = 0
    rebuild: tuple[str, ...] = ()
    discard: tuple[str, ...] = ()
    disable: tuple[str, ...] = ()  # aborted, until a lost host or link is back
    groups_named: int = 0
    reset: tuple[str, ...] = ()  # keys of DDP and FSDP models
    checksums: bool = False


def default_group_key(world_size: int) -> str:
    """The key of the default group that the kernel makes."""
    return group_key("0", tuple(range(world_size)), 0)


def group_key(name: str, members: tuple[int, ...], generation: int) -> str:
    # Two subgroups may share a name, and a destroyed group's name may come back.
    return f"{name}-{hash(members) & 0xFFFFFFFFFF:x}-{generation}"
