"""What the user should know about hosts when ranks start on them, or lose each other."""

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
