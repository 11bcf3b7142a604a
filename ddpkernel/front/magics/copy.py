"""`%ddp copy`. The front passes the bytes along without reading them."""

import asyncio
import re
from collections.abc import Iterator
from types import NoneType
from typing import NamedTuple

from ddpkernel.cluster.cluster import Cluster
from ddpkernel.cluster.rank_handle import RankError
from ddpkernel.front.publish.publisher import Publisher
from ddpkernel.protocol.copy import Allocate, Chunk, Dump, Dumped, Load, Loaded, Mode
from ddpkernel.protocol.errors import UsageError, suggest
from ddpkernel.protocol.events import Warned
from ddpkernel.protocol.ranksets import Ranks, parse_ranks
from ddpkernel.protocol.training import ModelError, ResetModels
from ddpkernel.render.labels import at_most

_USAGE = "Write %ddp copy NAMES --from R --to SPEC."
_MODES: dict[str, Mode] = {"--replace": "replace", "--in-place": "in-place"}
_CAVEATS = {
    "unequal": "Loading in place has left these different from rank {source}'s: {names}. For a "
    "whole copy, add --replace.",
    "untied": "On rank {source} these share a model, optimizer or schedule with what was copied, "
    "and here they hold others: {names}. To tie them, copy all in one command.",
    "unhooked": "Hooks on tensors are not copied. Register again those that rank {source} has on: "
    "{names}.",
    "foreign": "These still hold the number that they had on rank {source}: {names}. If they are "
    "meant to be this rank's, set them, or make their objects here.",
    "updated": "What was copied uses these, so they are now defined as on rank {source}: {names}.",
    "kept": "What was copied uses these, and they are not as on rank {source}: {names}. Copy them "
    "too, unless they are meant to differ.",
}


class Copy(NamedTuple):
    names: tuple[str, ...]
    source: int
    targets: Ranks
    mode: Mode


def parse_copy(words: list[str], world_size: int) -> Copy:
    parts: dict[str, list[str]] = {"": []}
    current, modes = "", {_MODES[word] for word in words if word in _MODES}
    if len(modes) > 1:
        raise UsageError("%ddp copy takes --replace or --in-place, not both.")
    for word in (word for word in words if word not in _MODES):
        if word.startswith("--"):
            current, _, word = word.partition("=")
            if current not in ("--from", "--to"):
                hint = suggest(current, ["--from", "--to", *_MODES])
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
    return Copy(
        names,
        source,
        tuple(rank for rank in targets if rank != source),
        next(iter(modes), "either"),
    )


async def copy_variables(cluster: Cluster, copy: Copy, publisher: Publisher | None) -> None:
    # Without a publisher, it gives no warnings.
    source = cluster.members[copy.source]
    targets = [cluster.members[rank] for rank in copy.targets]
    try:
        dumped = await source.ask(Dump(copy.names), Dumped)
        room = Allocate(dumped.segments, source.spec.device)
        await asyncio.gather(*(target.ask(room, NoneType) for target in targets))
        async for offset, data in source.download(sum(part.size for part in dumped.segments)):
            await asyncio.gather(*(target.ask(Chunk(offset), NoneType, data) for target in targets))
        if dumped.replicas:
            # A copy starts with DDP's first bucket layout, so its peers must go back to that.
            # They go first, in case loading fails or is interrupted on only some ranks.
            reset, errors = ResetModels("copy", dumped.replicas), tuple[ModelError, ...]
            for found in await asyncio.gather(*(m.ask(reset, errors) for m in cluster.members)):
                for error in found:
                    raise RankError(f"a DDP model could not be reset: {error.error}")
        loaded = await asyncio.gather(*(target.ask(Load(copy.mode), Loaded) for target in targets))
    except RankError as error:
        raise UsageError(f"%ddp copy failed: {error}") from None
    finally:
        for member in (source, *targets):
            member.post(Allocate())
    if publisher is None:
        return
    for target, outcome in zip(targets, loaded, strict=True):
        publisher.add(
            target.rank, [Warned("UserWarning", t) for t in _caveats(outcome, copy.source)]
        )
    publisher.end()


def _caveats(loaded: Loaded, source: int) -> Iterator[str]:
    for field, text in _CAVEATS.items():
        if names := ", ".join(at_most(list(getattr(loaded, field)), 8)):
            yield text.format(source=source, names=names)
