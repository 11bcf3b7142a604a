"""The notebook's ranks and settings: what `%ddp start` and `%ddp restart` act on."""

import asyncio
from collections.abc import Sequence

from ddpkernel import config
from ddpkernel.cluster.cluster import Cluster
from ddpkernel.cluster.services import Services
from ddpkernel.front.repair import repair
from ddpkernel.front.screen import Screen
from ddpkernel.model.errors import KernelError, RankDied, UsageError
from ddpkernel.model.events import Warned
from ddpkernel.model.incidents import Incident
from ddpkernel.model.placement import Inventory, Placement, place
from ddpkernel.model.ranksets import name_ranks
from ddpkernel.render import deaths
from ddpkernel.render.labels import alike


class Session:
    def __init__(self, services: Services, flags: Sequence[str], screen: Screen) -> None:
        self._flags, self._screen = flags, screen
        self.cluster = Cluster(services, screen.add)
        self.chosen: config.Layer = {}  # by the notebook
        self.used = False  # whether the ranks hold anything of the user's
        self.exit_code: int | None = None  # of the last once-per-host command, until all know it
        self._ambient: list[config.Layer] | None = None
        self._start_method = self._unsaid = ""
        self._shape: tuple[int | None, str, str] | None = None
        self._starting = asyncio.Lock()

    def settings(self, more: config.Layer | None = None) -> config.Settings:
        # Read again after an error, so that a mended config file needs no restart.
        ambient, self._ambient = self._ambient or config.ambient_layers(self._flags), None
        settings = config.resolve(
            config.forced_layer(self._flags), more or {}, self.chosen, *ambient
        )
        self._ambient = ambient
        return settings

    @property
    def started(self) -> bool:
        return bool(self.cluster.members) and not self._starting.locked()

    async def plan(self, more: config.Layer) -> Placement:
        """Where the ranks would go with these options. It changes nothing."""
        settings = self.settings(more)
        if self.cluster.members and not self.cluster.failure and self._same_ranks(settings):
            assert self.cluster.placement is not None
            return self.cluster.placement
        inventory = await self.inventory()
        return place(inventory, settings.ranks, settings.backend, settings.start_method)

    async def inventory(self) -> Inventory:
        if self.cluster.failure and not self.cluster.members:
            self._renew_services()
        try:
            return (await self.cluster.host()).inventory
        except RankDied as error:
            raise RankDied(f"the ranks could not start, because {error}") from None

    def _same_ranks(self, settings: config.Settings) -> bool:
        return self._shape == (settings.ranks, settings.backend, settings.start_method)

    async def start(self, more: config.Layer, discard: bool = False) -> None:
        async with self._starting:
            placement, settings = await self.plan(more), self.settings(more)
            running = self.cluster.placement
            alike_enough = (
                running is not None
                and (running.backend, running.seats) == (placement.backend, placement.seats)
                and self._start_method == settings.start_method
            )
            if running and self.used and not (discard or alike_enough):
                raise UsageError(
                    f"{len(running.seats)} {running.backend} rank(s) are running, and new ones "
                    "would lose their variables. If that is what you want, use `%ddp restart` "
                    "with the same options."
                )
            if discard or not alike_enough:
                self.stop()
                await self._launch(placement, settings.start_method)
            self._shape = (settings.ranks, settings.backend, settings.start_method)
            self.chosen = {**self.chosen, **more}
            self._screen.apply(settings)

    def stop(self) -> None:
        self.cluster.stop()
        self.used = False
        if self.cluster.failure:
            self._renew_services()

    def _renew_services(self) -> None:
        self.cluster.close()
        self.cluster = Cluster(Services(), self._screen.add)

    async def _launch(self, placement: Placement, start_method: str) -> None:
        cluster = self.cluster
        try:
            await cluster.launch(placement, spawn=start_method == "spawn")
            await cluster.reached()
            await repair(cluster, Incident(), "join", communicated=False)
        except KernelError as error:
            reason = self._why_dead() or str(error)
            cluster.stop()
            raise RankDied(f"the ranks could not start: {reason}") from None
        except BaseException:
            cluster.stop()
            raise
        self._start_method = start_method
        self._unsaid = placement.notice

    def say_notice(self) -> None:
        """Once, in a cell: the ranks may have been started for a completion."""
        notice, self._unsaid = self._unsaid, ""
        for member in self.cluster.members if notice else ():
            self._screen.add(member.rank, [Warned("UserWarning", notice)])
        if notice:
            self._screen.end()

    def _why_dead(self) -> str:
        dead = {m.rank: m.death for m in self.cluster.dead() if m.death}
        if not dead:
            return ""
        ranks, death = alike(dead, deaths.how)[0]
        return f"{name_ranks(ranks)} {deaths.how(death)}\n{death.last_words}".strip()
