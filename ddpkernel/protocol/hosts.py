"""What the front and a host agent say to each other."""

import sys
from typing import Any, NamedTuple

from msgspec import Struct

from ddpkernel.protocol.events import Warned
from ddpkernel.protocol.insights import Memory
from ddpkernel.protocol.placement import Inventory
from ddpkernel.protocol.snapshots import LastOp
from ddpkernel.protocol.stacks import Probe

# Asks a rank to flush its files and exit. Unlike SIGTERM, no library has a use for it.
FAREWELL_SIGNAL = 40
# So that no firewall forgets a connection while the user is away.
KEEPALIVE = {"tcp_keepalive": 1, "tcp_keepalive_idle": 60, "tcp_keepalive_intvl": 600}


def heartbeat_options(seconds: float) -> dict[str, int]:
    # For both ends of a pulse. A quarter of the time is left for asking the launcher why.
    return {"heartbeat_ivl": int(seconds * 30), "heartbeat_timeout": int(seconds * 700)}


CLAIMS_BYTES = 1 << 16
BOARD_ROW_BYTES = 1 << 16


class Descriptors(NamedTuple):
    """What an agent hands to a rank."""

    stdout: int
    stderr: int
    wakeup: int  # a pipe that tells the agent to read `events`
    doorbell: int
    crash: int
    last_op: int
    events: int  # a file in memory: see event_buffer.py
    stdout_reader: int  # only to see whether the agent has emptied the pipe
    stderr_reader: int
    store: int  # a file in memory, through which ranks on one machine meet
    claims: int  # another, in which they compare their operations
    board: int  # and one in which each says how far it is


def python_command(module: str, python: str = "") -> list[str]:
    """Runs module.main(), without letting files in the working directory shadow its imports."""
    code = f"import sys; sys.path[:] = filter(None, sys.path); import {module} as m; m.main()"
    return [python or sys.executable, "-c", code]


class Bootstrap(Struct, frozen=True):
    """What an agent starts from. It holds a key, so it never goes in argv or a variable."""

    version: str  # of ddpkernel; every version must be able to read this field
    server_key: str
    addresses: tuple[str, ...]  # the front's, to be tried in turn
    link_port: int
    pulse_port: int = 0
    timeout: float = 0.0
    name: str = ""  # the host's, where the launcher knows it
    directory: str = ""
    environment: dict[str, str] = {}


class StoreAddress(Struct, frozen=True):
    # Of the front's store, for ranks that share no files.

    url: str
    server_key: str


class RankSpec(Struct, frozen=True):
    uid: str  # names this process; a replacement gets a new one
    rank: int
    local_rank: int
    world_size: int
    device: str
    backend: str
    no_nccl: str
    environment: dict[str, str]
    connection: dict[str, Any]  # the controller's, for engines
    run: str  # names this set of ranks in the store
    store: StoreAddress | None = None
    directory: str = ""  # to work in
    notice: str = ""  # a warning for its first cell

    @property
    def on_this_host(self) -> tuple[int, ...]:
        first = self.rank - self.local_rank
        return tuple(range(first, first + int(self.environment["LOCAL_WORLD_SIZE"])))

    @property
    def alone(self) -> bool:
        return len(self.on_this_host) == 1


class _Message(Struct, frozen=True, tag=True):
    pass


class Launch(_Message, frozen=True):
    spec: RankSpec
    spawn: bool
    changes: dict[str, str | None] = {}  # to the agent's environment


class Inspect(_Message, frozen=True):
    """What would the host have with these changes to its environment? Answered with Inspected."""

    changes: dict[str, str | None]


class Inspected(_Message, frozen=True):
    inventory: Inventory
    problem: str = ""  # why torch can't be imported so


class Signal(_Message, frozen=True):
    uid: str
    number: int
    children: bool = False


class Reset(_Message, frozen=True):
    """End every rank, and open a new store. Answered with Ready."""

    address: str
    port: int = 0  # to keep, if it is free


class Quit(_Message, frozen=True):
    """The answer to Evicted, once there is nothing left to save."""


class Evicted(_Message, frozen=True):
    """Slurm has told the agent to end, and will kill it before long."""


class Measure(_Message, frozen=True):
    """Answered with Measured."""


class FindFile(_Message, frozen=True):
    """Answered with FoundFile."""

    path: str


class FoundFile(_Message, frozen=True):
    exists: bool


class CheckReachability(_Message, frozen=True):
    """Try to reach these hosts. Answered at once with Reachability, about the round before."""

    addresses: dict[str, tuple[str, int]]


class Reachability(_Message, frozen=True):
    answered: frozenset[str]


class StartProbe(_Message, frozen=True):
    name: str
    uid: str
    probe: Probe


class StopProbe(_Message, frozen=True):
    name: str


class Probed(_Message, frozen=True):
    name: str
    data: bytes  # lines of Findings; empty once the probe has ended


class Hello(_Message, frozen=True):
    """An agent's first report."""

    name: str
    front: str  # the address at which it reached the kernel
    address: str  # its own, on that route
    interfaces: dict[str, str] = {}  # names, by address
    preset: dict[str, str] = {}  # variables by which the user has chosen an interface
    versions: dict[str, str] = {}
    elsewhere: str = ""  # its working directory, if it lacks the kernel's
    closed_port: int = 0  # refuses connections, which shows other hosts that this one is there
    key: str = ""  # the bootstrap's. Without CurveZMQ, nothing else shows that it is our agent


class Ready(_Message, frozen=True):
    inventory: Inventory
    store_port: int


class Broken(_Message, frozen=True):
    stderr: str


class Started(_Message, frozen=True):
    uid: str
    pid: int


class Emitted(_Message, frozen=True):
    """What a rank wrote. The events came before the descriptors' text."""

    uid: str
    events: bytes
    stdout: bytes
    stderr: bytes


class Exited(_Message, frozen=True):
    uid: str
    status: int  # the exit code, or minus the signal
    stacks: str = ""  # faulthandler's
    last_op: LastOp | None = None
    warnings: tuple[Warned, ...] = ()  # from C++, which the rank never got to filter


class Measured(_Message, frozen=True):
    memory: dict[str, Memory]  # resident, by uid


Command = (
    Launch
    | Inspect
    | Signal
    | Reset
    | Quit
    | Measure
    | FindFile
    | CheckReachability
    | StartProbe
    | StopProbe
)
Report = (
    Hello
    | Ready
    | Inspected
    | Broken
    | Evicted
    | Started
    | Emitted
    | Exited
    | Measured
    | FoundFile
    | Reachability
    | Probed
)
