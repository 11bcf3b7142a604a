"""`%ddp copy`, and the chunks in which large data leaves or reaches a rank."""

from typing import Literal

from msgspec import Struct

CHUNK_BYTES = 8 << 20

# "either" loads in place what is built alike, and replaces the rest.
Mode = Literal["either", "replace", "in-place"]


class Segment(Struct, frozen=True, array_like=True):
    """A stretch of the data, which the receiver keeps in one piece."""

    size: int
    device: str  # of a tensor's storage; empty for plain bytes


class Dump(Struct, frozen=True):
    """Serialise variables, to be read in chunks. Answered with Dumped."""

    names: tuple[str, ...]


class Dumped(Struct, frozen=True):
    segments: tuple[Segment, ...]
    replicas: tuple[str, ...]  # keys of the DDP models anywhere in the variables


class Allocate(Struct, frozen=True):
    """Make room for the chunks to come. With no segments, let go of what the rank holds."""

    segments: tuple[Segment, ...] = ()
    source_device: str = "cpu"


class Chunk(Struct, frozen=True):
    """A piece of serialised variables, or of a trace. Its bytes travel as the message's buffer."""

    offset: int


class Load(Struct, frozen=True):
    """Set the variables whose chunks have arrived. Answered with Loaded."""

    mode: Mode


class Loaded(Struct, frozen=True):
    unequal: tuple[str, ...]  # what still differs, in objects that were loaded in place
    untied: tuple[str, ...]  # other variables, which share less with these than on the source
    unhooked: tuple[str, ...]  # parameters with fewer hooks than there
    foreign: tuple[str, ...]  # attributes that hold the source's rank
    updated: tuple[str, ...]  # functions and classes that the values use, now as on the source
    kept: tuple[str, ...]  # likewise, but left as this rank has them
