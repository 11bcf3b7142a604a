"""Stopping at a whole step, what a rank reports of its training, and resetting its models."""

from typing import Literal

from msgspec import Struct

from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.snapshots import Op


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


class OptimizerState(Struct, frozen=True):
    name: str  # an expression for it, if a variable holds it
    kind: str
    steps: int  # that it has finished
    stepped: bool = True  # in this cell, or began to
    torn: bool = False  # the step after those was begun and not finished
    spoiled: bool = False  # a step may have run on the result of an operation that was aborted
    pending: bool = False  # a backward has left gradients that no step has applied
    sharded: bool = False
    replicated: bool = False  # its parameters belong to a DDP model
    sample: str = ""  # of its weights and gradients at the cell's first step
    variables: tuple[str, ...] = ()  # that hold it, its model and its schedulers, if any do


CounterKind = Literal["number", "mode", "rate", "scheduler", "plateau", "scaler"]


class Counter(Struct, frozen=True):
    """A small value that steers training. Each reading is its repr."""

    kind: CounterKind
    variable: str
    value: str
    before: str | None = None  # the cell
    at_steps: dict[str, str] = {}  # by number, as the cell's last few steps began
    at_first_step: str | None = None


class MemoryUse(Struct, frozen=True):
    """What a rank holds on its GPU, in bytes."""

    held: int
    largest: tuple[tuple[str, int], ...]  # variables, each as it is shown
    elsewhere: int = 0  # in no variable
    with_graphs: tuple[str, ...] = ()  # the variables whose autograd graphs may hold that


class TrainingState(Struct, frozen=True):
    models: tuple[ModelState, ...] = ()
    errors: tuple[ModelError, ...] = ()
    optimizers: tuple[OptimizerState, ...] = ()
    counters: dict[str, Counter] = {}  # by the expression for each
    failed_in: str | None = None  # the module whose forward the error came from; '' if unnamed
    ran_past: Op | None = None  # the first that was aborted with later work queued behind it
    reset_graphs: tuple[str, ...] = ()  # CUDA graphs that an abort has emptied; '' if unnamed
    memory: MemoryUse | None = None
    launch_blocking: bool = False  # so an error of its GPU was raised at the line that caused it


class MeetAt(Struct, frozen=True):
    """Has the ranks do something after the same optimizer step. Answered with Progress.

    With no step, a rank that is to stop or pause waits before its next one, so that the front can
    name a step that none has passed. A save waits for nothing, and its step is named well ahead.
    """

    purpose: Literal["stop", "pause", "save"]
    token: str  # of the running request, or of the pause
    step: int | None  # among that request's
    seconds: float = 0.0  # that a pause may last


class StepWithout(Struct, frozen=True):
    """Stop waiting for the peers that have not come to this Meeting."""

    peers: Ranks
    position: int


class Progress(Struct, frozen=True):
    """How far a rank has trained in one request."""

    begun: int = 0  # steps, of all optimizers
    in_step: bool = False
    scheduler_due: bool = False
    idle: float = 1e9  # seconds since its last step ended
    pace: float = 1e9  # seconds that its last iteration took
    per_iteration: int = 0  # steps
    per_second: float = 0.0
    seconds: float = 0.0  # from its first step to its last
    halted: bool = False
    communicated: bool = False
    importing: bool = False  # a library, which an interrupt would leave broken for good
    paused: bool = False  # it waits before its next step, for a subshell or for its peers


class GetTrainingState(Struct, frozen=True):
    """Ask an idle rank for its TrainingState."""

    token: str
    cell_id: str  # of the cell that has just ended
    failed: bool = False
    communicated: bool = False  # any rank did, in that cell
    aborted_in_backward: tuple[str, ...] = ()  # keys of groups
    checksums: bool = False
    optimizers: bool = False  # finding them takes a search of all variables
    memory: bool = False  # and so does this


class ResetModels(Struct, frozen=True):
    """Discard the step under way in each. Answered with the ModelErrors."""

    token: str
    keys: tuple[str, ...]
    out_of_phase: tuple[str, ...] = ()  # those among them whose phase differs between ranks
