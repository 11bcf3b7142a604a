"""Runs a subshell's request: on a thread of each rank, beside any cell that is running."""

import ast
import asyncio
import uuid
from collections.abc import Awaitable, Callable
from functools import partial

from IPython.core.inputtransformer2 import TransformerManager

from ddpkernel.cluster.rank_handle import RankHandle
from ddpkernel.front.cell.execution import Result
from ddpkernel.front.cell.rank_requests import Request
from ddpkernel.front.context import Context, Run
from ddpkernel.front.magics import commands
from ddpkernel.front.supervise.pausing import Pause
from ddpkernel.front.syntax import LOOKING, Cell, Code, Command, normalise, parse_cell
from ddpkernel.protocol.errors import KernelError, RankDied, UsageError
from ddpkernel.protocol.events import Output, Relay
from ddpkernel.protocol.incidents import Incident
from ddpkernel.protocol.ranksets import format_ranks, name_ranks
from ddpkernel.protocol.subshells import RunInSubshell
from ddpkernel.render.labels import agree
from ddpkernel.render.report import cause, kernel_error

# Seconds for the ranks to line up, and then for training to wait. A look must be quick, a change
# must be even, and a call may be either.
_LOOK, _CALL, _CHANGE = (0.25, 1.0), (0.25, 10.0), (5.0, 10.0)
_SLOW_SECONDS = 0.5
_UNEVEN = (
    "The ranks were not held at one optimizer step while this ran. If it changed how they train, "
    "they may now differ: run `%ddp compare` when the cell has ended."
)


