"""Decides at which step ranks stop, and when they have. rank/training/steps.py has the phases."""

from collections.abc import Mapping

from ddpkernel.protocol.training import Progress

GRACE_SECONDS = 0.5  # after a step, for what follows it
EXTRA_STEP_SECONDS = 0.4
CATCH_UP_SECONDS = 1.0  # for a rank that is not in step with the others
_RECENT_SECONDS = 2.0

ByRank = Mapping[int, Progress]


def furthest(progress: ByRank) -> int:
    return max((one.begun for one in progress.values()), default=0)


def worth_one_more(progress: ByRank) -> bool:
    """Whether a quick iteration may be under way. To finish it discards no forward or gradient."""
    leaders = [one for one in progress.values() if one.begun == furthest(progress)]
    quick = all(one.pace < EXTRA_STEP_SECONDS for one in progress.values())
    return quick and any(not one.in_step and one.idle < EXTRA_STEP_SECONDS for one in leaders)


def in_lockstep(progress: ByRank) -> set[int]:
    """The ranks that are at most one iteration behind, and so are waited for however long."""
    leader = max(progress.values(), key=lambda one: one.begun)
    recent = leader.in_step or leader.idle < _RECENT_SECONDS
    return {
        rank
        for rank, one in progress.items()
        if leader.begun - one.begun <= leader.per_iteration and (one.begun or recent)
    }


def may_be_halted(one: Progress, limit: int) -> bool:
    settled = one.begun >= limit and one.idle > GRACE_SECONDS and not one.scheduler_due
    return not (one.in_step or one.importing) and (one.halted or settled)
