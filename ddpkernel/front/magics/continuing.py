"""`%ddp continue`: takes up the training that last did not finish, after a resume if need be."""

from ddpkernel.front.context import Context, Run
from ddpkernel.front.magics.resume.command import (
    ForAContinue,
    Resume,
    parse_resume,
    prepare_new_ranks,
)
from ddpkernel.front.saves import unfinished
from ddpkernel.front.saves.directory import Save
from ddpkernel.front.syntax import Command
from ddpkernel.protocol.continuing import GoOn, Standing
from ddpkernel.protocol.errors import SaveError, UsageError
from ddpkernel.protocol.saves import Contents, LiveState
from ddpkernel.recovery import continuing
from ddpkernel.render import continuing as render

_NOTHING = "There is nothing to continue: no training cell has been left unfinished."


async def prepare_continue(context: Context, command: Command) -> Run:
    options = parse_resume(command)
    asks_for_new_ranks = bool(options.name or options.live or options.layer)
    standings, is_here = await unfinished.on_the_ranks(context.session)
    if asks_for_new_ranks or not is_here:
        await prepare_new_ranks(context, options)

    async def run() -> None:
        standings, is_here = await context.execution.interruptible(
            unfinished.on_the_ranks(context.session)
        )
        more: list[str] = []
        if asks_for_new_ranks or not is_here:
            going_on = ForAContinue(
                lambda live, save: _source(context, standings, live, save, options.is_explicit),
                await context.execution.interruptible(unfinished.newcomers(context.session)),
            )
            resume = Resume(context, options, going_on)
            await resume.run()
            more = resume.differences
            standings, is_here = await unfinished.on_the_ranks(context.session)
        leader = continuing.leading(standings)
        if not (is_here and leader):
            obstacle = (
                continuing.obstacle_in(standings) or "its place in the loop did not come back"
            )
            raise SaveError(f"The variables are back, but the run can't go on: {obstacle}.")
        skip = _batch_to_skip(leader) if options.skip else None
        if await context.execution.check_ranks():
            context.publisher.print(
                render.going_on(leader, standings, skip[1] if skip else None, more)
            )
            await context.execution.take_up(
                leader, GoOn(any(one.reloads for one in standings), skip)
            )

    if options.skip and (leader := continuing.leading(standings)):
        _batch_to_skip(leader)
    return run


def _batch_to_skip(standing: Standing) -> tuple[int, int]:
    if standing.failed_batch is None:
        raise UsageError(
            "There is no batch to skip: the run had taken its step on the last one, or its loop "
            "takes none from an iterator. Nothing was changed."
        )
    return standing.failed_batch


def _source(
    context: Context,
    standings: list[Standing],
    live: LiveState | None,
    save: Save | None,
    is_explicit: bool,
) -> Save | None:
    """The save to go on from, or else the live state. It raises before anything is changed."""
    is_split = bool(live and not live.absent) and len({one.cell for one in standings}) > 1
    if not is_explicit:
        save = context.saves.to_go_on_from(None if is_split else live, save)
    contents = save.manifest.contents if save else live.contents if live else Contents()
    if continuing.can_go_on_from(contents) and (save or not is_split):
        return save
    obstacle = continuing.obstacle_in(() if is_explicit else standings) or continuing.obstacle_of(
        contents
    )
    if obstacle or context.session.journal.is_unfinished:
        why = obstacle or "its ranks are lost, and it has no save"
        raise UsageError(f"The run can't go on: {why}. Nothing was changed.")
    raise UsageError(
        f"No training was under way in `{save.name}`. `%ddp resume` brings it back."
        if save
        else _NOTHING
    )
