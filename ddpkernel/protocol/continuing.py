"""Where a training cell that did not finish can go on. rank/loops/__init__.py has the design.

Executed.places   each rank's candidates
Settle            the front's choice, from which the rank makes its position
GetStanding       before `%ddp continue` changes anything
Execute.go_on     runs the cell from there
"""

from msgspec import Struct

NO_FIT = "the ranks have stopped at places that don't fit together"


class PlaceSummary(Struct, frozen=True, array_like=True):
    serial: int
    steps: int  # that the cell had begun
    issued: int  # operations, since the rank began
    since_step: int  # and since its last step
    top: str = ""  # equal on ranks that are at the top of the same iteration
    is_exact: bool = True  # or going on there leaves out some lines


class Standing(Struct, frozen=True, omit_defaults=True):
    """A rank's position, or why it has none."""

    cell: str = ""
    count: int = 0
    lines: tuple[int, int] = (0, 0)
    where: str = ""
    step: int = 0
    differs: tuple[str, ...] = ()
    obstacle: str = ""
    reads: tuple[str, ...] = ()  # the variables that the run needs
    changed: tuple[str, ...] = ()  # those among them that the user has changed since
    random: tuple[tuple[str, str], ...] = ()  # the default generators, with digests of their states
    drawn: tuple[str, ...] = ()  # those that the run draws from
    reloads: bool = False  # its data has to be loaded again, up to its place
    failed_batch: tuple[int, int] | None = None  # its iterator, and its number there
    has_raised: bool = False
    is_at_end: bool = False


class Settle(Struct, frozen=True):
    """Answered with the Standing."""

    token: str
    serial: int | None  # of its place, if there is one that fits the others'
    obstacle: str = ""
    layouts: dict[str, list[list[int]]] = {}  # as in Contents


class GetStanding(Struct, frozen=True):
    token: str


class GoOn(Struct, frozen=True):
    reloads: bool = False  # all ranks do, since a loader may communicate as it begins
    skip: tuple[int, int] | None = None  # the batch to leave out
