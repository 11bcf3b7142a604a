"""`%ddp copy`. The front passes the bytes along without reading them."""

import asyncio
import re
from collections.abc import Iterator
from types import NoneType
from typing import NamedTuple

from ddpkernel.cluster.cluster import Cluster
from ddpkernel.cluster.rank_handle import RankError
from ddpkernel.front.publish.publisher import Publisher
from ddpkernel.protocol.copy import Chunk, Dump, Dumped, Load, Loaded
from ddpkernel.protocol.errors import UsageError, suggest
from ddpkernel.protocol.events import Warned
from ddpkernel.protocol.ranksets import Ranks, parse_ranks
from ddpkernel.protocol.repair import RankState, Repair
from ddpkernel.render.labels import at_most

_USAGE = "Write %ddp copy NAMES --from R --to SPEC."
_CAVEATS = {
    "unequal": "A model that a rank already has gets only the state dict, so these still differ "
    "from rank {source}'s: {names}. "
    "For a whole copy, `del` the model and its optimizer there first.",
    "untied": "On rank {source} these share a model, optimizer or schedule with what was copied, "
    "and here they hold others: {names}. To tie them, copy all in one command.",
    "unhooked": "Hooks on tensors are not copied. Register again those that rank {source} has on: "
    "{names}.",
    "foreign": "These still hold the number that they had on rank {source}: {names}. If they are "
    "meant to be this rank's, set them, or make their objects here.",
    "redefined": "These classes are not defined here as on rank {source}: {names}. Define them "
    "alike, or copy them too.",
}


class Copy(NamedTuple):
    names: tuple[str, ...]
    source: int
    targets: Ranks


def parse_copy(words: list[str], world_size: int) -> Copy:
    parts: dict[str, list[str]] = {"": []}
    current = ""
    for word in words:
        if word.startswith("--"):
            current, _, word = word.partition("=")
            if current not in ("--from", "--to"):
                hint = suggest(current, ["--from", "--to"])
                raise UsageError(f"%ddp copy has no option {current!r}. {hint}")
        elif word.rstrip(",").isidentifier() and word != "all":
            current = ""
        parts.setdefault(current, []).append(word)
    names = tuple(dict.fromkeys(filter(None, re.split(r"[,\s]+", " ".join(parts[""])))))
    if not (names and "--from" in parts and "--to" in parts):
        raise UsageError(f"%ddp copy needs variables, a source and a destination. {_USAGE}")
    if odd := [name for name in names if not name.isidentifier()]:
        raise UsageError(f"{odd[0]!r} is not a variable's name. Assign it to one, and copy that.")
    source, *others = parse_ranks(" ".join(parts["--from"]), world_size)
    if others:
        raise UsageError(f"--from takes one rank. {_USAGE}")
    targets = parse_ranks(" ".join(parts["--to"]), world_size)
    return Copy(names, source, tuple(rank for rank in targets if rank != source))


async def copy_variables(cluster: Cluster, copy: Copy, publisher: Publisher) -> None:
    source = cluster.members[copy.source]
    targets = [cluster.members[rank] for rank in copy.targets]
    try:
        dumped = await source.ask(Dump(copy.names), Dumped)
        async for offset, data in source.download(dumped.size):
            await asyncio.gather(*(target.ask(Chunk(offset), NoneType, data) for target in targets))
        if dumped.replicas:
            # A copy starts with DDP's first bucket layout, so its peers must go back to that.
            # They go first, in case loading fails or is interrupted on only some ranks.
            repair = Repair("copy", cluster.epoch, reset=dumped.replicas)
            await asyncio.gather(*(member.ask(repair, RankState) for member in cluster.members))
        load = Load(source.spec.device)
        loaded = await asyncio.gather(*(target.ask(load, Loaded) for target in targets))
    except RankError as error:
        raise UsageError(f"%ddp copy failed: {error}") from None
    for target, outcome in zip(targets, loaded, strict=True):
        publisher.add(
            target.rank, [Warned("UserWarning", t) for t in _caveats(outcome, copy.source)]
        )
    publisher.end()


def _caveats(loaded: Loaded, source: int) -> Iterator[str]:
    for field, text in _CAVEATS.items():
        if names := ", ".join(at_most(list(getattr(loaded, field)), 8)):
            yield text.format(source=source, names=names)
