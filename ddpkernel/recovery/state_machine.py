"""The life of a cell, from running to repaired, as one table.

The table owns every decision; whoever drives it only observes, and carries out the actions.
A cue that has no entry for the current phase changes nothing. Every rung that can stall has a
deadline, except two that wait for the user by design: RUNNING, and STUBBORN with someone watching.
"""

from enum import Enum, auto
from typing import NamedTuple


class Phase(Enum):
    RUNNING = auto()
    GRACE = auto()  # a rank has failed; the others may finish, or fail alike
    STOPPING = auto()  # asked to stop
    PRESSING = auto()  # signalled from outside, in case C code holds the GIL or a child blocks
    STUBBORN = auto()  # named to the user, who decides
    KILLING = auto()
    MENDING = auto()
    OVERDUE = auto()  # mending is slow enough that an interrupt means it
    DONE = auto()
    BROKEN = auto()


class Cue(Enum):
    CLEAN = auto()  # every rank returned, nothing failed, and every group is in step
    RETURNED = auto()  # every rank returned, or died
    FAILURE = auto()  # a rank raised or died
    STUCK = auto()  # there is proof that the rest can't finish
    INTERRUPT = auto()
    DEADLINE = auto()
    MENDED = auto()
    SETBACK = auto()  # a rank failed or died during the repair
    EXHAUSTED = auto()  # every rank returned, and the repair has had all its tries


class Action(Enum):
    HALT = auto()
    SIGNAL = auto()
    KILL = auto()
    MEND = auto()


class Step(NamedTuple):
    phase: Phase
    action: Action | None = None


MEND_TRIES = 3

_HALT = Step(Phase.STOPPING, Action.HALT)
_MEND = Step(Phase.MENDING, Action.MEND)
_KILL = Step(Phase.KILLING, Action.KILL)
_ALL_BACK = {Cue.RETURNED: _MEND, Cue.EXHAUSTED: Step(Phase.BROKEN)}

TABLE: dict[Phase, dict[Cue, Step]] = {
    Phase.RUNNING: {
        Cue.CLEAN: Step(Phase.DONE),
        Cue.RETURNED: _MEND,
        Cue.FAILURE: Step(Phase.GRACE),
        Cue.STUCK: _HALT,
        Cue.INTERRUPT: _HALT,
    },
    Phase.GRACE: {Cue.RETURNED: _MEND, Cue.STUCK: _HALT, Cue.INTERRUPT: _HALT, Cue.DEADLINE: _HALT},
    Phase.STOPPING: {**_ALL_BACK, Cue.DEADLINE: Step(Phase.PRESSING, Action.SIGNAL)},
    Phase.PRESSING: {**_ALL_BACK, Cue.DEADLINE: Step(Phase.STUBBORN)},
    Phase.STUBBORN: {**_ALL_BACK, Cue.INTERRUPT: _KILL, Cue.DEADLINE: _KILL},
    Phase.KILLING: {**_ALL_BACK, Cue.DEADLINE: Step(Phase.BROKEN)},
    Phase.MENDING: {
        Cue.MENDED: Step(Phase.DONE),
        Cue.SETBACK: _HALT,
        Cue.DEADLINE: Step(Phase.OVERDUE),
    },
    Phase.OVERDUE: {
        Cue.MENDED: Step(Phase.DONE),
        Cue.SETBACK: _HALT,
        Cue.INTERRUPT: _HALT,
        Cue.DEADLINE: _HALT,
    },
    Phase.DONE: {},
    Phase.BROKEN: {},
}

_DEADLINES = {
    Phase.GRACE: 1.0,
    Phase.STOPPING: 0.3,
    Phase.PRESSING: 0.6,
    Phase.STUBBORN: 60.0,
    Phase.KILLING: 10.0,
    Phase.MENDING: 3.0,
    Phase.OVERDUE: 120.0,
}


def deadline(phase: Phase, keep_going: bool, attended: bool) -> float | None:
    """Seconds in this phase before Cue.DEADLINE. Unattended, nobody could interrupt again."""
    if (phase is Phase.GRACE and keep_going) or (phase is Phase.STUBBORN and attended):
        return None
    return _DEADLINES.get(phase)
