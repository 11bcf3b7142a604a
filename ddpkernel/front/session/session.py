"""The notebook's ranks and settings: what `%ddp start` and `%ddp restart` act on."""

import asyncio
import contextlib
import os
import uuid
from collections.abc import Awaitable, Callable, Iterator, Sequence

from ddpkernel import config
from ddpkernel.cluster.cluster import Cluster
from ddpkernel.cluster.fleet import Host
from ddpkernel.cluster.services import Services
from ddpkernel.front.publish.publisher import Publisher
from ddpkernel.front.session.cluster_choice import ClusterChoice
from ddpkernel.front.session.journal import Journal
from ddpkernel.front.supervise.repair import repair
from ddpkernel.protocol.environment import Changes
from ddpkernel.protocol.errors import KernelError, RankDied, UsageError
from ddpkernel.protocol.events import Warned
from ddpkernel.protocol.execute import RunStartup
from ddpkernel.protocol.hostlists import share
from ddpkernel.protocol.incidents import Damage, Incident
from ddpkernel.protocol.placement import Offer, Placement, count_gpus, place_on_hosts
from ddpkernel.render import deaths
from ddpkernel.render.hosts import differences, summary, unreachable
from ddpkernel.render.labels import alike, at_most
from ddpkernel.versions import installed_versions


class Session:
    def __init__(self, services: Services, flags: Sequence[str], publisher: Publisher) -> None:
        self._flags, self._publisher = flags, publisher
        self.cluster_choice = ClusterChoice(services, publisher)
        self.chosen: config.Layer = {}  # by the notebook
        self.journal = Journal()  # it outlasts ranks that are lost, so that they can be rebuilt
        self.environment: Changes = {}  # that the notebook set before it imported torch
        self.has_torch = False  # the notebook has imported it on these ranks
        self.used = False  # whether the ranks hold anything of the user's
        self.exit_codes: dict[Host, int | None] = {}  # of the last once-per-host command
        self._ambient: list[config.Layer] | None = None
        self._resolved: tuple[config.Layer, config.Settings] | None = None
        self._start_method = ""
        self._unsaid: list[str] = []
        self._summary_due = False
        self.startup: list[str] = []  # the front end's own code, which every new rank runs too
        self._starting = asyncio.Lock()

    @property
    def cluster(self) -> Cluster:
        return self.cluster_choice.cluster

    def settings(self, more: config.Layer | None = None) -> config.Settings:
        if not more and self._resolved and self._resolved[0] is self.chosen:
            return self._resolved[1]
        # Read again after an error, so that a corrected config file needs no restart.
        ambient, self._ambient = self._ambient or config.ambient_layers(self._flags), None
        settings = config.resolve(
            config.forced_layer(self._flags), more or {}, self.chosen, *ambient
        )
        self._ambient, self._resolved = ambient, None if more else (self.chosen, settings)
        return settings

    @property
    def started(self) -> bool:
        return bool(self.cluster.members) and not self._starting.locked()

    async def world_size(self, more: config.Layer, discard: bool) -> int:
        # With these options. Where that can be told without launching hosts, none is.
        if self.cluster.members and not self.cluster.failure and not more:
            return len(self.cluster.members)
        cluster_request = self._request(more)
        if (
            cluster_request.ranks
            and not cluster_request.target.local
            and cluster_request.target != self.cluster.target
        ):
            return cluster_request.ranks
        cluster = await self._hosts_for(cluster_request, discard)
        return len((await _place(cluster, cluster_request)).rank_slots)

    async def count_gpus(self, more: config.Layer, discard: bool) -> int:
        cluster = await self._hosts_for(request := self._request(more), discard)
        return sum(map(count_gpus, filter(None, await cluster.fleet.inventories(request.changes))))

    def _request(self, more: config.Layer) -> config.ClusterRequest:
        request = config.cluster_request_of(self.settings(more))
        return request._replace(changes=self.environment | request.changes)

    async def _hosts_for(self, cluster_request: config.ClusterRequest, discard: bool) -> Cluster:
        if (
            self.cluster.members
            and not self.cluster.failure
            and cluster_request.target == self.cluster.target
        ):
            return self.cluster  # even if a host is away: only what it has is wanted
        if discard or not self.used:
            return await self.cluster_choice.reach(cluster_request, self._make_way)
        return await self.cluster_choice.reach(cluster_request)

    @contextlib.contextmanager
    def trying_environment(self, environment: Changes) -> Iterator[None]:
        # It stays only if the ranks are started with it.
        before, self.environment = self.environment, environment
        try:
            yield
        except BaseException:
            self.environment = before
            raise

    def refuse_other_hosts(self, more: config.Layer) -> None:
        if self.used and self._request(more).target != self.cluster.target:
            raise self._would_discard()

    async def start(
        self,
        more: config.Layer,
        discard: bool = False,
        check: Callable[[Cluster, int], Awaitable[None]] | None = None,
    ) -> None:
        """`check` sees the new hosts and the count of ranks, while the old ones still run."""
        async with self._starting:
            self.cluster_choice.workspace.restore()
            settings = self.settings(more)
            cluster_request = self._request(more)
            if discard or not await self._already_running(cluster_request):
                if self.used and not discard:
                    raise self._would_discard()
                cluster = await self.cluster_choice.reach(cluster_request, self._make_way)
                placement = await _place(cluster, cluster_request)
                _refuse_across_partitions(cluster)
                if check:
                    await check(cluster, len(placement.rank_slots))
                self.cluster.stop()
                self.used = self.has_torch = False
                self.cluster_choice.adopt(cluster)
                await self._launch(placement, cluster_request)
            self.chosen, self._summary_due = {**self.chosen, **more}, True
            self._publisher.apply(settings)

    async def _already_running(self, cluster_request: config.ClusterRequest) -> bool:
        running = self.cluster.placement
        if running is None or cluster_request.target != self.cluster.target:
            return False
        wanted = await _place(self.cluster, cluster_request)
        same = (running.backend, running.rank_slots) == (wanted.backend, wanted.rank_slots)
        same &= self.cluster.changes == cluster_request.changes
        return same and self._start_method == cluster_request.start_method

    def _would_discard(self) -> UsageError:
        running = self.cluster.placement
        assert running is not None
        return UsageError(
            f"{len(running.rank_slots)} {running.backend} rank(s) are running, and new ones would "
            "lose their variables. If that is what you want, use `%ddp restart` with the same "
            "options."
        )

    def _make_way(self) -> None:
        """The new job is accepted, and may be waiting for the old one's nodes."""
        if not (self.cluster.target.local or self.cluster.target.hosts):
            self.used = False
            self.cluster_choice.give_up_hosts()

    def stop(self) -> None:
        self.cluster.stop()
        self.used = False
        if self.cluster.failure:
            self.cluster_choice.give_up_hosts()

    async def _launch(self, placement: Placement, request: config.ClusterRequest) -> None:
        cluster, start_method = self.cluster, request.start_method
        try:
            await cluster.launch(placement, start_method == "spawn", request.changes)
            await cluster.reached()
            await _join(cluster)
            if cluster.known_partitions:  # so no group was made
                raise RankDied(f"{unreachable(cluster.known_partitions)}.")
        except KernelError as error:
            reason = self._why_dead() or str(error)
            cluster.stop()
            raise RankDied(f"the ranks could not start: {reason}") from None
        except BaseException:
            cluster.stop()
            raise
        self._start_method, self._unsaid = start_method, [placement.notice]
        if cluster.remote:
            hellos = [host.hello for host in cluster.fleet.hosts]
            self._unsaid += [cluster.remote.notice]
            self._unsaid += differences(hellos, installed_versions(), os.getcwd())

        await self.run_startup()

    @property
    def may_start_unasked(self) -> bool:
        """A key press must not queue a job."""
        with contextlib.suppress(UsageError):
            return config.launcher_of(self.settings()) == "local"
        return False

    def add_startup(self, code: str) -> None:
        """The ranks that are running have had it."""
        self.startup = [*(earlier for earlier in self.startup if earlier != code), code]
        for member in self.cluster.members:
            member.startup_run = len(self.startup)

    async def run_startup(self) -> None:
        asking = []
        for member in self.cluster.present:
            if codes := tuple(self.startup[member.startup_run :]):
                member.startup_run = len(self.startup)
                asking.append(member.ask(RunStartup(uuid.uuid4().hex, codes), type(None)))
        await asyncio.gather(*asking, return_exceptions=True)  # a death is the cell's to report

    def take_summary(self) -> str:
        """A line on how many ranks there are and where, once after each start."""
        due, self._summary_due, placement = self._summary_due, False, self.cluster.placement
        places = [(member.host.name, member.spec.device) for member in self.cluster.members]
        return summary(placement.backend, places) if due and placement else ""

    def say_notices(self) -> None:
        """Once, in a cell: the ranks may have been started for a completion."""
        notices, self._unsaid = [Warned("UserWarning", text) for text in self._unsaid if text], []
        if notices:
            for member in self.cluster.members:
                self._publisher.add(member.rank, [*notices])
            self._publisher.end()

    def _why_dead(self) -> str:
        dead = {m.rank: m.death for m in self.cluster.dead() if m.death}
        if not dead:
            return ""
        ranks, death = alike(dead, deaths.how)[0]
        return f"{deaths.summary(ranks, death)}\n{death.last_words}".strip()


