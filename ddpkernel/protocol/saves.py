"""Writing a save and loading one. The front leads, so that neither needs a process group.

Stage            main thread     pickles the variables; an automatic save does so by itself
TakeInventory    saving thread   names each piece of data by its digest
WriteSave        saving thread   writes this rank's share of the pieces, and its own file
FinishSave       saving thread   on one rank: writes the checkpoint's metadata

PrepareLoad      main thread     reads and checks everything, and changes nothing
CommitLoad       main thread     once every rank has

BeginReplay      main thread     on new ranks. From here on no file can be changed
RestoreValues    main thread     unpickles all that refers to nothing rebuilt
FinishRestore    main thread     after the statements: fills what they built, and loads the rest
EndReplay        main thread
"""

from typing import Literal, NamedTuple

from msgspec import Struct

from ddpkernel.protocol.continuing import Standing

FORMAT_VERSION = 2
TENSORS = "tensors"  # the directory of the distributed checkpoint
VALUES = "values"  # that of all other large data
PIECES = "pieces.json"  # where each piece lies

Box = tuple[tuple[int, ...], tuple[int, ...]]  # a shard's offset and size
Kind = Literal["manual", "periodic", "default", "first", "live", "replaced"]


def rank_file(rank: int) -> str:
    return f"rank-{rank}.pt"


class Location(NamedTuple):
    """Of a piece, which is one tensor as torch.save writes it. Its name is `FOLDER/DIGEST`."""

    file: str
    offset: int
    length: int


class Item(Struct, frozen=True, array_like=True):
    """What a rank has of one entry in the checkpoint."""

    key: str
    nesting: tuple[str | int, ...]  # its keys in a nested state dict
    dtype: str  # empty for what is no tensor
    shape: tuple[int, ...]
    boxes: tuple[Box, ...]
    pieces: tuple[str, ...]  # one for each box
    owners: tuple[int, ...]  # the ranks that it is spread over; empty for all
    is_parameter: bool = False


class Stepping(Struct, frozen=True):
    """One optimizer, on one rank."""

    steps: int
    torn: bool = False
    spans_world: bool = False  # its model is DDP's, FSDP's or a DTensor over all ranks
    partitioned: bool = False  # as ZeRO is, where no shape shows what is missing
    spoiled: bool = False  # as in OptimizerState


class Contents(Struct, frozen=True, omit_defaults=True):
    """What became of the variables, on one rank or on any."""

    rebuilt: tuple[str, ...] = ()  # they hold what only a statement can make
    late: tuple[str, ...] = ()  # those, and all that refer to such a thing
    unpicklable: tuple[str, ...] = ()  # their statements may make them anew
    holders: tuple[str, ...] = ()  # those rebuilt or left out that hold a model or an optimizer
    lacks: dict[str, str] = {}  # why a variable is left out
    remarks: dict[str, str] = {}  # why one will not be quite as it was
    layouts: dict[str, list[list[int]]] = {}  # of DDP models' buckets, which all ranks must share
    modules: dict[str, tuple[str, str]] = {}  # the user's own, each with its path and digest
    needed_modules: tuple[str, ...] = ()  # those that a pickle refers to
    unfinished: tuple[
        Standing, ...
    ] = ()  # each rank's place in a training cell, or why it has none

    @property
    def lost_training(self) -> list[str]:
        return [name for name in self.holders if name in self.lacks]


