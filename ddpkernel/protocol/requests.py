"""What the front asks of a rank, and the rank's replies."""

from typing import Any

from msgspec import Struct

from ddpkernel.protocol.events import Relay
from ddpkernel.protocol.insights import AskTime, AskUsage
from ddpkernel.protocol.snapshots import Site, Snapshot


class Execute(Struct, frozen=True):
    """Run part of a cell."""

    token: str
    typed: str  # the whole cell as typed, for history
    source: str  # the whole cell as this rank sees it, line for line
    lines: tuple[int, int]  # the part of source to run, as a slice
    file: str
    count: int
    groups_named: int
    silent: bool = False
    store_history: bool = True
    show_result: bool = True
    check: bool = False
    allow_stdin: bool = False
    parent: dict[str, Any] = {}  # the header of the front end's request
    comm: Relay | None = None  # a widget's message to handle, in place of code
    first: bool = True  # of the cell's parts
    more: bool = False  # another part follows on this rank
    chosen: bool = False  # by %%rank, so shell commands run on each rank, not once per host
    chosen_lines: tuple[int, ...] = ()  # likewise, by %rank
    exit_code: int | None = None  # of a shell command that another rank ran for this one
    traced: bool = False  # by the visual debugger
    stops: bool = True  # whether breakpoint() opens pdb
    user_expressions: dict[str, str] = {}


class Failure(Struct, frozen=True):
    ename: str
    evalue: str
    traceback: tuple[str, ...] = ()
    path: tuple[Site, ...] = ()  # every frame; equal paths are the same failure
    where: Site | None = None
    time: float = 0.0
    halted: bool = False  # the kernel or the user stopped it
    transport: bool = False  # a peer's connection closed under it
    handling: str = ""  # the exception that was on its way out when it was halted


class Executed(Struct, frozen=True):
    snapshot: Snapshot
    seconds: float
    failure: Failure | None = None
    payload: list[dict[str, Any]] = []
    user_expressions: dict[str, Any] = {}
    exit_code: int | None = None
    sharded_steps: int = 0  # of optimizers over DTensors
    sent: float = 0.0  # by the same clock as the failure's time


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


class Dump(Struct, frozen=True):
    """Serialise variables, to be read in chunks."""

    names: tuple[str, ...]


CHUNK_BYTES = 8 << 20


class Chunk(Struct, frozen=True):
    """A piece of serialised variables, or of a trace. Its bytes travel as the message's buffer."""

    offset: int


class Load(Struct, frozen=True):
    """Set the variables whose chunks have arrived. Answered with Loaded."""

    source_device: str


class Dumped(Struct, frozen=True):
    size: int
    replicas: tuple[str, ...]  # keys of the DDP models anywhere in the variables


class Loaded(Struct, frozen=True):
    unequal: tuple[str, ...]  # what still differs, in models that were loaded in place
    untied: tuple[str, ...]  # other variables, which share less with these than on the source
    unhooked: tuple[str, ...]  # parameters with fewer hooks than there
    foreign: tuple[str, ...]  # attributes that hold the source's rank
    redefined: tuple[str, ...]  # classes whose names mean something else here


class Answer(Struct, frozen=True):
    """To the rank's prompt with this number."""

    number: int
    text: str


class Dap(Struct, frozen=True):
    """A request for the rank's debugpy. Its response and events are pushed to the front."""

    message: dict[str, Any]


class Explore(Struct, frozen=True):
    """A debugger's question about a rank that is not stopped."""

    command: str
    arguments: dict[str, Any]


class Stacks(Struct, frozen=True):
    """Ask for every thread's Python stack."""


def default_group_key(world_size: int) -> str:
    """The key of the default group that the kernel makes."""
    return group_key("0", tuple(range(world_size)), 0)


def group_key(name: str, members: tuple[int, ...], generation: int) -> str:
    # Two subgroups may share a name, and a destroyed group's name may come back.
    return f"{name}-{hash(members) & 0xFFFFFFFFFF:x}-{generation}"


# Any of the requests here or in insights.py.
Request = Struct
# Served by a thread of its own, even while a cell is blocked.
ON_CONTROL = (GetSnapshot, Halt, Answer, Dap, Explore, Stacks, AskUsage, AskTime)
PUSH = "ddp_push"  # the type of a message that a rank sends unasked


def message_type(kind: type[Request]) -> str:
    return f"ddp_{kind.__name__.lower()}_request"
