"""Makes saves, and chooses between a save and the live state for a resume."""

import asyncio
import contextlib
import uuid
from pathlib import Path

from ddpkernel.cluster.cluster import Cluster
from ddpkernel.front.saves.catalogue import Catalogue
from ddpkernel.front.saves.directory import Save, SaveDirectory, read_save
from ddpkernel.front.saves.history import History
from ddpkernel.front.saves.inventories import contents_of
from ddpkernel.front.saves.messages import resume_offer
from ddpkernel.front.saves.retention import prune
from ddpkernel.front.saves.writing import Writing, those_that_succeed, whole_ranks
from ddpkernel.front.session.session import Session
from ddpkernel.protocol.errors import KernelError, SaveError
from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.saves import Inventory, Kind, LiveState, Survey
from ddpkernel.recovery.continuing import can_go_on_from, has_lost_random_states

_SURVEY_SECONDS = 60.0
_TIDYING_SECONDS = 3.0


class Saves:
    def __init__(self, session: Session) -> None:
        self._session, self.catalogue = session, Catalogue(session)
        self.history = History(self.catalogue)
        self.in_background: set[asyncio.Future[None]] = set()
        self.said: set[str] = set()  # of what is said only once

    async def settle(self) -> None:
        if self.in_background:
            await asyncio.wait(self.in_background)

    async def live_state(self, without: Ranks = ()) -> LiveState | None:
        """What the living ranks hold, if that is whole."""
        cluster, survey = self._session.cluster, Survey("survey")
        await until_idle(cluster)
        asks = {
            member.rank: asyncio.wait_for(member.ask(survey, Inventory), _SURVEY_SECONDS)
            for member in cluster.members
            if not (member.death or member.busy or member.rank in without)
        }
        inventories, _ = await those_that_succeed(asks)
        with contextlib.suppress(SaveError):
            whole = {rank: inventories[rank] for rank in whole_ranks(self._session, inventories)}
            step = max(found.step for found in whole.values())
            return LiveState(step, len(cluster.members), tuple(whole), contents_of(whole))
        return None

    def _lineage(self) -> list[Save]:
        """The saves that lead up to the running experiment, the newest first."""
        journal = self._session.journal
        ours = (save for save in self.catalogue.sorted()[0] if save.manifest.kind != "replaced")
        found = [save for save in ours if save.manifest.experiment == journal.experiment]
        with contextlib.suppress(SaveError):  # it has been removed
            found += [read_save(Path(journal.base))] if journal.base else []
        return found

    def _better_than(self, live: LiveState) -> Save | None:
        """The newest whole save, if it has what the living ranks lack."""
        for save in self._lineage() if live.absent else ():
            found = save.manifest
            if len(found.ranks) == live.world_size and not found.contents.lost_training:
                has_more = live.contents.lost_training or any(map(found.own.get, live.absent))
                return save if has_more else None
        return None

    def instead_of(self, live: LiveState | None) -> Save | None:
        """The save that a plain `%ddp resume` takes. With none, it takes the live state."""
        journal = self._session.journal
        lineage = self._lineage()
        newest = next(iter(lineage), None) or self.catalogue.newest()
        is_ours = newest is not None and newest.manifest.run == journal.run
        if journal.entries and not (live or lineage or is_ours):
            return None  # what these ranks lost is in no save, and an earlier run's is not it
        # Ranks that have not trained may be a new kernel's, on which only the set-up has run.
        is_new = not (is_ours or (newest and not newest.manifest.step)) or not journal.entries
        if live and (live.step or live.absent or not is_new):
            return self._better_than(live)
        return newest

    def to_go_on_from(self, live: LiveState | None, save: Save | None) -> Save | None:
        """The save that `%ddp continue` takes, where `%ddp resume` takes that one or none."""
        if not self._session.journal.is_unfinished or (
            save and can_go_on_from(save.manifest.contents)
        ):
            return save
        earlier = [s for s in self._lineage() if can_go_on_from(s.manifest.contents)]
        if earlier and live and not save and can_go_on_from(live.contents):
            # One that the survivors finished alone lacks the dead rank's random states too.
            whole = next(
                (s for s in earlier if len(s.manifest.ranks) == s.manifest.world_size), None
            )
            if whole and live.absent:
                is_lost = has_lost_random_states(live.contents, whole.manifest.contents)
                return whole if is_lost else None
            return None
        return earlier[0] if earlier else save

    async def offer(self, exact: bool) -> tuple[str, bool]:
        """What `%ddp resume` would do, or `%ddp continue` and True.

        The last step is known `exact`ly if some rank survives.
        """
        await self.settle()
        journal = self._session.journal
        live = await self.live_state() if exact else None
        if not ((save := self.instead_of(live)) or journal.entries):
            return "", False
        save = self.to_go_on_from(live, save)
        source = save.manifest if save else live
        goes_on = journal.is_unfinished and bool(source and can_go_on_from(source.contents))
        same_run = bool(save and save.manifest.run == journal.run)
        goes_on &= same_run or not save
        offer = resume_offer(
            journal.step, exact, live, save and (save.name, save.manifest), same_run
        )
        return offer.replace("%ddp resume", "%ddp continue") if goes_on else offer, goes_on

    async def save_now(
        self, kind: Kind, name: str = "", into: SaveDirectory | None = None, without: Ranks = ()
    ) -> Save:
        await self.settle()
        await until_idle(self._session.cluster)
        cells = list(self._session.journal.entries)
        writing = Writing(self._session, self.catalogue, kind, uuid.uuid4().hex, cells)
        return await writing.write(into or self.catalogue.directory, name, without)

    async def prune(self) -> None:
        def work() -> None:
            prune(self.catalogue.sorted()[0], self._session.journal.run)
            self.catalogue.directory.empty_bin()

        with contextlib.suppress(OSError):
            await asyncio.to_thread(work)


async def until_idle(cluster: Cluster) -> None:
    """A rank that stays busy is left out, but one may only be tidying up after a command."""
    idle = cluster.fleet.until(lambda: not any(member.busy for member in cluster.members))
    with contextlib.suppress(asyncio.TimeoutError, KernelError):
        await asyncio.wait_for(idle, _TIDYING_SECONDS)
