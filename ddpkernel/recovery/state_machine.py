"""The life of a cell, from running to repaired, as one table.

The table owns every decision; whoever drives it only observes, and carries out the actions.
An event that has no entry for the current phase changes nothing. Every rung that can stall has a
deadline, except RUNNING and, where a user can interrupt again, STOPPING_AT_STEP and UNRESPONSIVE.
"""

from enum import Enum, auto
from typing import NamedTuple


class Phase(Enum):
    RUNNING = auto()
    GRACE_PERIOD = auto()  # a rank has failed; the others may finish, or fail alike
    STOPPING_AT_STEP = auto()  # ranks that train are brought to one whole step
    STOPPING = auto()  # asked to stop
    SIGNALLED = auto()  # signalled from outside, in case C code holds the GIL or a child blocks
    UNRESPONSIVE = auto()  # named to the user, who decides
    KILLING = auto()
    REPAIRING = auto()
    OVERDUE = auto()  # repairing is slow enough that an interrupt means it
    DONE = auto()
    BROKEN = auto()


class Event(Enum):
    CLEAN = auto()  # every rank returned, nothing failed, and every group is in step
    RETURNED = auto()  # every rank returned, or died
    FAILURE = auto()  # a rank raised or died
    STUCK = auto()  # there is proof that the rest can't finish
    INTERRUPT = auto()
    DEADLINE = auto()
    AT_ONE_STEP = auto()  # no rank can be torn by a halt
    UNANSWERED = auto()  # no rank is known to train, and some can't be asked
    REPAIRED = auto()
    REPAIR_FAILED = auto()  # a rank failed or died during the repair
    EXHAUSTED = auto()  # every rank returned, and the repair has had all its tries


class Action(Enum):
    STOP_AT_STEP = auto()
    HALT = auto()
    SIGNAL = auto()
    KILL = auto()
    REPAIR = auto()


class Step(NamedTuple):
    phase: Phase
    action: Action | None = None


REPAIR_TRIES = 3

_STOP_AT_STEP = Step(Phase.STOPPING_AT_STEP, Action.STOP_AT_STEP)
_HALT = Step(Phase.STOPPING, Action.HALT)
_REPAIR = Step(Phase.REPAIRING, Action.REPAIR)
_KILL = Step(Phase.KILLING, Action.KILL)
_ALL_BACK = {Event.RETURNED: _REPAIR, Event.EXHAUSTED: Step(Phase.BROKEN)}

TABLE: dict[Phase, dict[Event, Step]] = {
    Phase.RUNNING: {
        Event.CLEAN: Step(Phase.DONE),
        Event.RETURNED: _REPAIR,
        Event.FAILURE: Step(Phase.GRACE_PERIOD),
        Event.STUCK: _STOP_AT_STEP,
        Event.INTERRUPT: _STOP_AT_STEP,
    },
    Phase.GRACE_PERIOD: {
        Event.RETURNED: _REPAIR,
        Event.STUCK: _STOP_AT_STEP,
        Event.INTERRUPT: _STOP_AT_STEP,
        Event.DEADLINE: _STOP_AT_STEP,
    },
    Phase.STOPPING_AT_STEP: {
        Event.RETURNED: _REPAIR,
        Event.AT_ONE_STEP: _HALT,
        Event.UNANSWERED: Step(Phase.SIGNALLED, Action.SIGNAL),
        Event.INTERRUPT: _HALT,
        Event.DEADLINE: _HALT,
    },
    Phase.STOPPING: {**_ALL_BACK, Event.DEADLINE: Step(Phase.SIGNALLED, Action.SIGNAL)},
    Phase.SIGNALLED: {**_ALL_BACK, Event.DEADLINE: Step(Phase.UNRESPONSIVE)},
    Phase.UNRESPONSIVE: {**_ALL_BACK, Event.INTERRUPT: _KILL, Event.DEADLINE: _KILL},
    Phase.KILLING: {**_ALL_BACK, Event.DEADLINE: Step(Phase.BROKEN)},
    Phase.REPAIRING: {
        Event.REPAIRED: Step(Phase.DONE),
        Event.REPAIR_FAILED: _HALT,
        Event.DEADLINE: Step(Phase.OVERDUE),
    },
    Phase.OVERDUE: {
        Event.REPAIRED: Step(Phase.DONE),
        Event.REPAIR_FAILED: _HALT,
        Event.INTERRUPT: _HALT,
        Event.DEADLINE: _HALT,
    },
    Phase.DONE: {},
    Phase.BROKEN: {},
}

_DEADLINES = {
    Phase.GRACE_PERIOD: 1.0,
    Phase.STOPPING_AT_STEP: 60.0,
    Phase.STOPPING: 0.3,
    Phase.SIGNALLED: 0.6,
    Phase.UNRESPONSIVE: 60.0,
    Phase.KILLING: 10.0,
    Phase.REPAIRING: 3.0,
    Phase.OVERDUE: 120.0,
}
_RETRY_SECONDS = 10.0
_FOR_THE_USER = (Phase.STOPPING_AT_STEP, Phase.UNRESPONSIVE)


def deadline(
    phase: Phase, keep_going: bool, attended: bool, retrying: bool = False
) -> float | None:
    """Seconds in this phase before Event.DEADLINE. Unattended, nobody could interrupt again."""
    if (phase is Phase.GRACE_PERIOD and keep_going) or (phase in _FOR_THE_USER and attended):
        return None
    return _RETRY_SECONDS if retrying and phase is Phase.OVERDUE else _DEADLINES.get(phase)
