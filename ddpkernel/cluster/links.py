"""Watches the network between hosts, which can fail while each still reaches the kernel."""

import asyncio

from ddpkernel.cluster.fleet import Fleet, Host
from ddpkernel.model.hosts import Knock
from ddpkernel.model.network import address_for_collectives

# Of the host timeout. The rest is for the first miss to be noticed, and the cell to be stopped.
_SILENCE, _ROUND = 0.6, 0.1
_ROUND_WHILE_SEVERED = 0.25


class Links:
    def __init__(self, fleet: Fleet, timeout: float) -> None:
        self._fleet, self._timeout = fleet, timeout
        # Only pairs that have answered before, so that a firewall is never taken for a fault.
        self._silence: dict[tuple[Host, Host], float] = {}
        self.severed: list[tuple[Host, Host]] = []
        self._backend = "gloo"

    def follow(self, backend: str) -> None:
        """Each backend may have a network of its own."""
        if backend != self._backend:
            self._backend, self._silence, self.severed = backend, {}, []

    def forget(self, host: Host) -> None:
        self._silence = {pair: time for pair, time in self._silence.items() if host not in pair}
        self.severed = [pair for pair in self.severed if host not in pair]

    async def watch(self) -> None:
        while True:
            pause = min(self._timeout * _ROUND, _ROUND_WHILE_SEVERED if self.severed else 3)
            await asyncio.sleep(pause)
            hosts = [host for host in self._fleet.present if host.route]
            for host in hosts:
                self._count(host, hosts, pause)
            self._find_severed(hosts)

    def _count(self, host: Host, hosts: list[Host], seconds: float) -> None:
        """A host that has not reported adds no silence, since it may only be slow."""
        if (answered := host.answered) is None:
            return
        doors = {}
        for other in (other for other in hosts if other is not host and other.route):
            if other.name in answered:
                self._silence[host, other] = 0
            elif (host, other) in self._silence:
                self._silence[host, other] += seconds
            assert other.route is not None
            doors[other.name] = (
                address_for_collectives(other.hello, other.route, self._backend),
                other.hello.door,
            )
        if doors:
            host.answered = None
            self._fleet.tell(host, Knock(doors))

    def _find_severed(self, hosts: list[Host]) -> None:
        """Both must say so. One that has lost the kernel too is a lost host."""
        silent = {pair for pair, time in self._silence.items() if time >= self._timeout * _SILENCE}
        pairs = ((one, other) for at, one in enumerate(hosts) for other in hosts[at + 1 :])
        severed = [pair for pair in pairs if pair in silent and pair[::-1] in silent]
        if severed != self.severed:
            self.severed = severed
            self._fleet.changed.set()
