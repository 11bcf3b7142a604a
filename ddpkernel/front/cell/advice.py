"""Shows a cell's TrainingWarnings: as a note at once, and as warnings when its code has ended.

Their place among the output then doesn't depend on timing.
"""

from functools import partial

from ddpkernel.analysis.mistakes import Mistakes
from ddpkernel.front.publish.publisher import Publisher
from ddpkernel.front.supervise.job import Job
from ddpkernel.protocol.events import Warned
from ddpkernel.render.labels import warning_text
from ddpkernel.render.report import Error, kernel_error

_CATEGORY = "TrainingWarning"


class Advice:
    def __init__(self, publisher: Publisher) -> None:
        self._publisher, self._mistakes = publisher, Mistakes()
        self._shown: set[str] = set()

    def follow(self, job: Job) -> None:
        for member in job.members:
            member.feed.on_observation = partial(self._mistakes.add, member.rank)

    @property
    def count(self) -> int:
        return len(self._mistakes.found)

    def note(self, text: str) -> None:
        new = (one for one in self._mistakes.found if one.message not in self._shown)
        lines = [warning_text(one.ranks, _CATEGORY, one.message, one.location) for one in new]
        self._publisher.note(("".join(lines) + text).rstrip("\n"))

    def show(self) -> Error | None:
        """Returns the error that a filter has made of one."""
        self._mistakes.end()
        error = None
        for one in (one for one in self._mistakes.found if one.message not in self._shown):
            self._shown.add(one.message)
            if one.is_error and not error:
                error = kernel_error(_CATEGORY, one.message, [f"  at {one.location}"])
                continue
            for rank in one.ranks:
                self._publisher.add(rank, [Warned(_CATEGORY, one.message, one.location)])
        self._publisher.note("")
        self._publisher.end()
        return error
