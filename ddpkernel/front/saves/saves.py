"""Leads the ranks through writing a save. protocol/saves.py has the steps."""

import asyncio
import contextlib
import shutil
import time
import uuid
from collections.abc import Awaitable, Collection, Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import TypeVar

from ddpkernel.cluster.cluster import Cluster
from ddpkernel.cluster.rank_handle import RankHandle
from ddpkernel.front.saves.directory import MANIFEST, Save, SaveDirectory, read_save
from ddpkernel.front.saves.notebook import Notebook
from ddpkernel.front.session.session import Session
from ddpkernel.protocol import saves
from ddpkernel.protocol.errors import KernelError, SaveError, UsageError
from ddpkernel.protocol.journal import Entry
from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.requests import Request
from ddpkernel.protocol.saves import Inventory, Kind, Manifest
from ddpkernel.recovery.saves import share_out, whole_ranks
from ddpkernel.render.saves import resume_offer

T = TypeVar("T")

_SURVEY_SECONDS = 10.0
_TIDYING_SECONDS = 3.0
_PREFIXES = {"manual": "step", "periodic": "auto", "first": "before", "live": "live"}


class NotWhole(SaveError):
    """The living ranks don't hold one whole state between them."""


class Saves:
    def __init__(self, session: Session) -> None:
        self._session, self.notebook = session, Notebook()
        self.in_background: set[asyncio.Future[None]] = set()

    @property
    def directory(self) -> SaveDirectory:
        root = self.notebook.directory / Path(self._session.settings().save_dir).expanduser()
        return SaveDirectory(root / (self.notebook.name or "unnamed"))

    def find(self, name: str) -> Save:
        if "/" in name:
            path = self.notebook.directory / Path(name).expanduser()
            if not ((path / MANIFEST).exists() or (path / saves.TENSORS).exists()):
                raise UsageError(f"There is no save at {path}.")
            return read_save(path)
        return self.directory.find(name)

    def newest(self) -> Save | None:
        """Where the notebook has no name, another's saves may be there too, and don't count."""
        run, named = self._session.journal.run, bool(self.notebook.name)
        return next((s for s in self.directory.saves() if named or s.manifest.run == run), None)

    async def settle(self) -> None:
        if self.in_background:
            await asyncio.wait(self.in_background)

    async def live_step(self) -> int | None:
        """The step that the living ranks hold whole, if they do."""
        cluster, survey = self._session.cluster, saves.Survey("survey")
        await _until_idle(cluster)
        asks = {
            member.rank: asyncio.wait_for(member.ask(survey, Inventory), _SURVEY_SECONDS)
            for member in cluster.members
            if not (member.death or member.busy)
        }
        inventories, _ = await _those_that_succeed(asks)
        with contextlib.suppress(SaveError):
            return max(inventories[rank].step for rank in self._whole(cluster, inventories))
        return None

    async def offer(self, exact: bool) -> str:
        """What `%ddp resume` would do. The last step is known `exact`ly if some rank survives."""
        await self.settle()
        journal, save = self._session.journal, self.newest()
        if not (journal.entries or save):
            return ""
        live = await self.live_step() if exact and journal.step else 0
        same_run = bool(save and save.manifest.run == journal.run)
        return resume_offer(
            journal.step, exact, live, save and (save.name, save.manifest), same_run
        )

    async def save_now(self, kind: Kind, name: str = "", prune: bool = True) -> Save:
        await self.settle()
        await _until_idle(self._session.cluster)
        save = await self.write(kind, name, uuid.uuid4().hex, self._session.journal.entries, None)
        if prune:
            await self.prune()
        return save

    async def prune(self) -> None:
        with contextlib.suppress(OSError):
            await asyncio.to_thread(self.directory.prune, self._session.journal.run)

    async def write(
        self,
        kind: Kind,
        name: str,
        label: str,
        cells: Sequence[Entry],
        staged: Collection[int] | None,
    ) -> Save:
        # In an automatic save, the `staged` ranks have copied their state, and train on.
        cluster, directory, partial = self._session.cluster, self.directory, None
        members = [m for m in cluster.members if not m.death and (staged is not None or not m.busy)]
        try:
            partial = await asyncio.to_thread(directory.begin)
            await refuse_unshared(cluster, partial)
            manifest = await self._write_into(partial, members, kind, label, staged)
            manifest = await asyncio.to_thread(directory.seal, partial, manifest, list(cells))
            path = directory.commit(
                partial, name or directory.unused(f"{_PREFIXES[kind]}-{manifest.step}")
            )
        except OSError as error:
            raise SaveError(f"{directory.path} can't be written: {error.strerror}.") from None
        finally:
            for member in members:
                member.post(saves.DropSave(label))
            if partial and partial.exists():
                asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, partial, True)
        return Save(path, manifest)

    async def _write_into(
        self,
        partial: Path,
        members: list[RankHandle],
        kind: Kind,
        label: str,
        staged: Collection[int] | None,
    ) -> Manifest:
        async def inventory(member: RankHandle) -> Inventory:
            if member.rank not in (staged or ()):
                await member.ask(saves.Stage(label, copy=staged is not None), NoneType)
            found = await _on_its_thread(member, saves.TakeInventory(label, str(partial)), label)
            assert found is not None
            return found

        session, cluster = self._session, self._session.cluster
        size, run, every = len(cluster.members), session.journal.run, session.settings().save_every
        inventories, errors = await _those_that_succeed({m.rank: inventory(m) for m in members})
        try:
            ranks = self._whole(cluster, inventories)
        except SaveError as error:
            raise NotWhole(str(errors[0] if errors else error)) from None
        inventories = {rank: inventories[rank] for rank in ranks}
        shares, writers = share_out(inventories), [m for m in members if m.rank in ranks]
        writes = {
            m.rank: _on_its_thread(m, saves.WriteSave(label, shares.keys[m.rank]), label)
            for m in writers
        }
        for failure in (await _those_that_succeed(writes))[1]:
            raise SaveError(f"{partial.parent} can't be written: {failure}")
        await _on_its_thread(writers[0], saves.FinishSave(label), label)
        return Manifest(
            version=saves.FORMAT_VERSION,
            kind=kind,
            time=time.time(),
            step=max(found.step for found in inventories.values()),
            world_size=size,
            ranks=ranks,
            run=run,
            save_every=every.text if every else "",
            files={},
            environment=session.environment,
            variants=shares.variants,
            by_rank=shares.by_rank,
            trained=tuple(sorted({p for found in inventories.values() for p in found.trained})),
            left_out=tuple(sorted({p for found in inventories.values() for p in found.left_out})),
        )

    def _whole(self, cluster: Cluster, inventories: Mapping[int, Inventory]) -> Ranks:
        replacements = [member.rank for member in cluster.members if member.replacement]
        replicated = self._session.journal.replicated
        return whole_ranks(inventories, len(cluster.members), replacements, replicated)


