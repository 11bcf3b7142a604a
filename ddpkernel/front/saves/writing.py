"""Leads the ranks through writing one save. protocol/saves.py has the steps."""

import asyncio
import shutil
import time
from collections.abc import Awaitable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import TypeVar

from ddpkernel.cluster.cluster import Cluster
from ddpkernel.cluster.rank_handle import RankHandle
from ddpkernel.front.saves import inventories as decide
from ddpkernel.front.saves.catalogue import Catalogue
from ddpkernel.front.saves.directory import Save, SaveDirectory, link_unchanged
from ddpkernel.front.saves.rebuilding import Rebuilding, completed
from ddpkernel.front.session.session import Session
from ddpkernel.protocol import saves
from ddpkernel.protocol.errors import KernelError, SaveError
from ddpkernel.protocol.journal import Entry
from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.requests import Request
from ddpkernel.protocol.saves import Inventory, Kind, Location, Manifest, Polled
from ddpkernel.render.tables import size_text

T = TypeVar("T")

_PREFIXES = {
    "manual": "step",
    "periodic": "auto",
    "default": "auto",
    "first": "before",
    "live": "live",
    "replaced": "live",
}
_SPARE_BYTES = 2e9  # that a save which nobody asked for leaves to the run's own files
_EARLIER_SAVES = 3  # that are searched for pieces which have not changed


class NotWhole(SaveError):
    """The living ranks don't hold one whole state between them."""


@dataclass
class Writing:
    session: Session
    catalogue: Catalogue
    kind: Kind
    label: str
    cells: Sequence[Entry]
    # In an automatic save, the ranks that have staged their state, and train on.
    staged: Collection[int] | None = None
    stall: float = 0.0  # seconds for which it has held the training up

    async def write(self, directory: SaveDirectory, name: str = "", without: Ranks = ()) -> Save:
        cluster, partial, began = self.session.cluster, None, time.monotonic()
        idle_only = self.staged is None
        members = [m for m in cluster.members if not (m.death or (idle_only and m.busy))]
        members = [member for member in members if member.rank not in without]
        try:
            ours = (await asyncio.to_thread(self.catalogue.sorted))[0]
            partial = await asyncio.to_thread(directory.begin)
            await refuse_unshared(cluster, partial)
            inventories = await self._inventories(partial, members)
            manifest, locations = await self._write_into(partial, inventories, ours)
            if not all(found.is_copied for found in inventories.values()):
                self.stall += time.monotonic() - began
            manifest = await asyncio.to_thread(
                directory.seal, partial, manifest, self.cells, locations
            )
            name = name or directory.unused(f"{_PREFIXES[self.kind]}-{manifest.step}")
            path = directory.commit(
                partial, name, any(s.path == directory.path / name for s in ours)
            )
        except OSError as error:
            raise SaveError(f"{directory.path} can't be written: {error.strerror}.") from None
        finally:
            for member in members:
                member.post(saves.DropSave(self.label))
            if partial and partial.exists():
                asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, partial, True)
        self.catalogue.runs.add(manifest.run)
        return Save(path, manifest)

    async def _inventories(self, partial: Path, members: list[RankHandle]) -> dict[int, Inventory]:
        async def inventory(member: RankHandle) -> Inventory:
            if member.rank not in (self.staged or ()):
                await member.ask(saves.Stage(self.label, copy=self.staged is not None), NoneType)
            found = await self._on_its_thread(member, saves.TakeInventory(self.label, str(partial)))
            assert found.inventory is not None
            return found.inventory

        inventories, errors = await those_that_succeed({m.rank: inventory(m) for m in members})
        self.stall = max((found.stall for found in inventories.values()), default=0.0)
        try:
            return {rank: inventories[rank] for rank in whole_ranks(self.session, inventories)}
        except SaveError as error:
            raise NotWhole(str(errors[0] if errors else error)) from None

    async def _write_into(
        self, partial: Path, inventories: Mapping[int, Inventory], earlier: list[Save]
    ) -> tuple[Manifest, dict[str, Location]]:
        members, checkpoint = self.session.cluster.members, decide.checkpoint_of(inventories)
        sizes = {
            name: size for found in inventories.values() for name, size in found.pieces.items()
        }
        locations = await asyncio.to_thread(
            link_unchanged, partial, sizes.keys(), earlier[:_EARLIER_SAVES]
        )
        self._refuse_if_short(partial, sum(size for n, size in sizes.items() if n not in locations))
        writes = {
            rank: self._on_its_thread(members[rank], saves.WriteSave(self.label, pieces))
            for rank, pieces in decide.share_out(inventories, locations.keys()).items()
        }
        written, failures = await those_that_succeed(writes)
        for failure in failures:
            raise SaveError(f"{partial.parent} can't be written: {failure}")
        for polled in written.values():
            locations |= polled.locations
        in_checkpoint = {
            piece: locations[piece] for item in checkpoint.items for piece in item.pieces
        }
        finish = saves.FinishSave(self.label, checkpoint.items, in_checkpoint)
        await self._on_its_thread(members[min(inventories)], finish)
        return self._manifest(inventories, checkpoint), locations

    def _refuse_if_short(self, partial: Path, needed: int) -> None:
        free = shutil.disk_usage(partial).free
        if needed + _SPARE_BYTES * (self.kind == "default") > free:
            raise SaveError(
                f"the disk is too full. {partial.parent} has {size_text(free)} free, and the save "
                f"needs {size_text(needed)}."
            )

    def _manifest(
        self, inventories: Mapping[int, Inventory], checkpoint: decide.Checkpoint
    ) -> Manifest:
        session, notebook = self.session, self.catalogue.notebook
        step, contents = (
            max(found.step for found in inventories.values()),
            decide.contents_of(inventories),
        )
        every = session.settings().save_every
        return Manifest(
            version=saves.FORMAT_VERSION,
            kind=self.kind,
            time=time.time(),
            step=step,
            world_size=len(session.cluster.members),
            ranks=tuple(inventories),
            run=session.journal.run,
            save_every=every.text if every and not every.is_default else "",
            files={},
            variants=checkpoint.variants,
            by_rank=checkpoint.by_rank,
            environment=session.environment,
            contents=completed(contents, self.cells),
            variables=decide.lacking_ranks(inventories),
            own=decide.own_values(
                inventories, {*Rebuilding(self.cells, contents).sized(), *contents.rebuilt}
            ),
            lasting=tuple(sorted({n for found in inventories.values() for n in found.changing})),
            experiment=session.journal.experiment_at(step),
            cell_ids=tuple(notebook.cells().ids),
        )

    async def _on_its_thread(self, member: RankHandle, request: Request) -> Polled:
        await member.ask(request, NoneType)
        began = time.monotonic()
        while not (polled := await member.ask(saves.PollSave(self.label), Polled)).done:
            await asyncio.sleep(min(0.002 + (time.monotonic() - began) / 30, 0.5))
        return polled


def whole_ranks(session: Session, inventories: Mapping[int, Inventory]) -> Ranks:
    members = session.cluster.members
    replacements = [member.rank for member in members if member.replacement]
    return decide.whole_ranks(inventories, len(members), replacements, session.journal.replicated)


async def refuse_unshared(cluster: Cluster, path: Path) -> None:
    if cluster.remote and (hosts := await cluster.fleet.lacking(str(path))):
        raise SaveError(
            f"host(s) {', '.join(hosts)} can't see {path.parent}. Saves need a directory that the "
            "kernel and all hosts share: give one to `%ddp start` as --save-dir."
        )


async def those_that_succeed(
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
