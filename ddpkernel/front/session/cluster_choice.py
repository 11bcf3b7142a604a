"""Which cluster the notebook uses. A new one is opened beside the old, so failing loses nothing."""

import asyncio
import contextlib
from collections.abc import Callable

from ddpkernel.cluster.cluster import Cluster
from ddpkernel.cluster.services import Services
from ddpkernel.config import ClusterRequest
from ddpkernel.front.publish.publisher import Publisher
from ddpkernel.protocol.errors import RankDied
from ddpkernel.protocol.launches import Target


class ClusterChoice:
    def __init__(self, services: Services, publisher: Publisher) -> None:
        self._publisher, self.workspace = publisher, services.workspace
        self.cluster = Cluster(services, publisher.add)
        self._candidate: Cluster | None = None
        self._closing: set[asyncio.Future[None]] = set()
        self._closed = False

    async def reach(
        self, cluster_request: ClusterRequest, on_queued: Callable[[], None] = lambda: None
    ) -> Cluster:
        """A cluster whose hosts are all ready for the request. It may not be the one in use yet."""
        current = self.cluster
        if (
            current.target == cluster_request.target
            and current.fleet.absent
            and not current.target.hosts
        ):
            with contextlib.suppress(RankDied):  # a job is worth keeping, if its nodes come back
                await current.open(self._publisher.note)
        usable = current.target == cluster_request.target and not (
            current.failure or current.fleet.absent
        )
        if not usable and (not self._candidate or self._candidate.target != cluster_request.target):
            self.forget_candidate()
            self._candidate = self._new(cluster_request.target, cluster_request.ranks)
        cluster = current if usable else self._candidate
        assert cluster is not None
        try:
            await cluster.open(self._publisher.note, on_queued)
        except BaseException as error:
            self.forget_candidate()
            if isinstance(error, RankDied):
                raise RankDied(f"the ranks could not start, because {error}") from None
            raise
        if not self.cluster.members:
            self.adopt(cluster)
        return cluster

    def adopt(self, cluster: Cluster) -> None:
        if cluster is not self.cluster:
            old, self.cluster = self.cluster, cluster
            self._candidate = None if self._candidate is cluster else self._candidate
            self._close(old)

    def give_up_hosts(self) -> None:
        """Ends the ranks, and whatever job they ran in."""
        if not self._closed:
            self.adopt(self._new(Target()))

    def forget_candidate(self) -> None:
        if self._candidate:
            self._close(self._candidate)
            self._candidate = None

    async def close(self) -> None:
        self._closed = True
        self.forget_candidate()
        self._close(self.cluster)
        await asyncio.wait(self._closing)
        self.workspace.close()

    def _new(self, target: Target, ranks: int | None = None) -> Cluster:
        if self._closed:
            raise RankDied("the kernel is shutting down.")
        return Cluster(Services(self.workspace, target), self._publisher.add, ranks)

    def _close(self, cluster: Cluster) -> None:
        self._closing.add(closing := cluster.close())
        closing.add_done_callback(self._closing.discard)
