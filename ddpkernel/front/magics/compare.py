"""`%ddp compare`. Ranks hash their values, and only what differs is moved."""

import ast
import asyncio
import re
import uuid
from types import NoneType
from typing import NamedTuple

from ddpkernel.analysis.compare_report import report
from ddpkernel.analysis.comparison import Suspect, find_suspects, with_unequal_classes
from ddpkernel.cluster.cluster import Cluster
from ddpkernel.front.context import Context, Run
from ddpkernel.front.syntax import Command
from ddpkernel.protocol.errors import KernelError, UsageError, suggest
from ddpkernel.protocol.insights import Fingerprint, Gap, Leaves, Piece, Release
from ddpkernel.protocol.repair import Halt

_FLAGS = ("--grads", "--assert", "--rtol", "--atol")
_FLAG = re.compile(r"""'[^']*'|"[^"]*"|(#.*)|(?:^|\s)(--[rat]+ol\b(?:[ =]+\S+)?|--[a-z]\S*)""")


class RanksDiffer(KernelError):
    """`%ddp compare --assert` found a difference."""


class CompareOptions(NamedTuple):
    expression: str
    flags: dict[str, str]
    rtol: float
    atol: float


def parse_options(text: str) -> CompareOptions:
    flags: dict[str, str] = {}

    def take(match: re.Match[str]) -> str:
        if match[2]:
            flag, value = [*re.split("[ =]+", match[2], maxsplit=1), ""][:2]
            if flag not in _FLAGS:
                raise UsageError(f"%ddp compare has no option {flag!r}. {suggest(flag, _FLAGS)}")
            flags[flag] = value
        return " " if match[1] or match[2] else match[0]

    expression = _FLAG.sub(take, text).strip()
    try:
        ast.parse(expression or "0", mode="eval")
    except (SyntaxError, ValueError):
        raise UsageError(f"%ddp compare takes a Python expression, not {expression!r}.") from None
    return CompareOptions(expression, flags, *(_tolerance(flags, flag) for flag in _FLAGS[2:]))


def _tolerance(flags: dict[str, str], flag: str) -> float:
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?", text := flags.get(flag, "0")):
        raise UsageError(f"{flag} of %ddp compare takes a number from 0 up, not {text!r}.")
    return float(text)


async def prepare_compare(context: Context, command: Command) -> Run:
    options = parse_options(command.text)

    async def run() -> None:
        cluster, token = context.session.cluster, uuid.uuid4().hex
        request = Fingerprint(token, options.expression, "--grads" in options.flags)
        try:
            replies = await asyncio.gather(*(m.ask(request, Leaves) for m in cluster.members))
            leaves = with_unequal_classes(
                {r: one for r, one in enumerate(replies) if not one.error}
            )
            errors = {rank: reply.error for rank, reply in enumerate(replies) if reply.error}
            if not leaves:
                raise UsageError(
                    f"No rank could compare {options.expression or 'anything'}: {errors[0]}"
                )
            gaps = await _measure(cluster, list(find_suspects(leaves)), options)
        except asyncio.CancelledError:
            for member in cluster.members:
                member.post(Halt(token))
            raise
        finally:
            for member in cluster.members:
                member.post(Release())
        result = report(options.expression, leaves, errors, gaps)
        if "--assert" in options.flags and not result.holds:
            raise RanksDiffer(result.bundle["text/plain"])
        context.publisher.show(result.bundle)

    return run


async def _measure(
    cluster: Cluster, suspects: list[Suspect], options: CompareOptions
) -> list[tuple[Suspect, Gap | None]]:
    by_source: dict[tuple[str, int], list[Suspect]] = {}
    gaps = {suspect: Gap() for suspect in suspects if suspect.measurable}
    for suspect in gaps:
        by_source.setdefault((suspect.path, suspect.majority[0]), []).append(suspect)
    for (path, source), group in by_source.items():
        for index in range(group[0].leaf.pieces if group[0].leaf else 0):
            piece = Piece(path, index, options.rtol, options.atol)
            reply = await asyncio.shield(cluster.members[source].post(piece))
            cluster.members[source].result(reply, NoneType)
            asking = (cluster.members[s.ranks[0]].ask(piece, Gap, *reply["buffers"]) for s in group)
            for suspect, gap in zip(group, await asyncio.gather(*asking), strict=True):
                gaps[suspect] = Gap(
                    max(gap.largest, gaps[suspect].largest), gap.close and gaps[suspect].close
                )
    return [(suspect, gaps.get(suspect)) for suspect in suspects]
