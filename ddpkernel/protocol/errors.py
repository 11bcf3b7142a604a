"""The kernel's own errors. Their names are public."""

import difflib
from collections.abc import Iterable


class KernelError(Exception):
    """Its message says what happened and what to try, so it is shown without a traceback."""


class UsageError(KernelError):
    """A command or setting is wrong, and nothing was run."""


class RequirementNotMet(KernelError):
    """The notebook needs more than this machine has. Runners report it as skipped."""


class SaveError(KernelError):
    """A save could not be written, loaded or resumed."""


class RankDied(KernelError):
    """A rank's process ended, or never started."""


class CollectiveDeadlock(KernelError):
    """A collective can never complete."""


class CollectiveMismatch(KernelError):
    """Ranks disagree about a collective."""


NO_COLLECTIVES_IN_A_SUBSHELL = (
    "A subshell, or a widget while a cell runs, can't use a process group: its collectives could "
    "pair with a cell's. Run this in a cell."
)
# Warnings that the kernel gives unasked. They fail no run that passed before there were any.
ADVICE = ("EnvironmentWarning", "TrainingWarning")


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else lists them all."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from {', '.join(choices)}." if choices else "It takes none."
