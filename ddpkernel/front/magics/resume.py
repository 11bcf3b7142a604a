"""`%ddp resume`: new ranks, rebuilt by replaying cells and filled by loading a save."""

import asyncio
import contextlib
import os
import shlex
from collections.abc import Sequence

from ddpkernel import config
from ddpkernel.cluster.cluster import Cluster
from ddpkernel.front.context import Context, Interrupted, Run
from ddpkernel.front.magics.replay import Replayer, remark
from ddpkernel.front.magics.saves import load, newest, refuse_other_size
from ddpkernel.front.saves.directory import Save, verify
from ddpkernel.front.saves.saves import NotWhole, refuse_unshared
from ddpkernel.front.syntax import Command
from ddpkernel.protocol.errors import KernelError, SaveError
from ddpkernel.protocol.journal import Entry
from ddpkernel.render import saves as render
from ddpkernel.render.labels import at_most


def parse_resume(command: Command) -> tuple[str, bool, config.Layer]:
    """The save's name, whether it is a dry run, and the options of `%ddp start`."""
    words = [word for word in command.words if word.replace("_", "-") != "--dry-run"]
    dry_run = words != command.words
    name = words.pop(0) if words and not words[0].startswith("-") else ""
    if not name and len(words) > 2 and words[-3] in ("-n", "--ranks") and words[-1][:1] != "-":
        name = words.pop()
    return name, dry_run, config.flag_layer(words, "%ddp resume", ["--dry-run"])


async def prepare_resume(context: Context, command: Command) -> Run:
    name, dry_run, layer = parse_resume(command)
    session, settings = context.session, context.session.settings({**context.options, **layer})
    config.check_options(layer, settings)
    if not session.used:  # a new kernel takes on the save's size, and goes on saving
        with contextlib.suppress(KernelError):
            manifest = (context.saves.find(name) if name else newest(context)).manifest
            if settings.ranks is None and config.launcher_of(settings) == "local":
                layer["ranks"] = (str(manifest.world_size), "the save's size")
            if (
                manifest.save_every
                and not settings.save_every
                and "save_every" not in {**session.chosen, **layer}
            ):
                layer["save_every"] = (manifest.save_every, "the save's --every")
    resume = _Resume(context, name, layer)
    if dry_run:
        return resume.show_plan
    context.options, context.discards = {**context.options, **layer}, True
    if config.launcher_of(settings) == "local":
        await context.world_size()
    return resume.run


class _Resume:
    def __init__(self, context: Context, name: str, layer: config.Layer) -> None:
        self._context, self._name, self._layer = context, name, layer
        self._session, self._saves = context.session, context.saves
        self._say = context.publisher.print

    async def _source(self) -> tuple[int | None, Save | None]:
        """The live state's step if that is whole, and the save to use instead of it, if any."""
        await self._saves.settle()
        live = await self._saves.live_step() if self._session.used else None
        if self._name:
            return live, self._saves.find(self._name)
        if live or (self._session.journal.entries and not self._saves.newest()):
            return live, None
        return live, newest(self._context)

    async def show_plan(self) -> None:
        live, save = await self._context.cell.interruptible(self._source())
        entries = await asyncio.to_thread(verify, save) if save else self._session.journal.entries
        size = self._session.settings(self._layer).ranks or len(self._session.cluster.members)
        source = (
            "nothing, as there is no save" if live is None else f"step {live} from the live state"
        )
        source = f"step {save.manifest.step} from `{save.name}`" if save else source
        lines = [
            render.replay_line(entry, remark(entry, size or entry.world_size)) for entry in entries
        ]
        ranks = f"{size} new rank(s)" if size else "new ranks"
        self._say("\n".join([f"It would replay these on {ranks}, and load {source}.", *lines]))

    async def run(self) -> None:
        session, context = self._session, self._context
        try:
            save, entries = await context.cell.interruptible(self._secure())
        except SaveError as error:
            raise SaveError(f"{error}\nNothing was changed.") from None
        finally:
            context.publisher.note("")
        old = session.journal
        try:
            await context.cell.interruptible(self._start(save))
            await self._rebuild(save, entries)
        except (KernelError, Interrupted) as error:
            if not save:
                session.journal = old
            if session.journal is old and session.used:
                raise  # the old ranks are still there
            how = "it was interrupted." if isinstance(error, Interrupted) else error
            raise SaveError(f"the resume did not finish: {how}\n{_how_to_go_on(save)}") from None
        finally:
            context.publisher.note("")
        if old.incomplete:
            self._say(
                "What subshells ran was not replayed, so a variable that one has set may be gone, "
                "or back at its cell's value."
            )
        session.journal.replicated = old.replicated and bool(save and save.manifest.run == old.run)

    async def _secure(self) -> tuple[Save | None, list[Entry]]:
        """Puts the live state on disk, also if another is asked for, and checks what is to load."""
        live, save = await self._source()
        entries = (
            await asyncio.to_thread(verify, save) if save else list(self._session.journal.entries)
        )
        if live or (live is not None and not save):
            self._context.publisher.note("Saving the live state...")
            try:
                kept = await self._saves.save_now("live", prune=not save)
            except NotWhole:
                save = save or newest(self._context)
                return save, await asyncio.to_thread(verify, save)
            if save:
                self._say(f"The live state is kept as `{kept.name}`.")
            save = save or kept
        return save, entries

    async def _start(self, save: Save | None) -> None:
        async def check(cluster: Cluster, size: int) -> None:
            if save:
                refuse_other_size(save, size)
                await refuse_unshared(cluster, save.path)

        self._context.publisher.note("Starting ranks...")
        with self._session.trying_environment(
            save.manifest.environment if save else self._session.environment
        ):
            await self._session.start(self._layer, discard=True, check=check)
        self._context.publisher.note("")

    async def _rebuild(self, save: Save | None, entries: Sequence[Entry]) -> None:
        cluster = self._session.cluster
        kept = await Replayer(self._context, self._say).run(entries, save)
        lines = await load(self._context, save, replayed=True) if save else []
        if files := [os.path.relpath(path) for path in sorted(kept)]:
            lines.append(
                f"The replay left these files as they were: {', '.join(at_most(files, 8))}."
            )
        ranks = f"{len(cluster.members)} rank{'s' * (len(cluster.members) > 1)}"
        reached = (
            f"at step {save.manifest.step}, from `{save.name}`"
            if save
            else "at step 0, with no save"
        )
        self._say("\n".join([*lines, f"Resumed {reached}, on {ranks}."]))


def _how_to_go_on(save: Save | None) -> str:
    if save is None:
        return "Mend the cause, and run `%ddp resume` again."
    name = shlex.quote(save.name)
    return (
        f"The state is safe in {save.path}. Mend the cause and run `%ddp resume {name}`, or run "
        f"your set-up cells and then `%ddp load {name}`."
    )
