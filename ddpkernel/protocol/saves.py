"""Writing a save and loading one. The front leads, so that neither needs a process group.

Stage            main thread     gathers the state; an automatic save does so by itself
TakeInventory    saving thread   lists the tensors, with digests of those that may be replicas
WriteSave        saving thread   writes this rank's share of them, and its own values
FinishSave       saving thread   on one rank: writes the checkpoint's metadata
PrepareLoad      main thread     reads and checks everything, and changes nothing
CommitLoad       main thread     once every rank has
"""

from typing import Literal

from msgspec import Struct

FORMAT_VERSION = 1
TENSORS = "tensors"  # the directory of the distributed checkpoint

Box = tuple[tuple[int, ...], tuple[int, ...]]  # a shard's offset and size
Kind = Literal["manual", "periodic", "first", "live"]


def rank_file(rank: int) -> str:
    return f"rank-{rank}.pt"


class Item(Struct, frozen=True, array_like=True):
    """What a rank has of one entry in the checkpoint."""

    key: str
    shape: tuple[int, ...]
    boxes: tuple[Box, ...]
    size: int  # in bytes
    owners: tuple[int, ...]  # the ranks that it is spread over; empty for all
    digest: int = 0
    is_parameter: bool = False


class Stepping(Struct, frozen=True):
    """One optimizer, on one rank."""

    steps: int
    torn: bool = False
    spans_world: bool = False  # its model is DDP's, FSDP's or a DTensor over all ranks
    partitioned: bool = False  # as ZeRO is, where no shape shows what is missing
    spoiled: bool = False  # as in OptimizerState


class Inventory(Struct, frozen=True):
    step: int  # of the optimizer that stepped last
    optimizers: dict[str, Stepping] = {}
    models: tuple[str, ...] = ()
    items: tuple[Item, ...] = ()
    trained: tuple[str, ...] = ()  # the values that training changed
    left_out: tuple[str, ...] = ()  # those among them that can't be saved


class Manifest(Struct, frozen=True):
    """A save's save.json."""

    version: int
    kind: Kind
    time: float
    step: int
    world_size: int
    ranks: tuple[int, ...]  # that wrote it. The others had died, or were behind
    run: str  # stays the same through a resume
    save_every: str
    files: dict[str, tuple[int, int | None]]  # each one's size, and CRC unless it holds its own
    variants: dict[str, list[tuple[int, ...]]]  # keys whose value differs, with who shares each
    by_rank: tuple[str, ...]  # parameters that differ between ranks
    trained: tuple[str, ...]
    left_out: tuple[str, ...]
    environment: dict[str, str | None]  # that the notebook set before it imported torch

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.files.values())


def variant_key(key: str, ranks: tuple[int, ...], index: int) -> str:
    """The first variant has the plain key, which is what a torchrun script loads."""
    return f"rank{ranks[0]}/{key}" if index else key


class Survey(Struct, frozen=True):
    """Ask an idle rank for an Inventory with no digests and no values."""

    token: str


class Stage(Struct, frozen=True):
    label: str
    copy: bool  # so that cells can run while it is written


class TakeInventory(Struct, frozen=True):
    label: str
    directory: str


class WriteSave(Struct, frozen=True):
    label: str
    keys: dict[str, str]  # of the items that this rank writes, with the key to store each under


class FinishSave(Struct, frozen=True):
    label: str


class PollSave(Struct, frozen=True):
    """Answered with Polled, about the last of those three."""

    label: str


class Polled(Struct, frozen=True):
    done: bool
    inventory: Inventory | None = None


class DropSave(Struct, frozen=True):
    """Let go of what is staged or prepared. With a label, only of that."""

    label: str = ""


class SaveAt(Struct, frozen=True):
    """Save after so many steps of this request. Answered with the Pace."""

    token: str
    begun: int | None  # None calls it off


class Pace(Struct, frozen=True):
    begun: int
    per_second: float


class PrepareLoad(Struct, frozen=True):
    directory: str
    manifest: Manifest


class CommitLoad(Struct, frozen=True):
    """Answered with the names of what did not come back."""

    replayed: bool


class BeginReplay(Struct, frozen=True):
    """Sets the saved values, which later statements may need in place of those left out."""

    directory: str
    manifest: Manifest | None


class EndReplay(Struct, frozen=True):
    """Answered with the paths of the files that were kept from being overwritten."""
