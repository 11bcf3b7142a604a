"""What the user should know about hosts when ranks start on them, or lose each other."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ddpkernel.protocol.hosts import Hello
from ddpkernel.protocol.incidents import Partition
from ddpkernel.render.labels import at_most


def differences(hellos: Sequence[Hello], own: Mapping[str, str], directory: str) -> Iterator[str]:
    unlike: dict[str, list[str]] = {}
    for hello in hellos:
        facts = [
            f"{name} is {version}, and the kernel's is {own[name]}."
            for name, version in hello.versions.items()
            if version != own[name]
        ]
        if hello.elsewhere:
            facts.append(f"there is no {directory}, so ranks start in {hello.elsewhere}.")
        for fact in facts:
            unlike.setdefault(fact, []).append(hello.name)
    for fact, names in unlike.items():
        yield f"On host{'s' * (len(names) > 1)} {', '.join(at_most(names, 8))}, {fact}"


def unreachable(partitions: Iterable[Partition]) -> str:
    pairs = at_most([" and ".join(partition.hosts) for partition in partitions], 8)
    return f"hosts {'; '.join(pairs)} can't reach each other"


def summary(backend: str, places: Sequence[tuple[str, str]]) -> str:
    """One line, from each rank's host and device."""
    hosts = Counter(host for host, _ in places)
    where = [f"{host} ({count})" if len(hosts) > 1 else host for host, count in hosts.items()]
    devices = sorted({device for _, device in places}, key=lambda device: (len(device), device))
    count = f"{len(places)} ranks" if places[1:] else "1 rank"
    return (
        f"{count} on {', '.join(at_most(where, 8))}, using {backend} and "
        f"{'the CPU' if devices == ['cpu'] else ', '.join(at_most(devices, 8))}."
    )
