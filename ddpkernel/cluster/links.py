"""Watches the network between hosts, which can fail while each still reaches the kernel."""

import asyncio

from ddpkernel.cluster.fleet import Fleet, Host
from ddpkernel.protocol.hosts import CheckReachability
from ddpkernel.protocol.network import address_for_collectives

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
            addresses = {
                host: (
                    address_for_collectives(host.hello, host.route, self._backend),
                    host.hello.closed_port,
                )
                for host in self._fleet.present
                if host.route
            }
            for host in addresses:
                self._count(host, addresses, pause)
            self._find_severed(list(addresses))

    def _count(self, host: Host, addresses: dict[Host, tuple[str, int]], seconds: float) -> None:
        # A host that has not reported adds no silence, since it may only be slow.
        others = [other for other in addresses if other is not host]
        if host.answered is None or not others:
            return
        for other in others:
            if other.name in host.answered:
                self._silence[host, other] = 0
            elif (host, other) in self._silence:
                self._silence[host, other] += seconds
        host.answered = None
        self._fleet.tell(
            host, CheckReachability({other.name: addresses[other] for other in others})
        )

    def _find_severed(self, hosts: list[Host]) -> None:
        # Both must say so. One that has lost the kernel too is a lost host.
        silent = {pair for pair, time in self._silence.items() if time >= self._timeout * _SILENCE}
        pairs = ((one, other) for at, one in enumerate(hosts) for other in hosts[at + 1 :])
        severed = [pair for pair in pairs if pair in silent and pair[::-1] in silent]
        if severed != self.severed:
            self.severed = severed
            self._fleet.changed.set()
