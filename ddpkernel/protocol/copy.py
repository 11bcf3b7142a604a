"""`%ddp copy`, and the chunks in which large data leaves or reaches a rank."""

from msgspec import Struct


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