async def _until_idle(cluster: Cluster) -> None:
    """A rank that stays busy is left out, but one may only be tidying up after a command."""
    idle = cluster.fleet.until(lambda: not any(member.busy for member in cluster.members))
    with contextlib.suppress(asyncio.TimeoutError, KernelError):
        await asyncio.wait_for(idle, _TIDYING_SECONDS)


async def refuse_unshared(cluster: Cluster, path: Path) -> None:
    if cluster.remote and (hosts := await cluster.fleet.lacking(str(path))):
        raise SaveError(
            f"host(s) {', '.join(hosts)} can't see {path.parent}. Saves need a directory that the "
            "kernel and all hosts share: give one to `%ddp start` as --save-dir."
        )


async def _on_its_thread(member: RankHandle, request: Request, label: str) -> Inventory | None:
    await member.ask(request, NoneType)
    began = time.monotonic()
    while not (polled := await member.ask(saves.PollSave(label), saves.Polled)).done:
        await asyncio.sleep(min(0.002 + (time.monotonic() - began) / 30, 0.5))
    return polled.inventory


async def _those_that_succeed(
    work: Mapping[int, Awaitable[T]],
) -> tuple[dict[int, T], list[Exception]]:
    results, errors = {}, []
    for rank, outcome in zip(
        work, await asyncio.gather(*work.values(), return_exceptions=True), strict=True
    ):
        if isinstance(outcome, KernelError | asyncio.TimeoutError):
            errors.append(outcome)
        elif isinstance(outcome, BaseException):
            raise outcome
        else:
            results[rank] = outcome
    return results, errors  # type: ignore[return-value]
