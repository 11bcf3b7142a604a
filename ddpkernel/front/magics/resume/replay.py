"""Brings variables to new ranks: from a save, and by running some statements again."""

import asyncio
import uuid
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import TypeVar

from msgspec.structs import replace

from ddpkernel.front.context import Context, Interrupted
from ddpkernel.front.magics.copy import copy_variables, parse_copy
from ddpkernel.front.magics.resume.plan import Resuming, set_up_of
from ddpkernel.front.saves import messages
from ddpkernel.front.saves.directory import Save
from ddpkernel.front.session.journal import Journal, random_states_for, with_statements
from ddpkernel.front.supervise.job import Job
from ddpkernel.front.syntax import parse_cell
from ddpkernel.protocol.errors import SaveError, UsageError
from ddpkernel.protocol.events import Ran
from ddpkernel.protocol.execute import Execute
from ddpkernel.protocol.journal import Entry, Replay, Statement
from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.requests import Request
from ddpkernel.protocol.saves import BeginReplay, EndReplay, FinishRestore, Restored, RestoreValues
from ddpkernel.render.report import cause

T = TypeVar("T")


class Replayer:
    """Use it with `async with`, during which no rank can change a file."""

    def __init__(self, context: Context, save: Save | None, say: Callable[[str], None]) -> None:
        self._context, self._session, self._save, self._say = context, context.session, save, say
        self._members = context.session.cluster.members
        self.kept_files: set[str] = set()  # that it was kept from changing
        self._announced: Entry | None = None

    async def __aenter__(self) -> "Replayer":
        self._session.used, self._session.journal = True, Journal()
        save = self._save
        begin = BeginReplay(str(save.path), save.manifest) if save else BeginReplay("", None)
        try:
            await self._ask_each(lambda _: begin, NoneType)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        ends = (member.ask(EndReplay(), list[str]) for member in self._members if not member.death)
        for paths in await asyncio.gather(*ends, return_exceptions=True):
            self.kept_files.update(paths if isinstance(paths, list) else ())

    async def _ask_each(self, request: Callable[[int], Request], kind: type[T]) -> list[T]:
        asking = (member.ask(request(member.rank), kind) for member in self._members)
        return await self._context.execution.interruptible(asyncio.gather(*asking))

    async def restore(self, resuming: Resuming) -> dict[int, Restored]:
        steps, token, loaded = resuming.steps(), uuid.uuid4().hex, False

        for entry in resuming.entries:
            self._note_source(entry)

        async def load_values() -> bool:
            await self._ask_each(lambda r: RestoreValues(token, resuming.withheld(r)), NoneType)
            return True

        for by_rank in steps:
            entry, statement, *_ = next(iter(by_rank.values()))
            if statement.role != "library":
                self._announce(entry, statement)
            if not loaded and (statement.role != "library" or resuming.reads_values(by_rank)):
                loaded = await load_values()
            replays = {
                rank: Replay(
                    statement.position,
                    statement.role,
                    random_states_for(statement, rank, entry.world_size),
                    step.saved if loaded else (),
                    step.sized,
                )
                for rank, step in by_rank.items()
            }
            await self._run(entry, statement, replays, may_fail=not resuming.is_essential(by_rank))
        loaded = loaded or await load_values()
        done = await self._ask_each(lambda r: FinishRestore(token, resuming.remade(r)), Restored)
        self._session.journal.entries = list(resuming.entries)
        return dict(enumerate(done))

    async def set_up_again(self, entries: Sequence[Entry]) -> None:
        """Where there is no save, or one of format 1."""
        size, skipped = len(self._members), False
        for entry in entries:
            ran: dict[int, list[Ran]] = {}
            if entry.copy:
                await self._copy(entry)
            for statement, why_not in set_up_of(entry, has_facts=self._save is None):
                if why_not:
                    self._say(f"{messages.replay_line(entry, statement)}  (left out: it {why_not})")
                    skipped = True
                    continue
                self._announce(entry, statement)
                replays = {
                    rank: Replay(
                        statement.position,
                        statement.role,
                        random_states_for(statement, rank, entry.world_size),
                    )
                    for rank in range(size)
                }
                may_fail = skipped or statement.role in ("derived", "training")
                for rank, notes in (await self._run(entry, statement, replays, may_fail)).items():
                    ran.setdefault(rank, []).extend(notes)
            self._session.journal.add(with_statements(replace(entry, world_size=size), ran, ()))

    def _announce(self, entry: Entry, statement: Statement) -> None:
        if entry is not self._announced or statement.role == "training":
            self._announced = entry
            self._say(messages.replay_line(entry, statement))

    async def _copy(self, entry: Entry) -> None:
        self._say(f"[{entry.count}] %ddp copy {' '.join(entry.copy)}")
        try:
            copy = parse_copy(list(entry.copy), len(self._members))
            await self._context.execution.interruptible(
                copy_variables(self._session.cluster, copy, None)
            )
        except UsageError as error:
            self._say(f"    This failed, and was left out: {error}")

    async def _run(
        self, entry: Entry, statement: Statement, replays: Mapping[int, Replay], may_fail: bool
    ) -> Mapping[int, list[Ran]]:
        ranks = tuple(rank for rank in _ranks_of(entry, len(self._members)) if rank in replays)
        if not ranks:
            return {}
        async with self._context.debugging.prompts(ranks):
            job = self._job(entry, {rank: replays[rank] for rank in ranks})
            incident = await self._context.execution.supervise(job)
        self._session.has_torch |= any(done.has_torch for done in job.results.values())
        if incident.interrupted:
            raise Interrupted
        if not incident.failed:
            return job.statements
        error = cause(incident, self._context.sources)
        if not may_fail or incident.deaths or incident.unrepaired:
            failed = f"cell {entry.count} failed in the replay."
            raise SaveError("\n".join([failed, *error.traceback]))
        first = error.evalue.partition("\n")[0][:200]
        self._say(f"{messages.replay_line(entry, statement)}  (failed: {error.ename}: {first})")
        return {}

    def _note_source(self, entry: Entry) -> str:
        """Returns the cell's file."""
        file = self._context.debugging.router.files.path(entry.code)
        self._context.sources.add(file, entry.count, entry.code)
        return file

    def _job(self, entry: Entry, replays: Mapping[int, Replay]) -> Job:
        context, cluster, token = self._context, self._session.cluster, uuid.uuid4().hex
        cell, file = parse_cell(entry.code), self._note_source(entry)
        is_format_1 = self._save is not None and self._save.manifest.version == 1
        requests = {
            rank: Execute(
                token=token,
                cell_id=token,
                typed=entry.code,
                source=cell.source(rank, len(cluster.members)),
                lines=entry.lines,
                file=file,
                count=entry.count,
                groups_named=cluster.groups_named,
                store_history=False,
                show_result=False,
                allow_stdin=context.attended and is_format_1,  # which holds no answers
                first=False,
                chosen=True,
                ranks=() if len(replays) == len(cluster.members) else tuple(replays),
                stops=False,
                replay=replay,
            )
            for rank, replay in replays.items()
        }
        return Job(cluster, token, requests)


def _ranks_of(entry: Entry, size: int) -> Ranks:
    try:
        return parse_cell(entry.code).selected(size)
    except UsageError:  # it is for ranks that are gone
        return ()
