"""Which address and interface each host's ranks use to reach the others."""

from collections.abc import Sequence
from typing import NamedTuple

from ddpkernel.protocol.hosts import Hello

LOOPBACK = "127.0.0.1"
EVERYWHERE = "0.0.0.0"


class Route(NamedTuple):
    address: str = LOOPBACK
    interface: str = "lo"


def choose_route(hello: Hello, everyone: Sequence[Hello]) -> Route:
    """The network on which the host reached the kernel, since all hosts share that one."""
    if len(everyone) == 1:
        return Route()
    address = hello.address
    if address == hello.front:  # the kernel's own machine, which reaches itself on any of them
        used = (other.front for other in everyone if other.address != other.front)
        address = next((front for front in used if front in hello.interfaces), address)
    return Route(address, hello.interfaces.get(address, "lo"))


def address_for_collectives(hello: Hello, route: Route, backend: str) -> str:
    """That of the route, unless the user has named another interface."""
    chosen = hello.preset.get(f"{backend.upper()}_SOCKET_IFNAME", "")
    addresses = {name: address for address, name in hello.interfaces.items()}
    return addresses.get(chosen.removeprefix("=").partition(",")[0], route.address)
