"""What a cell's commands and code have to work with."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from ddpkernel import config
from ddpkernel.front.publish.publisher import Publisher
from ddpkernel.front.publish.recent import RecentCells
from ddpkernel.front.saves.saves import Saves
from ddpkernel.front.session.debugging import Debugging
from ddpkernel.front.session.session import Session
from ddpkernel.front.supervise.job import Job
from ddpkernel.front.syntax import Command
from ddpkernel.protocol.continuing import GoOn, Standing
from ddpkernel.protocol.errors import UsageError, suggest
from ddpkernel.protocol.incidents import Incident
from ddpkernel.render.sources import Sources

T = TypeVar("T")
Run = Callable[[], Awaitable[object]]


class Interrupted(Exception):
    """While the kernel itself was at work, and no rank was running the user's code."""


class Supervision(Protocol):
    """The running cell, for a command that decides for itself where it can be interrupted."""

    async def interruptible(self, work: Awaitable[T]) -> T: ...
    async def supervise(self, job: Job, keep_going: bool = False) -> Incident: ...
    async def check_ranks(self) -> bool: ...
    async def take_up(self, standing: Standing, order: GoOn) -> None: ...


@dataclass
class Context:
    session: Session
    publisher: Publisher
    sources: Sources
    debugging: Debugging
    saves: Saves
    recent: RecentCells
    count: int
    attended: bool
    execution: Supervision = field(init=False)
    options: config.Layer = field(default_factory=dict)  # from the cell's commands so far
    discards: bool = False  # one of them is a restart

    async def world_size(self) -> int:
        # As it will be once those commands have run.
        return await self.session.world_size(self.options, self.discards)


def switches(command: Command, *flags: str) -> list[bool]:
    for word in (word for word in command.words if word not in flags):
        raise UsageError(f"%ddp {command.name} has no option {word!r}. {suggest(word, flags)}")
    return [flag in command.words for flag in flags]
