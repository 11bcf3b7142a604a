"""The statements that built the training state, and how `%ddp resume` runs them again."""

from typing import Literal

from msgspec import Struct

Position = tuple[int, int]  # a top-level statement's line and column
RandomStates = dict[str, bytes]  # by generator

# What a statement did. Where ranks differ, the one that comes later here counts.
Role = Literal[
    "setup",  # it used nothing that training has touched
    "reading",  # it used such a thing, and changed only what a save holds, so it is not replayed
    "derived",  # it used such a thing, and built something
    "training",  # it began an optimizer step, and is replayed up to there
]


class Statement(Struct, frozen=True, omit_defaults=True):
    position: Position
    role: Role
    random: dict[int, RandomStates] = {}  # by rank: those that it drew from, as they were before


class Entry(Struct, frozen=True, omit_defaults=True):
    """A part of a cell that ran, or a `%ddp copy`."""

    count: int
    code: str  # the whole cell
    world_size: int
    lines: tuple[int, int] = (0, 0)
    statements: tuple[Statement, ...] = ()
    copy: tuple[str, ...] = ()  # the command's words


class Replay(Struct, frozen=True):
    """Makes an Execute run only these statements, in silence, and overwrite no file."""

    random: tuple[tuple[Position, RandomStates], ...]
    role: Role
