"""Running part of a cell on a rank, and what came of it."""

from typing import Any

from msgspec import Struct

from ddpkernel.protocol.continuing import GoOn, PlaceSummary
from ddpkernel.protocol.events import Relay
from ddpkernel.protocol.journal import Replay
from ddpkernel.protocol.ranksets import Ranks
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
    cell_id: str  # when it changes, the rank notes the state that a failure is later compared with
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
    ranks: Ranks = ()  # that run it, unless all do
    for_the_host: bool = False  # it is a shell command, which this rank runs for its host
    chosen_lines: tuple[int, ...] = ()  # likewise, by %rank
    exit_code: int | None = None  # of a shell command that another rank ran for this one
    traced: bool = False  # by the visual debugger
    stops: bool = True  # whether breakpoint() opens pdb
    user_expressions: dict[str, str] = {}
    save_every: int | None = None  # steps. With 0, only when the front says
    save_first: bool = False  # also before the first step
    watch: bool = False  # for mistakes that raise nothing
    reports_progress: bool = False
    replay: Replay | None = None
    go_on: GoOn | None = None  # from the rank's position in this cell
    hidden: bool = False  # it is the front end's own, so its output is neither merged nor a cell's
    answers: bool = True  # this rank's output is the one that such a request gets


class Failure(Struct, frozen=True):
    ename: str
    evalue: str
    traceback: tuple[str, ...] = ()
    path: tuple[Site, ...] = ()  # every frame; equal paths are the same failure
    where: Site | None = None
    time: float = 0.0
    halted: bool = False  # the kernel or the user stopped it
    op_failed: bool = False  # it is, or wraps, the error of one of the rank's operations
    handling: str = ""  # the exception that was on its way out when it was halted
    evaluates: bool = False  # it was in the forward of a parallel model that is in eval mode
    kept: tuple[str, ...] = ()  # the names in `_kept`: see rank/ipython/last_error.py

    @property
    def out_of_memory(self) -> bool:
        return self.ename == "OutOfMemoryError" or "CUDA error: out of memory" in self.evalue

    def is_knock_on(self, deaths: bool) -> bool:
        """Whether the kernel's abort or another rank's death caused it."""
        return self.halted or (self.op_failed and deaths)


class Executed(Struct, frozen=True):
    snapshot: Snapshot
    seconds: float
    failure: Failure | None = None
    payload: list[dict[str, Any]] = []
    user_expressions: dict[str, Any] = {}
    exit_code: int | None = None
    steps: int = 0  # that optimizers began
    trained_seconds: float = 0.0  # from the first of those to the last
    outran_stop: bool = False  # it ended before it had come to a place to stop
    environment: dict[str, str | None] = {}  # its changes to variables that are read at start
    has_torch: bool = False  # the notebook has imported it
    caught: Failure | None = None  # an Output widget showed it, and the code went on
    sent: float = 0.0  # by the same clock as the failure's time
    places: tuple[PlaceSummary, ...] = ()  # from which it could go on
    is_training: bool = False  # or had come to a loop that would
    layouts: dict[str, list[list[int]]] = {}  # of DDP's buckets, before a repair resets them
    survived: tuple[Failure, ...] = ()  # the last errors that its training loops have caught


class RunStartup(Struct, frozen=True):
    """Run the code with which the front end set up earlier ranks, and show nothing."""

    token: str
    codes: tuple[str, ...]


class CheckSyntax(Struct, frozen=True):
    """Answered with a list: the Failure of the first part that is not valid IPython, or none."""

    parts: tuple[tuple[str, tuple[int, int]], ...]  # each as Execute's source and lines
