"""`%ddp resume`: new ranks, which get the variables of a save or of the old ranks."""

import asyncio
import contextlib
import os
import shlex
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ddpkernel import config
from ddpkernel.cluster.cluster import Cluster
from ddpkernel.front.context import Context, Interrupted, Run
from ddpkernel.front.magics.resume.plan import Resuming, set_up_of
from ddpkernel.front.magics.resume.replay import Replayer
from ddpkernel.front.magics.saves import load, newest
from ddpkernel.front.saves import messages
from ddpkernel.front.saves.directory import Save, SaveDirectory, remove, verify
from ddpkernel.front.saves.inventories import refuse_other_size
from ddpkernel.front.saves.rebuilding import completed
from ddpkernel.front.saves.writing import NotWhole, refuse_unshared
from ddpkernel.front.supervise.polling import take_snapshots
from ddpkernel.front.syntax import Command
from ddpkernel.protocol.environment import Changes
from ddpkernel.protocol.errors import KernelError, SaveError, UsageError
from ddpkernel.protocol.journal import Entry
from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.saves import Kind, LiveState
from ddpkernel.render.labels import at_most

_SWITCHES = {"resume": ("--dry-run", "--live"), "continue": ("--skip", "--live")}


class ForAContinue(NamedTuple):
    # Given the live state and the save that a resume would take, it returns the one to take.
    choose: Callable[[LiveState | None, Save | None], Save | None]
    newcomers: Ranks  # which lack the run's place, and so count as dead


class Options(NamedTuple):
    name: str
    dry_run: bool
    live: bool
    layer: config.Layer  # as `%ddp start` takes them
    skip: bool = False

    @property
    def is_explicit(self) -> bool:
        return bool(self.name or self.live)


def parse_resume(command: Command) -> Options:
    switches, magic = _SWITCHES[command.name], f"%ddp {command.name}"
    given = [word.replace("_", "-") for word in command.words]
    words = [word for word, flag in zip(command.words, given, strict=True) if flag not in switches]
    name = words.pop(0) if words and not words[0].startswith("-") else ""
    if not name and len(words) > 2 and words[-3] in ("-n", "--ranks") and words[-1][:1] != "-":
        name = words.pop()
    layer = config.flag_layer(words, magic, switches)
    if name and "--live" in given:
        raise UsageError(f"{magic} takes a NAME or --live, not both.")
    return Options(name, "--dry-run" in given, "--live" in given, layer, "--skip" in given)


async def prepare_resume(context: Context, command: Command) -> Run:
    resume = Resume(context, options := parse_resume(command))
    await prepare_new_ranks(context, options)
    return resume.show_plan if options.dry_run else resume.run


async def prepare_new_ranks(context: Context, options: Options) -> None:
    name, layer = options.name, options.layer
    session, settings = context.session, context.session.settings({**context.options, **layer})
    config.check_options(layer, settings)
    if not session.used:  # a new kernel takes on the save's size, and goes on saving
        with contextlib.suppress(KernelError):
            manifest = (context.saves.catalogue.find(name) if name else newest(context)).manifest
            if settings.ranks is None and config.launcher_of(settings) == "local":
                layer["ranks"] = (str(manifest.world_size), "the save's size")
            is_default = settings.save_every and settings.save_every.is_default
            if (
                manifest.save_every
                and is_default
                and "save_every" not in {**session.chosen, **layer}
            ):
                layer["save_every"] = (manifest.save_every, "the save's --every")
    if options.dry_run:
        return
    context.options, context.discards = {**context.options, **layer}, True
    if config.launcher_of(settings) == "local":
        await context.world_size()


