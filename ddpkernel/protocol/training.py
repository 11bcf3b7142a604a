"""What a rank reports of its models after a failure, and the request to reset them."""

from msgspec import Struct


class ModelState(Struct, frozen=True):
    """One rank's replica or shard of a model."""

    key: str  # the same on every rank
    name: str = ""  # of its variable, if it has one
    needs_reset: bool = False
    suspect: bool = False  # reset it too, unless that would discard a step
    mid_step: bool = False  # a reset would discard a step
    used: bool = True  # in this cell. One with no name is mentioned only if it was
    phase: str = ""  # equal on ranks whose next step will issue the same collectives
    caveats: tuple[str, ...] = ()  # sentences on what a reset changes, with {} for the name
    checksum: int | None = None  # of weights that should be equal on all ranks
    changed: bool = True  # since the last checksum


class ModelError(Struct, frozen=True):
    """The kernel's work on one model failed."""

    name: str
    kind: str
    error: str


class Schedule(Struct, frozen=True):
    """The state of an optimizer or a scheduler."""

    state: str
    changed: bool  # in this cell


class TrainingState(Struct, frozen=True):
    models: tuple[ModelState, ...] = ()
    errors: tuple[ModelError, ...] = ()
    schedules: dict[str, Schedule] = {}  # by variable
    scalers: dict[str, str] = {}  # each GradScaler's state, likewise. Only with checksums


class GetTrainingState(Struct, frozen=True):
    """Ask an idle rank for its TrainingState."""

    token: str
    mark: str  # of the cell that has just ended
    failed: bool = False
    communicated: bool = False  # any rank did, in that cell
    aborted_in_backward: tuple[str, ...] = ()  # keys of groups
    checksums: bool = False


class ResetModels(Struct, frozen=True):
    """Discard the step under way in each. Answered with the ModelErrors."""

    token: str
    keys: tuple[str, ...]
