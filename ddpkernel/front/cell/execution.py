"""Runs one cell: checks all of it, then takes its commands and code in order."""

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from ddpkernel.debug.native import NativeBreakpoint
from ddpkernel.front.cell.advice import Advice
from ddpkernel.front.cell.environment import heed_changes
from ddpkernel.front.cell.progress import CellProgress
from ddpkernel.front.cell.rank_requests import Request, request_for_comm, requests_for
from ddpkernel.front.cell.recording import Recording
from ddpkernel.front.context import Context, Interrupted, Run
from ddpkernel.front.magics import commands, require
from ddpkernel.front.magics.profile import Profiling
from ddpkernel.front.supervise.job import Job
from ddpkernel.front.supervise.repair import regain_hosts
from ddpkernel.front.supervise.supervisor import Supervisor, UserHooks
from ddpkernel.front.syntax import Cell, Code, Command, lone_magic, normalise, parse_cell
from ddpkernel.protocol.continuing import GoOn, Standing
from ddpkernel.protocol.errors import KernelError
from ddpkernel.protocol.events import SUMMARY_STREAM, Relay, Warned
from ddpkernel.protocol.execute import CheckSyntax, Failure
from ddpkernel.protocol.incidents import Incident
from ddpkernel.protocol.journal import Entry
from ddpkernel.protocol.ranksets import Ranks, format_ranks
from ddpkernel.render import continuing as render
from ddpkernel.render.aftermath import about_models, model_errors
from ddpkernel.render.report import Error, culprits, how_it_ended, kernel_error, report

T = TypeVar("T")

_SYNTAX_SECONDS = 10.0
_RESUME = ("resume", "continue")


@dataclass
class Result:
    error: Error | None = None
    ranks: set[int] = field(default_factory=set)  # that ran any of it
    replaced: bool = False  # a rank was, and the user has to be told
    not_run: bool = False  # because of that
    payload: list[dict[str, Any]] = field(default_factory=list)
    user_expressions: dict[str, Any] = field(default_factory=dict)


