"""Runs a journal's statements again, on new ranks."""

import asyncio
import uuid
from collections.abc import Callable, Sequence
from types import NoneType

from ddpkernel.front.context import Context, Interrupted
from ddpkernel.front.magics.copy import copy_variables, parse_copy
from ddpkernel.front.saves.directory import Save
from ddpkernel.front.supervise.job import Job
from ddpkernel.front.syntax import parse_cell
from ddpkernel.protocol.errors import SaveError, UsageError
from ddpkernel.protocol.execute import Execute
from ddpkernel.protocol.incidents import Incident
from ddpkernel.protocol.journal import Entry
from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.saves import BeginReplay, EndReplay
from ddpkernel.recovery.journal import Journal, Segment, segments
from ddpkernel.render import saves as render
from ddpkernel.render.report import cause


class Replayer:
    def __init__(self, context: Context, say: Callable[[str], None]) -> None:
        self._context, self._session, self._say = context, context.session, say

    async def run(self, entries: Sequence[Entry], save: Save | None) -> set[str]:
        """Returns the paths of the files that it was kept from changing."""
        members, kept = self._session.cluster.members, set[str]()
        self._session.used, self._session.journal = True, Journal()
        begin = BeginReplay(str(save.path), save.manifest) if save else BeginReplay("", None)
        try:
            await self._context.cell.interruptible(
                asyncio.gather(*(m.ask(begin, NoneType) for m in members))
            )
            for entry in entries:
                await self._replay(entry)
                self._session.journal.add(entry)
        finally:
            ends = (member.ask(EndReplay(), list[str]) for member in members if not member.death)
            for paths in await asyncio.gather(*ends, return_exceptions=True):
                kept.update(paths if isinstance(paths, list) else ())
        return kept

    async def _replay(self, entry: Entry) -> None:
        cluster = self._session.cluster
        size = len(cluster.members)
        self._say(render.replay_line(entry, remark(entry, size)))
        if not (ranks := _ranks_of(entry, size)):
            return
        if entry.copy:
            try:
                copying = copy_variables(cluster, parse_copy(list(entry.copy), size), None)
                await self._context.cell.interruptible(copying)
            except UsageError as error:
                self._say(f"    This failed, and was left out: {error}")
        for segment in segments(entry):
            async with self._context.debugging.prompts(ranks):
                incident = await self._context.cell.supervise(
                    job := self._job(entry, segment, ranks)
                )
            self._session.has_torch |= any(done.has_torch for done in job.results.values())
            if incident.interrupted:
                raise Interrupted
            if incident.failed:
                self._failed(entry, segment, incident)

    def _failed(self, entry: Entry, segment: Segment, incident: Incident) -> None:
        error = cause(incident, self._context.sources)
        if not segment.may_fail or incident.deaths or incident.unrepaired:
            raise SaveError(
                "\n".join([f"cell {entry.count} failed in the replay.", *error.traceback])
            )
        line, first = segment.statements[0].position[0], error.evalue.partition("\n")[0][:200]
        self._say(f"    Line {line} failed, and was left out: {error.ename}: {first}")

    def _job(self, entry: Entry, segment: Segment, ranks: Ranks) -> Job:
        context, cluster, token = self._context, self._session.cluster, uuid.uuid4().hex
        cell, file = parse_cell(entry.code), context.debugging.router.files.path(entry.code)
        context.sources.add(file, entry.count, entry.code)
        requests = {
            rank: Execute(
                token=token,
                mark=token,
                typed=entry.code,
                source=cell.source(rank, len(cluster.members)),
                lines=entry.lines,
                file=file,
                count=entry.count,
                groups_named=cluster.groups_named,
                store_history=False,
                show_result=False,
                allow_stdin=context.attended,
                first=False,
                chosen=True,
                ranks=() if len(ranks) == len(cluster.members) else tuple(ranks),
                stops=False,
                replay=segment.replay_on(rank),
            )
            for rank in ranks
        }
        return Job(cluster, token, requests)


def _ranks_of(entry: Entry, size: int) -> Ranks:
    try:
        return (
            parse_copy(list(entry.copy), size).targets
            if entry.copy
            else parse_cell(entry.code).selected(size)
        )
    except UsageError:
        return ()


def remark(entry: Entry, size: int) -> str:
    roles = {segment.role for segment in segments(entry)}
    if not _ranks_of(entry, size):
        return "skipped: it is for ranks that are gone"
    if not (roles or entry.copy):
        return "skipped: it built nothing"
    return "up to its first step" if "training" in roles else ""