class Resume:
    def __init__(
        self, context: Context, options: Options, going_on: ForAContinue | None = None
    ) -> None:
        self._context, self._options, self._going_on = context, options, going_on
        self._without = going_on.newcomers if going_on else ()
        self.differences: list[str] = []  # afterwards, why training on may differ
        self._session, self._saves = context.session, context.saves
        self._say = context.publisher.print

    async def _source(self) -> tuple[LiveState | None, Save | None]:
        """The live state if that is whole, and the save to use instead of it, if any."""
        await self._saves.settle()
        journal, name = self._session.journal, self._options.name
        # Ranks that a resume left half filled are worth keeping only if cells have run since.
        has_more = journal.entries or not journal.half_resumed
        live = (
            await self._saves.live_state(self._without) if self._session.used and has_more else None
        )
        if name := name or ("" if self._options.live else journal.half_resumed):
            return live, self._saves.catalogue.find(name)
        if self._options.live and not live:
            raise SaveError("the running ranks don't hold a whole state, so leave out --live.")
        if self._options.live or not (save := self._saves.instead_of(live)):
            return live, None if live or journal.entries else newest(self._context)
        is_newest = save == self._saves.catalogue.newest()  # so a newer one may be damaged
        return live, newest(self._context) if is_newest else save

    async def show_plan(self) -> None:
        live, save = await self._context.execution.interruptible(self._source())
        session = self._session
        entries = await asyncio.to_thread(verify, save, True) if save else session.journal.entries
        size = session.settings(self._options.layer).ranks or len(session.cluster.members)
        source = (
            save.manifest if save else live and live.as_manifest(completed(live.contents, entries))
        )
        size = size or (source.world_size if source else 0)
        if source and source.version > 1:
            if save:
                refuse_other_size(save.name, save.manifest, size)
            resuming = Resuming(source, entries, size)
            steps = [next(iter(by_rank.values()))[:2] for by_rank in resuming.steps()]
            lines = messages.incomplete(source.contents) + messages.borrowed(resuming.borrowing())
        else:
            steps = [
                (e, s) for e in entries for s, why_not in set_up_of(e, not save) if not why_not
            ]
            lines = []
        self._say(messages.plan(source, save.name if save else "", size, steps, lines))

    async def run(self) -> None:
        session, context = self._session, self._context
        try:
            save, entries = await context.execution.interruptible(self._secure())
        except SaveError as error:
            raise SaveError(f"{error}\nNothing was changed.") from None
        finally:
            context.publisher.note("")
        old = session.journal
        try:
            environment = save.manifest.environment if save else session.environment
            await _start(context, self._options.layer, environment, save)
            # A continue does again what came after its save, and so leaves nothing behind.
            redoes = self._going_on is not None and not self._options.is_explicit
            lines = await _bring_back(context, save, entries, self._say, redoes)
        except (KernelError, Interrupted) as error:
            if session.journal is old and session.used:
                raise  # the old ranks are still there
            if save:
                session.journal.half_resumed = str(save.path)
            else:
                session.journal, old.is_half_replayed = old, True
            how = "it was interrupted." if isinstance(error, Interrupted) else error
            raise SaveError(f"the resume did not finish: {how}\n{_how_to_go_on(save)}") from None
        finally:
            context.publisher.note("")
        session.journal.replicated = old.replicated and bool(save and save.manifest.run == old.run)
        size = len(session.cluster.members)
        if save and size != save.manifest.world_size:
            self.differences = [f"it ran on {save.manifest.world_size} rank(s)"]
        elif save and len(save.manifest.ranks) < size:
            self.differences = ["a rank's own values and random states were lost with it"]
        elif any(line.startswith("  ") for line in lines):
            self.differences = ["not all of it came back as it was"]
        session.journal.is_unfinished = bool(save and save.manifest.contents.unfinished)
        lines += self._point_to_a_whole_save(save) if save else []
        self._say("\n".join([*lines, messages.resumed(save and (save.name, save.manifest), size)]))

    def _point_to_a_whole_save(self, used: Save) -> list[str]:
        """A function that has returned leaves its model only in the saves from while it ran."""
        ours = self._saves.catalogue.sorted()[0] if used.manifest.contents.lost_training else []
        same = (save for save in ours if save.manifest.experiment == used.manifest.experiment)
        whole = [save for save in same if not save.manifest.contents.lost_training]
        whole.sort(key=lambda save: (-save.manifest.step, save.manifest.time))
        return [f"The save `{s.name}` has that, at step {s.manifest.step}." for s in whole[:1]]

    async def _secure(self) -> tuple[Save | None, list[Entry]]:
        """Puts the live state on disk, also if another is asked for, and checks what is to load."""
        live, save = await self._source()
        save = self._going_on.choose(live, save) if self._going_on else save
        entries, is_used = list(self._session.journal.entries), self._session.used
        if save:
            entries = await asyncio.to_thread(verify, save, is_used)
            _refuse_without_modules(self._context, save, bool(live))
        elif self._session.journal.is_half_replayed:
            return None, entries
        if live and (self._session.journal.entries or not save):
            self._context.publisher.note("Saving the live state...")
            try:
                kind: Kind = "replaced" if save else "live"
                kept = await self._saves.save_now(kind, without=self._without)
            except NotWhole:
                save = save or newest(self._context)
                return save, await asyncio.to_thread(verify, save, is_used)
            except SaveError as error:
                if live.step or not save:
                    raise
                self._say(f"The live state, which has not trained, could not be kept: {error}")
                return save, entries
            if save:
                self._say(f"The live state is kept as `{kept.name}`.")
            else:
                _refuse_without_modules(self._context, kept, True)
                _refuse_to_lose_training(kept)
                await self._saves.prune()
            save = save or kept
        return save, entries