class Inventory(Struct, frozen=True):
    step: int  # of the optimizer that stepped last
    optimizers: dict[str, Stepping] = {}
    models: tuple[str, ...] = ()
    items: tuple[Item, ...] = ()
    spoiled: tuple[str, ...] = ()  # those among the models, as in Stepping
    variables: tuple[str, ...] = ()
    pieces: dict[str, int] = {}  # with their sizes
    lasting: dict[str, str] = {}  # digests of the variables that a step doesn't bind afresh
    changing: tuple[str, ...] = ()  # those among them that training may have changed
    contents: Contents = Contents()
    stall: float = 0.0  # seconds for which staging held the training up
    is_copied: bool = True  # or else training waits for all of the writing too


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
    environment: dict[str, str | None]  # that the notebook set before it imported torch
    contents: Contents = Contents()
    variables: dict[str, tuple[int, ...]] = {}  # each with the ranks that lack it
    own: dict[int, tuple[str, ...]] = {}  # what another rank's values could not stand in for
    lasting: tuple[str, ...] = ()  # what training changes, and no step binds afresh
    experiment: str = ""  # it changes when training starts over
    cell_ids: tuple[str, ...] = ()  # of its notebook
    trained: tuple[str, ...] = ()  # in format 1, the values that training changed
    left_out: tuple[str, ...] = ()  # and those among them that could not be saved

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.files.values())

    def stored_key(self, key: str, rank: int) -> str:
        for index, ranks in enumerate(self.variants.get(key, ())):
            if rank in ranks:
                return variant_key(key, ranks, index)
        return key


class LiveState(NamedTuple):
    """What the running ranks hold."""

    step: int
    world_size: int
    ranks: tuple[int, ...]
    contents: Contents

    @property
    def absent(self) -> tuple[int, ...]:
        return tuple(rank for rank in range(self.world_size) if rank not in self.ranks)

    def as_manifest(self, contents: Contents) -> Manifest:
        """That of a save of it, as far as it is known without making one."""
        where = (self.step, self.world_size, self.ranks)
        return Manifest(FORMAT_VERSION, "live", 0.0, *where, "", "", {}, {}, (), {}, contents)


class Borrowing(NamedTuple):
    """Where a resume can't give every rank its own values."""

    takers: tuple[int, ...]
    donor: int
    dropped: tuple[int, ...]  # the ranks that there are no longer
    names: tuple[str, ...]  # that differ between ranks, or may
    died: bool


def donor_of(rank: int, ranks: tuple[int, ...]) -> int:
    """Whose values it gets. Without its own the last rank's, since rank 0 is often special."""
    return rank if rank in ranks else ranks[-1]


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
    pieces: tuple[str, ...]


class FinishSave(Struct, frozen=True):
    label: str
    items: tuple[Item, ...]  # under the keys that the checkpoint is to have
    locations: dict[str, Location]


class PollSave(Struct, frozen=True):
    """Answered with Polled, about the last of those three."""

    label: str


class Polled(Struct, frozen=True):
    done: bool
    inventory: Inventory | None = None
    locations: dict[str, Location] = {}


class DropSave(Struct, frozen=True):
    """Let go of what is staged or prepared. With a label, only of that."""

    label: str = ""


class PrepareLoad(Struct, frozen=True):
    directory: str
    manifest: Manifest
    only: tuple[str, ...] = ()  # these variables, if any are named


class CommitLoad(Struct, frozen=True):
    """Answered with Restored."""

    replayed: bool


class BeginReplay(Struct, frozen=True):
    directory: str
    manifest: Manifest | None


class RestoreValues(Struct, frozen=True):
    token: str
    withheld: tuple[str, ...] = ()  # the donor's variables that this rank never had


class FinishRestore(Struct, frozen=True):
    """Answered with Restored."""

    token: str
    remade: tuple[str, ...] = ()  # the variables that stay as the statements made them


class Restored(Struct, frozen=True):
    missing: dict[str, str] = {}  # each with the reason, if one is known
    remarks: dict[str, str] = {}  # on what is back, but not quite as it was
    remade: tuple[str, ...] = ()
    present: tuple[str, ...] = ()  # though the save lacks them
    computed: tuple[str, ...] = ()  # again, for this rank and size
    left: tuple[str, ...] = ()  # by a load, as the user has set them since
    loaded: tuple[str, ...] = ()  # the variables that a load has changed
    changed_modules: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()  # the names in `_kept` of a function's models and optimizers


class EndReplay(Struct, frozen=True):
    """Answered with the paths of the files that were kept from being overwritten."""
