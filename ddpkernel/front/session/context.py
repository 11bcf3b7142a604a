"""What a cell's commands and code have to work with."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from ddpkernel import config
from ddpkernel.front.publish.publisher import Publisher
from ddpkernel.front.session.debugging import Debugging
from ddpkernel.front.session.session import Session
from ddpkernel.front.syntax import Command
from ddpkernel.protocol.errors import UsageError, suggest
from ddpkernel.render.sources import Sources

Run = Callable[[], Awaitable[None]]


@dataclass
class Context:
    session: Session
    publisher: Publisher
    sources: Sources
    debugging: Debugging
    options: config.Layer = field(default_factory=dict)  # from the cell's commands so far
    discards: bool = False  # one of them is a restart

    async def world_size(self) -> int:
        """As it will be once those commands have run."""
        return await self.session.world_size(self.options, self.discards)


def switches(command: Command, *flags: str) -> list[bool]:
    for word in (word for word in command.words if word not in flags):
        raise UsageError(f"%ddp {command.name} has no option {word!r}. {suggest(word, flags)}")
    return [flag in command.words for flag in flags]
