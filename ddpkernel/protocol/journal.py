"""What each statement did, and how `%ddp resume` runs the few that it needs again."""

from typing import Literal

from msgspec import Struct

Position = tuple[int, int]  # a top-level statement's line and column
RandomStates = dict[str, bytes]  # by generator
Target = tuple[str, str]  # a variable, and one of its fields or else nothing

# Where ranks differ, the one that comes later here counts.
Role = Literal[
    "library",  # it imports or sets up a library, which no pickle would do again
    "setup",  # it used no result of training
    "reading",  # it used one, and made no model or the like
    "derived",  # it used one, and made such a thing
    "training",  # it began an optimizer step. A replay of it ends there
]


class Facts(Struct, frozen=True, omit_defaults=True):
    reads: tuple[str, ...] = ()  # also through the functions that it names
    binds: tuple[str, ...] = ()
    deletes: tuple[str, ...] = ()  # among those
    changes: tuple[str, ...] = ()  # the settings, such as a dictionary, that it visibly alters
    builds: bool = False  # it bound a model, an optimizer or the like
    communicated: bool = False
    effect: str = ""  # outside the process, as in "started a program"
    guarded: bool = True  # a replay can be kept from repeating the harm of it
    sized: tuple[Target, ...] = ()  # it computed these from the rank or the world size
    depends: tuple[str, ...] = ()  # so it did these, but running it again would not be right


class Statement(Struct, frozen=True, omit_defaults=True):
    position: Position
    role: Role
    random: dict[int, RandomStates] = {}  # by rank: those that it drew from, as they were before
    facts: Facts = Facts()
    only: dict[str, tuple[int, ...]] = {}  # what it did not bind on every rank, and where it did


class Entry(Struct, frozen=True, omit_defaults=True):
    """A part of a cell that ran, or a `%ddp copy`."""

    count: int
    code: str  # the whole cell
    world_size: int
    lines: tuple[int, int] = (0, 0)
    statements: tuple[Statement, ...] = ()
    copy: tuple[str, ...] = ()  # the command's words


class Replay(Struct, frozen=True):
    """Makes an Execute run only this statement, in silence, and overwrite no file."""

    position: Position
    role: Role
    random: RandomStates = {}
    saved: tuple[str, ...] = ()  # the variables that it takes from the save
    sized: tuple[Target, ...] = ()  # what it computes in place of the save's