async def _place(cluster: Cluster, cluster_request: config.ClusterRequest) -> Placement:
    hosts = cluster.fleet.hosts
    counts = share(cluster_request.slots or [None] * len(hosts), cluster_request.ranks)
    inventories = await cluster.fleet.inventories(cluster_request.changes)
    offers = [
        Offer(host.name, inventory, count)
        for host, inventory, count in zip(hosts, inventories, counts, strict=True)
        if inventory
    ]
    return place_on_hosts(offers, cluster_request.backend, cluster_request.start_method)


def _refuse_across_partitions(cluster: Cluster) -> None:
    if apart := cluster.partitions():
        raise RankDied(
            f"new ranks could form no group, because {unreachable(apart)}. Nothing was changed."
        )


async def _join(cluster: Cluster) -> None:
    """Hosts that can't reach each other would otherwise try for ever."""
    joining = repair(cluster, Incident(), "join", Damage(""))
    if cluster.remote is None:
        return await joining
    routes = [f"{h.name} is {h.route[0]} on {h.route[1]}" for h in cluster.fleet.hosts if h.route]
    advice = (
        f"Each host must be able to reach the others ({', '.join(at_most(routes, 8))}). "
        "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME choose another interface."
    )
    patience = max(cluster.target.timeout, 10) + len(cluster.members)
    try:
        await asyncio.wait_for(joining, patience)
    except asyncio.TimeoutError:
        raise RankDied(f"they formed no group in {patience:.0f} s.\n{advice}") from None
    except KernelError as error:
        raise RankDied(f"{error}\n{advice}") from None