class SubshellExecution:
    def __init__(self, request: Request, context: Context) -> None:
        self._request, self._context = request, context
        self._session, self._publisher = context.session, context.publisher
        self._result = Result()
        self._task: asyncio.Future[None] | None = None

    def interrupt(self) -> None:
        if self._task:
            self._task.cancel()

    async def run(self) -> Result:
        return await self._interruptibly(self._run_cell())

    async def run_comm(self, relay: Relay, members: list[RankHandle]) -> Result:
        request = RunInSubshell(uuid.uuid4().hex, parent=relay.parent, message=relay)
        data = relay.content.get("data")
        changes = isinstance(data, dict) and data.get("method") in ("update", "custom")

        async def run() -> None:
            pause = Pause(members if changes else [], *_CHANGE)
            async with pause.holding():
                await self._run_on(members, lambda _: request)
                self._remark("" if pause.held else _UNEVEN)

        return await self._interruptibly(run())

    async def _interruptibly(self, work: Awaitable[None]) -> Result:
        self._task = asyncio.ensure_future(work)
        try:
            await self._task
        except KernelError as error:
            self._result.error = kernel_error(type(error).__name__, str(error))
        except asyncio.CancelledError:
            self._result.error = kernel_error("KeyboardInterrupt", "")
        return self._result

    async def _run_cell(self) -> None:
        cell = parse_cell(normalise(self._request.code))
        if cell.profile or cell.gdb_symbol:
            raise UsageError("A subshell can't profile or attach gdb. Run this in a cell.")
        if not cell.steps and self._request.user_expressions:
            cell.steps.append(Code(0, len(cell.lines)))
        steps = [
            await self._prepare(step)
            if isinstance(step, Command)
            else partial(self._run_code, cell, step)
            for step in cell.steps
        ]
        if not self._session.started and any(isinstance(step, Code) for step in cell.steps):
            await self._session.start({})
        for step in steps:
            await step()
            if self._result.error:
                return

    async def _prepare(self, command: Command) -> Run:
        if command.name in commands.COMMANDS and command.name not in LOOKING:
            raise UsageError(
                f"%ddp {command.name} needs the ranks to itself, so run it in a cell. A subshell "
                f"has %ddp {', '.join(LOOKING)}."
            )
        return (await commands.prepare(command, self._context))[0]

    async def _run_code(self, cell: Cell, code: Code) -> None:
        everyone, token = self._session.cluster.members, uuid.uuid4().hex
        members = [everyone[rank] for rank in cell.selected(len(everyone))]
        if code.once_per_host:
            members = [member for member in everyone if member.spec.local_rank == 0]

        def source(rank: int) -> str:
            lines = cell.source(rank, len(everyone)).split("\n")
            return "\n" * code.start + "\n".join(lines[code.start : code.stop])

        def request_for(rank: int) -> RunInSubshell:
            asked, last = self._request, code == cell.steps[-1]
            shows = last and not asked.silent
            expressions = asked.user_expressions if last else {}
            return RunInSubshell(token, source(rank), asked.count, asked.parent, shows, expressions)

        nodes = [node for text in {source(m.rank) for m in members} for node in _nodes(text)]
        assigns, calls = any(map(_assigns, nodes)), any(map(_calls, nodes))
        seconds = _CHANGE if assigns else _CALL if calls else _LOOK
        pause = Pause([member for member in members if member.reachable], *seconds)
        async with pause.holding():
            answering = pause.answering
            absent = _absence(members, answering)
            if absent and (assigns or not answering):
                others = format_ranks(member.rank for member in answering)
                remedy = f" Under `%%rank {others}` it runs on the others." if answering else ""
                raise UsageError(f"{absent}, so nothing was run.{remedy}")
            if assigns:
                self._session.used = True
            await self._run_on(answering, request_for, members)
            even = pause.held
        self._remark(absent and f"{absent}, so this did not run there.")
        if not even and (assigns or calls):
            self._remark(_UNEVEN)

    async def _run_on(
        self,
        members: list[RankHandle],
        request_for: Callable[[int], RunInSubshell],
        selected: list[RankHandle] | None = None,
    ) -> None:
        def show(rank: int, output: Output) -> None:
            self._publisher.add(rank, [output])

        self._publisher.begin(tuple(member.rank for member in selected or members))
        runs = {
            m.rank: asyncio.ensure_future(
                m.run_in_subshell(request_for(m.rank), partial(show, m.rank))
            )
            for m in members
        }

        def name_stragglers() -> None:
            if 0 < len(slow := [rank for rank in runs if not runs[rank].done()]) < len(runs):
                self._publisher.note(f"Waiting for {name_ranks(slow)}.")

        timer = asyncio.get_running_loop().call_later(_SLOW_SECONDS, name_stragglers)
        try:
            outcomes = await asyncio.gather(*runs.values(), return_exceptions=True)
        finally:
            timer.cancel()
        self._publisher.end()
        failures = {}
        for member, outcome in zip(members, outcomes, strict=True):
            if isinstance(outcome, RankDied):
                raise RankDied(f"rank {member.rank} has died, or was ended by a restart.")
            if isinstance(outcome, BaseException):
                raise outcome
            if outcome.failure:
                failures[member.rank] = outcome.failure
            self._result.payload = self._result.payload or outcome.payload
            self._result.user_expressions = self._result.user_expressions or outcome.reply
        if failures:
            self._result.error = cause(Incident(failures=failures), self._context.sources)

    def _remark(self, text: str) -> None:
        if text:
            self._publisher.print(text, "stderr")


def _absence(members: list[RankHandle], answering: list[RankHandle]) -> str:
    ranks = tuple(member.rank for member in members if member not in answering)
    why = "not answering (dead, starting, or in C code that holds the GIL)"
    return f"{name_ranks(ranks).capitalize()} {agree(ranks, 'is', 'are')} {why}" if ranks else ""


def _nodes(code: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(TransformerManager().transform_cell(code))))
    except (SyntaxError, ValueError, RecursionError):  # the ranks will report it
        return []


def _assigns(node: ast.AST) -> bool:
    return isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Delete)


def _calls(node: ast.AST) -> bool:
    harmless = ("print", "display", "len", "plt")
    return isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[0] not in harmless
