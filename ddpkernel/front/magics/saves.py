"""`%ddp save` and `%ddp load`."""

import asyncio
import os
import time
from types import NoneType

from ddpkernel.cluster.rank_handle import RankError
from ddpkernel.front.context import Context, Run
from ddpkernel.front.saves import messages
from ddpkernel.front.saves.catalogue import sources_of
from ddpkernel.front.saves.directory import Save, check_name, verify
from ddpkernel.front.saves.inventories import refuse_other_size
from ddpkernel.front.saves.writing import refuse_unshared
from ddpkernel.front.supervise.polling import take_snapshots
from ddpkernel.front.syntax import Command, load_words
from ddpkernel.protocol.errors import SaveError, UsageError, suggest
from ddpkernel.protocol.events import SUMMARY_STREAM
from ddpkernel.protocol.saves import CommitLoad, DropSave, PrepareLoad, Restored


async def prepare_save(context: Context, command: Command) -> Run:
    words = " ".join(command.words)
    if words.startswith("--every"):
        return _prepare_every(context, words.removeprefix("--every").lstrip("= "))
    if "--every" in command.words:
        raise UsageError(
            "%ddp save takes a NAME or --every, not both. Automatic saves name themselves."
        )
    if name := _only_name(command, "--every"):
        check_name(name)

    async def run() -> None:
        if not context.session.used:
            raise SaveError("there is nothing to save, since no cell has run on these ranks.")
        context.publisher.note("Saving...")
        try:
            save = await context.saves.save_now("manual", name)
            await context.saves.prune()
            context.saves.history.store()
        except SaveError as error:
            raise SaveError(f"nothing was saved: {error}") from None
        finally:
            context.publisher.note("")
        context.saves.said |= {*save.manifest.contents.lacks, *save.manifest.contents.remarks}
        context.publisher.print(messages.saved(save.name, save.manifest))

    return run


def _prepare_every(context: Context, interval: str) -> Run:
    layer = {"save_every": (interval, "--every of %ddp save")}
    context.session.settings(layer)

    async def run() -> None:
        context.session.chosen = {**context.session.chosen, **layer}

    return run


def _only_name(command: Command, *flags: str) -> str:
    for word in (word for word in command.words if word.startswith("-")):
        raise UsageError(f"%ddp {command.name} has no option {word!r} here. {suggest(word, flags)}")
    if command.words[1:]:
        raise UsageError(f"%ddp {command.name} takes one NAME. Put it in quotes if it has spaces.")
    return "".join(command.words)


async def prepare_load(context: Context, command: Command) -> Run:
    async def show_list() -> None:
        await context.saves.settle()
        directory, (ours, others) = (
            context.saves.catalogue.directory,
            context.saves.catalogue.sorted(),
        )
        readable = {_name_of(context, save, ours): save.manifest for save in ours}
        damaged, foreign = directory.unreadable_since(0), _candidates(context, others)
        if readable or damaged or foreign:
            where, now = str(directory.path), time.time()
            context.publisher.show(messages.saves_table(readable, damaged, foreign, where, now))
        else:
            context.publisher.print(f"There are no saves in {directory.path}.")

    async def run() -> None:
        await context.saves.settle()
        save = context.saves.catalogue.find(name) if name else newest(context)
        if not await context.execution.check_ranks():
            return
        try:
            await context.execution.interruptible(asyncio.to_thread(verify, save))
            restored = await load(context, save, replayed=False, only=tuple(variables))
        except SaveError as error:
            raise SaveError(f"{error}\nNothing was changed.") from None
        lines = messages.outcome(None, restored, {}, ())
        context.publisher.print(
            "\n".join([messages.loaded(save.name, save.manifest, variables), *lines])
        )
        if not variables:  # in the stream that no baseline compares
            context.publisher.print(messages.changed_by_a_load(restored), SUMMARY_STREAM)

    if command.words == ["--list"]:
        return show_list
    name, *variables = load_words(command.words)
    return run


def newest(context: Context) -> Save:
    directory = context.saves.catalogue.directory
    if save := context.saves.catalogue.newest():
        if newer := directory.unreadable_since(save.manifest.time):
            raise SaveError(
                f"The newest save, `{newer[0]}`, is damaged or needs a newer ddpkernel. To use the "
                f"one before it, from step {save.manifest.step}, give its name: `{save.name}`."
            )
        return save
    if others := context.saves.catalogue.sorted()[1]:
        lines = ["No save is known to be this notebook's. To use one of these, give its name:"]
        raise UsageError("\n".join(lines + _candidates(context, others)))
    if names := directory.names():
        raise UsageError(f"Give the NAME of a save in {directory.path}: {', '.join(names)}.")
    raise UsageError(f"There are no saves in {directory.path}. `%ddp save` makes one.")


def _name_of(context: Context, save: Save, ours: list[Save]) -> str:
    """What `%ddp load` takes for it."""
    catalogue = context.saves.catalogue
    first = next((one for one in ours if one.name == save.name), None)
    if first is save or (first is None and save.path.parent == catalogue.directory.path):
        return save.name
    return os.path.relpath(save.path, catalogue.notebook.directory)


def _candidates(context: Context, others: list[Save]) -> list[str]:
    """The newest of each run."""
    ours, by_run = (
        context.saves.catalogue.sorted()[0],
        {s.manifest.run: s for s in reversed(others)},
    )
    return [
        messages.candidate(
            _name_of(context, save, ours), save.manifest, sources_of(save), time.time()
        )
        for save in [save for save in others if by_run[save.manifest.run] is save][:8]
    ]


async def load(
    context: Context, save: Save, replayed: bool, only: tuple[str, ...] = ()
) -> dict[int, Restored]:
    cluster, request = context.session.cluster, PrepareLoad(str(save.path), save.manifest, only)
    refuse_other_size(save.name, save.manifest, len(cluster.members))
    await refuse_unshared(cluster, save.path)
    context.publisher.note("Loading...")
    try:
        reading = asyncio.gather(
            *(m.ask(request, NoneType) for m in cluster.members), return_exceptions=True
        )
        for failure in filter(None, await context.execution.interruptible(reading)):
            raise SaveError(f"`{save.name}` can't be loaded: {failure}")
        # No interrupt from here on, which could leave some ranks loaded and others not.
        commits = (member.ask(CommitLoad(replayed), Restored) for member in cluster.members)
        restored = dict(enumerate(await asyncio.gather(*commits)))
    except RankError as error:
        raise RankError(
            f"`{save.name}` is only partly loaded, so load or resume again: {error}"
        ) from None
    finally:
        context.publisher.note("")
        for member in cluster.members:
            member.post(DropSave())
    await take_snapshots(cluster)  # or a rank that dies would be remembered at its old step
    if not only:
        context.session.journal.go_on_from(save.manifest, str(save.path), branches=True)
    return restored