def _refuse_without_modules(context: Context, save: Save, has_live_state: bool) -> None:
    contents, cluster = save.manifest.contents, context.session.cluster
    for name in contents.needed_modules if has_live_state and not cluster.remote else ():
        if not (context.saves.catalogue.notebook.directory / contents.modules[name][0]).exists():
            raise SaveError(
                f"`{save.name}` needs the module `{name}`, and {contents.modules[name][0]} is "
                "gone. Put it back, or run `%ddp restart` first to resume without what needs it."
            )


def _refuse_to_lose_training(kept: Save) -> None:
    contents = kept.manifest.contents
    lost = [name for name in contents.lost_training if name in kept.manifest.variables]
    if lost and len(kept.manifest.ranks) == kept.manifest.world_size:
        raise SaveError(
            f"`{lost[0]}` would not come back: {contents.lacks[lost[0]]}. To resume without it, "
            f"run `%ddp resume {shlex.quote(kept.name)}`."
        )


async def _start(
    context: Context, layer: config.Layer, changes: Changes, save: Save | None
) -> None:
    async def check(cluster: Cluster, size: int) -> None:
        if save:
            refuse_other_size(save.name, save.manifest, size)
            await refuse_unshared(cluster, save.path)

    context.publisher.note("Starting ranks...")
    with context.session.trying_environment(changes):
        await context.execution.interruptible(
            context.session.start(layer, discard=True, check=check)
        )
    context.publisher.note("")


async def _bring_back(
    context: Context,
    save: Save | None,
    entries: Sequence[Entry],
    say: Callable[[str], None],
    redoes: bool = False,
) -> list[str]:
    """Returns lines on all that is not as it was."""
    session, lines = context.session, []
    async with Replayer(context, save, say) as replayer:
        if save and save.manifest.version > 1:
            resuming = Resuming(save.manifest, entries, len(session.cluster.members))
            restored = await replayer.restore(resuming)
            lacks = {rank: resuming.lacks(rank) for rank in restored}
            lines = messages.outcome(save.manifest, restored, lacks, resuming.stale())
            lines += messages.borrowed(resuming.borrowing())
            await take_snapshots(session.cluster)  # or a rank that dies would seem to be at step 0
            newest_save = context.saves.catalogue.newest()
            branches = newest_save is None or newest_save.path != save.path
            session.journal.go_on_from(save.manifest, str(save.path), branches and not redoes)
        else:
            await replayer.set_up_again(entries)
    if save and save.manifest.version == 1:
        lines = messages.outcome(None, await load(context, save, replayed=True), {}, ())
    if files := [os.path.relpath(path) for path in sorted(replayer.kept_files)]:
        lines.append(f"The replay left these files as they were: {', '.join(at_most(files, 8))}.")
    return lines


async def restart_with(context: Context, changes: Changes) -> list[str]:
    """New ranks with these environment variables, and the old ones' variables. See _bring_back."""
    session, entries = context.session, list(context.session.journal.entries)
    with tempfile.TemporaryDirectory(prefix="ddpkernel-restart-") as scratch:
        into = None if session.cluster.remote else SaveDirectory(Path(scratch))
        save, lines = None, []
        try:
            save = await context.execution.interruptible(context.saves.save_now("live", into=into))
        except SaveError as error:
            lines = [f"Their variables could not be saved, so the set-up ran again: {error}"]
        run = session.journal.run
        await _start(context, {}, session.environment | changes, save)
        lines += await _bring_back(context, save, entries, lambda _: None)
        session.journal.run = run
        if save:
            remove(save.path)
    return lines


def _how_to_go_on(save: Save | None) -> str:
    if save is None:
        return "Mend the cause, and run `%ddp resume` again."
    name = shlex.quote(save.name)
    return (
        f"The state is safe in {save.path}. Mend the cause and run `%ddp resume {name}`, or run "
        f"your set-up cells and then `%ddp load {name}`."
    )
