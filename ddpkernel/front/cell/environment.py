"""Makes variables such as CUDA_VISIBLE_DEVICES take effect, though ranks start with torch imported.

If the notebook has not imported torch yet, the ranks are started again with the variables, as a
resume would do it. Otherwise it is too late, and a warning says so.
"""

import shlex
from collections.abc import Mapping

from ddpkernel.front.context import Context
from ddpkernel.front.magics.resume.command import restart_with
from ddpkernel.protocol.environment import Changes
from ddpkernel.protocol.errors import SaveError, UsageError
from ddpkernel.protocol.events import SUMMARY_STREAM, Warned
from ddpkernel.protocol.execute import Executed

_OF_THE_LOADER = "LD_LIBRARY_PATH"  # read as Python starts, so a cell is always too late for it


async def heed_changes(context: Context, results: Mapping[int, Executed], failed: bool) -> None:
    session = context.session
    session.has_torch |= any(done.has_torch for done in results.values())
    by_rank = [done.environment for done in results.values()]
    names = sorted({name for changes in by_rank for name in changes})
    everywhere = len(results) == len(session.cluster.members)
    shared = {
        name: by_rank[0][name]
        for name in names
        if everywhere and all(name in one and one[name] == by_rank[0].get(name) for one in by_rank)
    }
    in_time = (
        {}
        if session.has_torch or failed
        else {n: v for n, v in shared.items() if n != _OF_THE_LOADER}
    )
    if late := {name: value for name, value in shared.items() if name not in in_time}:
        _warn(context, results, _too_late(late, session.settings().env))
    if uneven := ", ".join(name for name in names if name not in shared):
        _warn(
            context,
            results,
            f"{uneven} takes effect only if all ranks set it alike, before importing torch.",
        )
    if in_time:
        await _start_again(context, in_time)


def _too_late(changes: Changes, earlier: tuple[str, ...]) -> str:
    kept = [choice for choice in earlier if choice.partition("=")[0] not in changes]
    choices = [*kept, *(f"{name}={value}" for name, value in changes.items() if value is not None)]
    command = " ".join(
        ["%ddp resume --live", *(f"--env {shlex.quote(choice)}" for choice in choices)]
    )
    text = (
        f"{', '.join(changes)} changed too late to affect these ranks, which read it as they start."
    )
    removes = None in changes.values()
    return text if removes else f"{text} To apply it and keep your work, run:\n  {command}"


def _warn(context: Context, results: Mapping[int, Executed], text: str) -> None:
    for rank in results:
        context.publisher.add(rank, [Warned("EnvironmentWarning", text)])
    context.publisher.end()


async def _start_again(context: Context, changes: Changes) -> None:
    session, names = context.session, ", ".join(changes)
    try:
        lines = await restart_with(context, changes)
    except SaveError as error:
        raise UsageError(f"The ranks were started again for {names}, and {error}") from None
    finally:
        context.publisher.note("")
    # In the stream that no baseline compares, as the line on where the ranks run is.
    context.publisher.print(f"The ranks were started again, for {names}.", SUMMARY_STREAM)
    if lines:
        context.publisher.print("\n".join(lines))
    session.say_notices()
