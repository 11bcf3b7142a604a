"""Runs one cell: checks all of it, then takes its commands and code in order."""

import asyncio
import os
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ipykernel.compiler import get_tmp_hash_seed, murmur2_x86

from ddpkernel.front import commands
from ddpkernel.front.job import Job
from ddpkernel.front.screen import Screen
from ddpkernel.front.session import Session
from ddpkernel.front.supervisor import Audience, Supervisor
from ddpkernel.front.syntax import Cell, Code, Command, normalise, parse_cell
from ddpkernel.model.errors import KernelError
from ddpkernel.model.incidents import Incident
from ddpkernel.model.requests import Execute
from ddpkernel.render.report import Error, kernel_error, report
from ddpkernel.render.sources import Sources

T = TypeVar("T")


class Interrupted(Exception):
    """While the kernel itself was at work, and no rank was running the user's code."""


@dataclass
class Request:
    code: str
    count: int
    silent: bool = False
    store_history: bool = True
    allow_stdin: bool = False
    user_expressions: dict[str, str] = field(default_factory=dict)


@dataclass
class Result:
    error: Error | None = None
    payload: list[dict[str, Any]] = field(default_factory=list)
    user_expressions: dict[str, Any] = field(default_factory=dict)


class Execution:
    def __init__(
        self, request: Request, session: Session, screen: Screen, sources: Sources
    ) -> None:
        self._request, self._session, self._screen = request, session, screen
        self._sources = sources
        self._typed = normalise(request.code)
        self._result = Result()
        self._interrupted = asyncio.Event()

    def interrupt(self) -> None:
        self._interrupted.set()
        self._session.cluster.changed.set()

    def _take_interrupt(self) -> bool:
        was_set = self._interrupted.is_set()
        self._interrupted.clear()
        return was_set

    async def run(self) -> Result:
        try:
            cell = parse_cell(self._typed)
            if not cell.steps and self._request.user_expressions:
                cell.steps.append(Code(0, len(cell.lines)))
            for step in await self._interruptible(self._prepare(cell)):
                await step()
                if self._result.error:
                    break
        except KernelError as error:
            self._result.error = kernel_error(type(error).__name__, str(error))
        except Interrupted:
            self._result.error = kernel_error("KeyboardInterrupt", "")
        return self._result

    async def _prepare(self, cell: Cell) -> list[Callable[[], Awaitable[None]]]:
        """Raises UsageError before anything has run."""
        if self._session.cluster.failure and not self._session.used:
            self._session.stop()
        context = commands.Context(self._session, self._screen, {})
        steps: list[Callable[[], Awaitable[None]]] = []
        if self._session.cluster.failure and self._session.used:
            return [self._check_ranks]
        if not self._session.started and cell.steps:
            self._screen.note("Starting ranks...")
        for step in cell.steps:
            if isinstance(step, Command):
                run, needs_ranks = await commands.prepare(step, context)
                steps += [self._check_ranks] if needs_ranks else []
                steps.append(lambda run=run: self._interruptible(run()))  # type: ignore[misc]
            else:
                cell.selected(await context.world_size())
                steps += [self._check_ranks, lambda step=step: self._run_code(cell, step)]  # type: ignore[misc]
        if cell.spec != "all" and not any(isinstance(step, Code) for step in cell.steps):
            cell.selected(await context.world_size())
        return steps

    async def _interruptible(self, work: Awaitable[T]) -> T:
        task = asyncio.ensure_future(work)
        interrupted = asyncio.ensure_future(self._interrupted.wait())
        await asyncio.wait([task, interrupted], return_when=asyncio.FIRST_COMPLETED)
        interrupted.cancel()
        if task.done():
            return task.result()
        task.cancel()
        await asyncio.wait([task])
        raise Interrupted

    async def _check_ranks(self) -> None:
        """Starts the ranks if need be, and owns up to any that died since the last cell."""
        if not self._session.started:
            await self._interruptible(self._session.start({}))
        self._screen.note("")
        cluster = self._session.cluster
        if cluster.dead():
            incident = await self._supervise(Job(cluster, uuid.uuid4().hex, {}), keep_going=False)
            incident.before_cell = True
            self._fail(incident)

    async def _run_code(self, cell: Cell, code: Code) -> None:
        request, cluster = self._request, self._session.cluster
        settings, size = self._session.settings(), len(cluster.members)
        selected, token = cell.selected(size), uuid.uuid4().hex
        name = f"{murmur2_x86(request.code, get_tmp_hash_seed())}.py"
        file = os.path.join(cluster.services.directory, "cells", name)
        self._sources.add(file, request.count, self._typed)
        last_code = code == [step for step in cell.steps if isinstance(step, Code)][-1]
        groups_named = cluster.groups_named
        requests = {
            rank: Execute(
                token=token,
                typed=self._typed,
                source=cell.source(rank, size),
                lines=code,
                file=file,
                count=request.count,
                groups_named=groups_named,
                silent=request.silent,
                store_history=request.store_history and last_code,
                show_result=code == cell.steps[-1],
                check=settings.check,
                allow_stdin=request.allow_stdin,
                user_expressions=request.user_expressions if last_code else {},
            )
            for rank in selected
        }
        self._session.used |= not request.silent
        self._screen.begin(selected)
        job = Job(cluster, token, requests)
        incident = await self._supervise(job, settings.keep_going or "keep-going" in cell.options)
        self._screen.end()
        results = [job.results[rank] for rank in sorted(job.results)]
        self._result.payload += next((result.payload for result in results if result.payload), [])
        self._result.user_expressions = results[0].user_expressions if results else {}
        if incident.failed:
            self._fail(incident)
        elif incident.interrupted and code != cell.steps[-1]:
            raise Interrupted

    async def _supervise(self, job: Job, keep_going: bool) -> Incident:
        attended = self._request.allow_stdin
        audience = Audience(self._screen.note, self._take_interrupt, self._sources, attended)
        return await Supervisor(self._session.cluster, job, audience, keep_going).run()

    def _fail(self, incident: Incident) -> None:
        if self._session.cluster.failure:
            incident.unrepaired = ""  # nothing is left to repair, and the next cell starts afresh
            self._session.stop()
        self._result.error = report(incident, self._sources)
