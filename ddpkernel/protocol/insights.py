"""What ranks report for `%ddp compare`, `%%ddp profile` and `%ddp status`."""

from msgspec import Struct


class Fingerprint(Struct, frozen=True):
    """Evaluate an expression, and describe each value in it. Answered with Leaves."""

    token: str
    expression: str
    grads: bool = False


CLASS = "class"  # the form of such a leaf


class Leaf(Struct, frozen=True, array_like=True):
    form: str  # its type, or dtype and shape
    digest: str
    pieces: int = 0  # of numbers that can be fetched; none for other values
    shown: str = ""  # a short value itself
    flaws: str = ""  # NaN, Inf or both
    layout: str = ""  # a DTensor's mesh and placements
    shard: str = ""  # equal on the ranks that should hold the same part


class Leaves(Struct, frozen=True):
    leaves: dict[str, Leaf] = {}
    error: str = ""
    traits: dict[str, Leaf] = {}  # the classes of modules and of cells' objects, and modules' modes


class Piece(Struct, frozen=True):
    # Without a buffer, asks for a piece of a leaf. With one, for a Gap between it and its own.

    path: str
    index: int
    rtol: float = 0.0
    atol: float = 0.0


class Gap(Struct, frozen=True):
    largest: float = 0.0  # between finite values
    close: bool = True


class Release(Struct, frozen=True):
    """The comparison is over."""


class StartProfile(Struct, frozen=True):
    pass


class StopProfile(Struct, frozen=True):
    """Answered with a Profile. The trace's events then wait to be read as Chunks."""

    origin_ns: int  # the trace's zero, by the wall clock


class Traffic(Struct, frozen=True, array_like=True):
    calls: int = 0
    seconds: float = 0.0
    size: int = 0

    def parts(self) -> tuple[int, float, int]:
        return self.calls, self.seconds, self.size


class Profile(Struct, frozen=True):
    start: float  # of the cell, in seconds from the origin
    end: float
    waits: tuple[float, ...]  # the share spent waiting, of equal slices of the cell
    collectives: dict[str, Traffic]
    trace_bytes: int = 0
    blind: bool = False  # it is on a GPU, and the trace has nothing that ran there

    @property
    def waiting(self) -> float:
        return sum(self.waits) / len(self.waits) * (self.end - self.start)

    @property
    def computing(self) -> float:
        return self.end - self.start - self.waiting


class AskUsage(Struct, frozen=True):
    pass


class AskTime(Struct, frozen=True):
    """Answered with the host's clock, in nanoseconds."""


class Memory(Struct, frozen=True, array_like=True):
    current: int
    peak: int
