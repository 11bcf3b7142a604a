"""Where host agents are to run, and what the front and the launching process say about it."""

from msgspec import Struct

from ddpkernel.protocol.hosts import Bootstrap

LAUNCHERS = ("local", "ssh", "slurm", "mpi", "pbs", "lsf")


class Target(Struct, frozen=True):
    """Equal targets can use the same agents."""

    launcher: str = "local"
    hosts: tuple[str, ...] = ()
    nodes: int | None = None
    job_options: tuple[str, ...] = ()  # as sbatch takes them
    python: str = ""
    variables: tuple[str, ...] = ()
    address: str = ""
    timeout: float = 0.0

    @property
    def local(self) -> bool:
        return self.launcher == "local"


class Order(Struct, frozen=True):
    """The launching process's first line of input. Each later one lists hosts to start again."""

    target: Target
    bootstrap: Bootstrap
    ranks: int | None  # so that a job can ask for enough CPUs
    directory: str  # private, and on this machine


class Progress(Struct, frozen=True):
    """The answer to each line."""

    agents: int  # how many to expect
    waiting: str = ""  # for a scheduler, so no time limit applies
    ended: dict[str, str] = {}  # the launcher's own words, by host
    finished: str = ""  # its words, once the whole job is over
    notice: str = ""
    blocked: bool = False  # the scheduler has looked at the job, and can't start it yet
    seconds_left: float | None = None  # until its time limit
