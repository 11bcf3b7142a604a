"""`%ddp require`. It is checked before anything in its cell runs, and starts no rank."""

import re

from ddpkernel.config import Layer
from ddpkernel.front.context import Context
from ddpkernel.protocol.errors import RequirementNotMet, UsageError, suggest

_FLAGS = ("--gpus", "--ranks")


def read_needs(words: list[str]) -> dict[str, int]:
    words = [part for word in words for part in word.split("=", 1)]
    if not words:
        raise UsageError("%ddp require takes --gpus N, --ranks N, or both.")
    needs = {}
    for flag, value in zip(words[::2], [*words[1::2], ""], strict=False):
        if flag not in _FLAGS:
            raise UsageError(f"%ddp require has no option {flag!r}. {suggest(flag, _FLAGS)}")
        if not re.fullmatch("[0-9]{1,9}", value):
            raise UsageError(f"{flag} of %ddp require takes a whole number, not {value!r}.")
        needs[flag] = int(value)
    return needs


async def check_gpus(
    context: Context, needs: list[dict[str, int]], options: Layer, discard: bool
) -> None:
    wanted = max((need.get("--gpus", 0) for need in needs), default=0)
    if wanted and not discard:
        context.session.refuse_other_hosts(options)
    if wanted and (found := await context.session.count_gpus(options, discard)) < wanted:
        raise RequirementNotMet(f"this notebook needs {wanted} GPU(s), and torch can use {found}.")


async def check_ranks(context: Context, needs: list[dict[str, int]]) -> None:
    wanted = max((need.get("--ranks", 0) for need in needs), default=0)
    if wanted and (found := await context.world_size()) < wanted:
        raise RequirementNotMet(
            f"this notebook needs at least {wanted} ranks, and the kernel is set to {found}."
        )