class Execution:
    def __init__(self, request: Request, context: Context) -> None:
        self._request, self._context = request, context
        self._session, self._publisher = context.session, context.publisher
        self._sources, self._debugging = context.sources, context.debugging
        self._typed = normalise(request.code)
        self._result = Result()
        self._own_cell_id = uuid.uuid4().hex
        self._advice = Advice(self._publisher)
        self._retried = request.is_no_cell
        self._may_retry = self._was_stopped = False
        self._profiling: Profiling | None = None
        self._interrupted = asyncio.Event()
        context.execution = self

    @property
    def _cell_id(self) -> str:
        """Ranks keep what they noted of an earlier cell until its repair is finished."""
        unfinished = self._session.cluster.unfinished
        return unfinished.cell_id if unfinished else self._own_cell_id

    def interrupt(self) -> None:
        self._was_stopped = True
        self._interrupted.set()
        self._session.cluster.changed.set()

    def _take_interrupt(self) -> bool:
        was_set = self._interrupted.is_set()
        self._interrupted.clear()
        return was_set

    async def run(self) -> Result:
        try:
            cell = parse_cell(self._typed, not (self._session.has_torch or self._request.hidden))
            if (magic := lone_magic("\n".join(cell.lines))) in ("%debug", "%tb"):
                await self._aim_at_the_failure(cell, magic)
            if not cell.steps and self._request.user_expressions:
                cell.steps.append(Code(0, len(cell.lines)))
            await self._run_steps(cell)
            await self._retry()
            if self._profiling:
                await self.interruptible(self._profiling.finish())
        except KernelError as error:
            self._result.error = self._result.error or kernel_error(
                type(error).__name__, str(error)
            )
        except Interrupted:
            self._result.error = kernel_error("KeyboardInterrupt", "")
        return self._result

    async def _aim_at_the_failure(self, cell: Cell, magic: str) -> None:
        """Other ranks have an older traceback, or one of being released."""
        # IPython would take a comment for code to debug.
        cell.lines = [magic if lone_magic(line) else line for line in cell.lines]
        if cell.spec is None:
            size = await self.interruptible(self._context.world_size())
            ranks = self._debugging.culprits[: 1 if magic == "%debug" else None]
            cell.spec = format_ranks({rank % size for rank in ranks})

    async def _run_steps(self, cell: Cell) -> None:
        for step in await self.interruptible(self._prepare(cell)):
            await step()
            if self._result.error:
                break

    async def _retry(self) -> None:
        """Goes on by itself after an accident that was none of the code's."""
        failed_at: set[int] = set()
        while (error := self._result.error) and self._may_retry and not self._was_stopped:
            self._may_retry, step = False, self._session.journal.step
            if step in failed_at:
                error.traceback.insert(-1, render.gave_up(step))
            if step in failed_at or len(failed_at) >= (retries := self._session.settings().retries):
                return
            failed_at.add(step)
            cause = f"{error.ename}: {error.evalue}".partition("\n")[0].rstrip(".")
            self._publisher.print(render.retrying(cause, len(failed_at), retries))
            self._result.error, self._result.replaced = None, False
            await self._run_steps(parse_cell("%ddp continue"))

    async def take_up(self, standing: Standing, order: GoOn) -> None:
        """Runs the rest of an earlier cell."""
        own, typed, cell = self._request, self._typed, parse_cell(standing.cell)
        parts = ((at, s) for at, s in enumerate(cell.steps) if isinstance(s, Code))
        at = next(at for at, part in parts if part.stop >= standing.lines[1])
        first, *rest = [Code(*standing.lines), *cell.steps[at + 1 :]]
        earlier = replace(own, code=standing.cell, count=standing.count, store_history=False)
        try:
            self._request, self._typed = replace(earlier, go_on=order), standing.cell
            cell.steps = [first, *rest]
            await self._run_code(cell, Code(*standing.lines))
            self._request, cell.steps = earlier, rest
            if not self._result.error:
                await self._run_steps(cell)
        finally:
            self._request, self._typed = own, typed

    async def run_comm(self, relay: Relay, ranks: Ranks) -> Result:
        # A widget's callbacks may communicate, fail or hang, so they are watched like a cell.
        cluster, token = self._session.cluster, uuid.uuid4().hex
        execute = request_for_comm(self._context, relay, ranks, token, self._cell_id)
        self._publisher.begin(ranks)
        incident = await self.supervise(Job(cluster, token, dict.fromkeys(ranks, execute)), False)
        if incident.failed:
            await self._fail(incident)
        return self._result

    async def _prepare(self, cell: Cell) -> list[Run]:
        """Raises UsageError before anything has run."""
        if self._session.cluster.failure:
            resumes = any(isinstance(s, Command) and s.name in _RESUME for s in cell.steps[:1])
            if self._session.used and not resumes:
                return [self.check_ranks]
            self._session.stop()
        if not self._session.started and cell.steps:
            self._publisher.note("Starting ranks...")
        given = [step for step in cell.steps if isinstance(step, Command)]
        needs = [require.read_needs(c.words) for c in given if c.name == "require"]
        options = dict(item for command in given for item in commands.options_of(command).items())
        # First, or asking for nccl in the same cell would fail where this should skip.
        restarts = any(c.name in ("restart", *_RESUME) and commands.options_of(c) for c in given)
        await require.check_gpus(self._context, needs, options, restarts)
        steps: list[Run] = []
        for step in cell.steps:
            if isinstance(step, Command):
                run, definition = await commands.prepare(step, self._context)
                steps += [self.check_ranks] if definition.needs_ranks else []
                steps.append(partial(self._run_command, run, definition.interruptible))
            else:
                await require.check_ranks(self._context, needs)
                selected = cell.selected(await self._context.world_size())
                needed = () if self._request.hidden else selected
                steps += [partial(self.check_ranks, needed), partial(self._run_code, cell, step)]
        await require.check_ranks(self._context, needs)
        if cell.spec is not None:
            cell.selected(await self._context.world_size())
        if given and (failure := await self._syntax_error(cell)):
            self._result.error = kernel_error(failure.ename, failure.evalue, [*failure.traceback])
            return []
        return steps

    async def _syntax_error(self, cell: Cell) -> Failure | None:
        """Asks a rank, since only its IPython knows what the user's extensions allow."""
        parts = [(step.start, step.stop) for step in cell.steps if isinstance(step, Code)]
        idle = [
            member for member in self._session.cluster.members if not (member.busy or member.death)
        ]
        if not (parts and idle):
            return None
        size = await self._context.world_size()
        sources = dict.fromkeys(cell.source(rank, size) for rank in cell.selected(size))
        request = CheckSyntax(tuple((source, part) for source in sources for part in parts))
        # A restart must work even if the rank has stopped answering.
        with contextlib.suppress(KernelError, asyncio.TimeoutError):
            found = await asyncio.wait_for(idle[0].ask(request, list[Failure]), _SYNTAX_SECONDS)
            return found[0] if found else None
        return None

    async def _run_command(self, run: Run, interruptible: bool) -> None:
        await (self.interruptible(run()) if interruptible else run())
        self._say_notices()

    def _say_notices(self) -> None:
        self._session.say_notices()
        # What runners get must stay the same from run to run.
        if (
            self._session.started
            and (line := self._session.take_summary())
            and self._request.is_from_a_page
        ):
            self._publisher.print(line, SUMMARY_STREAM)

    async def interruptible(self, work: Awaitable[T]) -> T:
        task = asyncio.ensure_future(work)
        interrupted = asyncio.ensure_future(self._interrupted.wait())
        await asyncio.wait([task, interrupted], return_when=asyncio.FIRST_COMPLETED)
        interrupted.cancel()
        if task.done():
            return task.result()
        task.cancel()
        await asyncio.wait([task])
        raise Interrupted

    async def check_ranks(self, needed: Ranks | None = None) -> bool:
        """Starts or reconnects the ranks. If any has died, it fails the cell and returns False."""
        if not self._session.started:
            await self.interruptible(self._session.start({}))
        self._publisher.note("")
        if not self._request.is_no_cell:
            self._say_notices()
        cluster = self._session.cluster
        unreplaced = {member.rank for member in cluster.members if member.unreplaced}
        if not cluster.dead() and unreplaced.intersection(unreplaced if needed is None else needed):
            await self.interruptible(regain_hosts(cluster, self._publisher.note))
        retry = cluster.unfinished and not self._retried
        if cluster.dead() or cluster.healed or retry:
            self._retried = True
            incident = await self.supervise(Job(cluster, uuid.uuid4().hex, {}), keep_going=False)
            incident.before_cell = True
            news = incident.deaths.keys() - unreplaced or (incident.deaths and incident.unreplaced)
            if news or cluster.failure or incident.interrupted:
                await self._fail(incident)
            elif not incident.unrepaired:
                self._warn(about_models(incident))
        if self._session.startup and not self._result.error:
            await self.interruptible(self._session.run_startup())
        return not self._result.error

    def _warn(self, lines: list[str]) -> None:
        # Of what a repair did, where no error says so.
        if lines:
            for member in self._session.cluster.present:
                self._publisher.add(member.rank, [Warned("UserWarning", "\n".join(lines))])
            self._publisher.end()

    async def _run_code(self, cell: Cell, code: Code) -> None:
        cluster, token = self._session.cluster, uuid.uuid4().hex
        selected = cell.selected(len(cluster.members))
        if code.once_per_host:
            selected = tuple(m.rank for m in cluster.members if m.spec.local_rank == 0)
        if self._request.hidden:
            selected = tuple(rank for rank in selected if not cluster.members[rank].unreplaced)
        if cell.profile and not self._profiling:
            self._profiling = Profiling(self._publisher, self._request.count)
            members = [cluster.members[rank] for rank in cell.selected(len(cluster.members))]
            await self.interruptible(self._profiling.start(members))
        self._publisher.begin(selected)
        self._result.ranks.update(selected)
        async with contextlib.AsyncExitStack() as debuggers:
            visual = self._debugging.cell(self._request.code, selected)
            stops = await self.interruptible(debuggers.enter_async_context(visual))
            if cell.gdb_symbol:
                await self._attach_gdb(cell, selected[0], debuggers)
            self._session.used |= not self._request.is_no_cell
            parts = requests_for(
                self._context, self._request, cell, code, selected, token, self._cell_id, stops
            )
            job = Job(cluster, token, parts)
            self._advice.follow(job)
            keep_going = cell.keep_going or self._session.settings().keep_going
            incident = await self._record_and_supervise(job, cell, code, keep_going)
        self._publisher.end()
        self._result.error = self._advice.show()
        results = [job.results[rank] for rank in sorted(job.results)]
        codes = {cluster.members[rank].host: done.exit_code for rank, done in job.results.items()}
        self._session.exit_codes = codes if code.once_per_host else {}
        self._result.payload += next((result.payload for result in results if result.payload), [])
        self._result.user_expressions = results[0].user_expressions if results else {}
        if incident.failed:
            await self._fail(incident)
        if not self._request.is_no_cell:
            await heed_changes(self._context, job.results, incident.failed)
        if incident.failed:
            return
        self._warn(model_errors(incident))
        if incident.interrupted and code != cell.steps[-1]:
            raise Interrupted

    async def _record_and_supervise(
        self, job: Job, cell: Cell, code: Code, keep_going: bool
    ) -> Incident:
        request, size = self._request, len(self._session.cluster.members)
        if request.is_no_cell or code.once_per_host or cell.changes_the_machine:
            return await self.supervise(job, keep_going)
        entry = Entry(request.count, self._typed, size, (code.start, code.stop))
        progress = CellProgress(self._context, request, job, self._count_warnings)
        recording, outcome = Recording(self._context, job, entry, progress), "failed"
        try:
            incident = await self.supervise(job, keep_going)
            outcome = how_it_ended(incident, self._sources)
        finally:
            recording.end()
            progress.end(outcome)
        progress.store()
        await recording.finish(incident)
        return incident

    def _count_warnings(self) -> int:
        return len(self._publisher.warnings.of_cell(self._context.count)) + self._advice.count

    async def _attach_gdb(
        self, cell: Cell, rank: int, debuggers: contextlib.AsyncExitStack
    ) -> None:
        self._publisher.note(f"Attaching gdb to rank {rank}...")
        cluster, show = self._session.cluster, self._publisher.add
        gdb = NativeBreakpoint(cluster, rank, cell.gdb_symbol, cell.gdb_hits, self._sources, show)
        debuggers.push_async_callback(gdb.close)
        await self.interruptible(gdb.arm())
        self._publisher.note("")

    async def supervise(self, job: Job, keep_going: bool = False) -> Incident:
        user = UserHooks(
            note=self._advice.note,
            take_interrupt=self._take_interrupt,
            sources=self._sources,
            attended=self._request.allow_stdin,
            paused=self._debugging.paused,
            release=self._debugging.release,
        )
        return await Supervisor(self._session.cluster, job, user, keep_going).run()

    async def _fail(self, incident: Incident) -> None:
        if incident.needs_resume:
            survivors = len(incident.deaths) < len(self._session.cluster.members)
            with contextlib.suppress(Interrupted, KernelError, OSError):
                offer, goes_on = await self.interruptible(self._context.saves.offer(survivors))
                incident.resume, incident.continue_offer = ("", offer) if goes_on else (offer, "")
                self._may_retry = goes_on and not (incident.interrupted or incident.before_cell)
        if self._session.cluster.failure:
            incident.unrepaired = ""  # nothing is left to repair, and the next cell starts afresh
            self._session.stop()
        self._result.error = report(incident, self._sources)
        self._result.replaced = bool(incident.deaths)
        self._result.not_run = incident.before_cell
        if not self._request.hidden:
            self._debugging.culprits = culprits(incident)
