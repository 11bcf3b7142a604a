"""Completion, inspection and history."""

import asyncio
import contextlib
import fnmatch
import re
import uuid
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager

from ddpkernel import config
from ddpkernel.front.magics.commands import COMMANDS
from ddpkernel.front.session.session import Session
from ddpkernel.front.syntax import HEADER_FLAGS, LINE_SPEC, normalise, parse_cell
from ddpkernel.protocol.errors import KernelError
from ddpkernel.protocol.events import Relay
from ddpkernel.protocol.help import HELP
from ddpkernel.protocol.launches import LAUNCHERS
from ddpkernel.protocol.ranksets import parse_ranks
from ddpkernel.protocol.subshells import RunInSubshell

_PATIENCE_SECONDS, _BUSY_SECONDS = 30, 10
_OUR_LINES = re.compile(r"^[ \t]*(%%rank|%%?ddp(?! +compare))\s.*$", re.MULTILINE)
_RANK_PREFIX = re.compile(rf"%rank +{LINE_SPEC.pattern}", re.IGNORECASE)
# Of a line: what follows it there is Python.
_OUR_PART = re.compile(r"(?m)^[ \t]*(%rank\b( +[-:,0-9]+)?|%ddp +compare|%%rank\b.*|%%?ddp\b.*)")

Json = dict[str, Any]


async def complete(session: Session, code: str, cursor: int) -> Json:
    line = code[:cursor].rpartition("\n")[2].lstrip()
    *before, word = line.split(" ")
    choices = _our_words([word for word in before if word])
    if choices is None and (reply := await ask(session, "complete_request", code, cursor)):
        return reply
    matches = [choice for choice in choices or () if choice.startswith(word)]
    span = {"cursor_start": cursor - len(word), "cursor_end": cursor}
    return {"status": "ok", "matches": matches, "metadata": {}, **span}


def _our_words(before: list[str]) -> list[str] | None:
    if before[:1] == ["%%rank"]:
        return list(HEADER_FLAGS) if before[1:] else ["all"]
    if before == ["%%ddp"]:
        return ["profile"]
    if before[:1] != ["%ddp"] or before[1:2] == ["compare"]:
        return None
    if len(before) == 1:
        return list(COMMANDS)
    if before[1] in ("start", "restart", "resume"):
        values = {
            "--backend": ["auto", "nccl", "gloo"],
            "--start-method": ["fork", "spawn"],
            "--launcher": list(LAUNCHERS),
        }
        return values.get(before[-1], [*config.FLAGS, *["--dry-run"] * (before[1] == "resume")])
    usage = COMMANDS[before[1]].usage if before[1] in COMMANDS else ""
    return re.findall(r"--[a-z-]+|\boff\b", usage)


async def inspect(session: Session, code: str, cursor: int, **more: Any) -> Json:
    if text := _our_help(code, cursor):
        return {"status": "ok", "found": True, "data": {"text/plain": text}, "metadata": {}}
    reply = await ask(session, "inspect_request", code, cursor, **more)
    return reply or {"status": "ok", "found": False, "data": {}, "metadata": {}}


def _our_help(code: str, cursor: int) -> str:
    for match in _OUR_PART.finditer(code):
        if match.start() <= cursor <= match.end():
            magic, name, *_ = [*match[0].split(), ""]
            if magic.endswith("rank") or name not in COMMANDS:
                return HELP[magic.lstrip("%")]
            return f"%ddp {name} {COMMANDS[name].usage}\n\n{COMMANDS[name].about}."
    return ""


async def ask(session: Session, kind: str, code: str, cursor: int, **more: Any) -> Json | None:
    """Asks the first rank that would run the code at the cursor."""
    with contextlib.suppress(KernelError, asyncio.TimeoutError):
        if not session.started:
            if not session.may_start_unasked:
                return None
            await session.start({})
        members = session.cluster.members
        member = members[_first_rank(code, cursor, len(members))]
        content = {"code": _without_ours(code, cursor), "cursor_pos": cursor, **more}
        if member.busy:
            request = RunInSubshell(uuid.uuid4().hex, message=Relay(kind, content))
            return (
                await asyncio.wait_for(member.run_in_subshell(request), _BUSY_SECONDS)
            ).reply or None
        reply = await asyncio.wait_for(
            asyncio.shield(member.request("mux", kind, content)), _PATIENCE_SECONDS
        )
        return dict(reply["content"])
    return None


def _first_rank(code: str, cursor: int, world_size: int) -> int:
    with contextlib.suppress(KernelError):  # the cell is only half typed
        if prefix := _RANK_PREFIX.match(code[:cursor].rpartition("\n")[2].lstrip()):
            return parse_ranks(prefix[1], world_size)[0]
        ours = "\n".join(match[0] for match in _OUR_LINES.finditer(normalise(code)))
        return parse_cell(ours).selected(world_size)[0]
    return 0


def _without_ours(code: str, cursor: int) -> str:
    """The code with our magics blanked, so that every position stays where it is."""

    def blank(match: re.Match[str]) -> str:
        return match[0] if match.start() <= cursor < match.end() else re.sub(".", " ", match[0])

    return re.sub("%ddp +compare ", blank, _RANK_PREFIX.sub(blank, _OUR_LINES.sub(blank, code)))


def is_complete(code: str) -> Json:
    status, indent = TransformerManager().check_complete(code)
    return {"status": status, **({"indent": " " * indent} if status == "incomplete" else {})}


class History:
    """Kept here, because each rank knows only the cells that it ran."""

    def __init__(self) -> None:
        self._cells: list[tuple[int, str]] = []
        self._results: dict[int, str] = {}

    def add(self, count: int, code: str, result: str | None) -> None:
        self._cells.append((count, code))
        if result is not None:
            self._results[count] = result

    def find(self, hist_access_type: str, output: bool, **query: Any) -> list[Any]:
        cells = self._cells
        if hist_access_type == "range":
            start, stop = query.get("start") or 1, query.get("stop") or float("inf")
            cells = [
                cell
                for cell in cells
                if start <= cell[0] < stop and query.get("session") in (None, 0, 1)
            ]
        elif hist_access_type == "search":
            cells = [
                cell for cell in cells if fnmatch.fnmatchcase(cell[1], query.get("pattern") or "*")
            ]
            if query.get("unique"):
                cells = sorted({code: (count, code) for count, code in cells}.values())
        if hist_access_type != "range" and query.get("n") is not None:
            cells = cells[max(len(cells) - query["n"], 0) :]
        return [(1, n, (code, self._results.get(n)) if output else code) for n, code in cells]
