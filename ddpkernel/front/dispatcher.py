"""The kernel's behaviour, apart from the wire: runs requests, and keeps what lasts."""

import asyncio
import contextlib
import os
import traceback
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ddpkernel.cluster.services import Services
from ddpkernel.config import Settings
from ddpkernel.front.cell.execution import Execution, Result
from ddpkernel.front.cell.rank_requests import Request
from ddpkernel.front.cell.subshell_request import SubshellExecution
from ddpkernel.front.comms import Comms
from ddpkernel.front.completion import History
from ddpkernel.front.context import Context
from ddpkernel.front.magics.status import status_bundle
from ddpkernel.front.publish.publisher import Publisher
from ddpkernel.front.publish.recent import RecentCells
from ddpkernel.front.saves import loads_in_loops
from ddpkernel.front.saves.saves import Saves
from ddpkernel.front.session.debugging import Debugging
from ddpkernel.front.session.session import Session
from ddpkernel.front.syntax import only_looks
from ddpkernel.output.units import Message
from ddpkernel.protocol.errors import UsageError
from ddpkernel.protocol.events import SUMMARY_STREAM, Prompt, Relay
from ddpkernel.render.report import Error
from ddpkernel.render.sources import Sources


class Dispatcher:
    def __init__(
        self,
        services: Services,
        flags: Sequence[str],
        publish: Callable[[Relay], None],
        ask: Callable[[str, bool], Awaitable[str]],
    ) -> None:
        self._publish = publish
        self.sources, self.history, self.recent = Sources(), History(), RecentCells()
        self._publisher = Publisher(self._send, self._from_rank)
        self.session = Session(services, flags, self._publisher)
        self.debugging = Debugging(self.session, self._publisher, ask)
        self._saves = Saves(self.session)
        self.comms = Comms(lambda: self.session.cluster.members, publish)
        self._execution: Execution | None = None
        self._subshell_requests: set[SubshellExecution] = set()
        self.running = False  # the main shell is serving an execute_request
        self._began = False  # the user has run a cell
        self._answered = False  # the last hidden request has had output
        self.about_last_cell: dict[str, Any] = {}  # for `ddpkernel run`
        self._last_result: str | None = None
        self._pending_error: Error | None = None

    def interrupt(self) -> None:
        """Subshells get it only when no cell does."""
        for execution in [self._execution] if self._execution else self._subshell_requests:
            execution.interrupt()

    async def execute(self, request: Request) -> Result:
        self._last_result = None
        self._saves.catalogue.notebook.note_cell(request.cell_id)
        self._began |= not request.is_no_cell
        self.running = True
        if request.hidden:
            result = await self._execute_hidden(request)
        elif self._pending_error and not request.silent:
            pending, self._pending_error = self._pending_error, None
            lines = ["Before this cell, which was not run:", *pending.traceback]
            result = Result(pending._replace(traceback=lines))
        else:
            result = await self._serve(request, Execution.run, off_the_page=request.silent)
        self.running = False
        self.about_last_cell = {
            "world_size": len(self.session.cluster.members),
            "ranks": sorted(result.ranks),
            "warnings": self._publisher.warnings.of_cell(request.count),
        }
        if request.store_history:
            self.history.add(request.count, request.code, self._last_result)
        self._show_error(result, request)
        return result

    async def _execute_hidden(self, request: Request) -> Result:
        result, self._answered = Result(), False
        for _ in range(2):  # the first try may only find a death, which is kept for the next cell
            if self.session.started or self.session.may_start_unasked:
                result = await self._serve(request, Execution.run, off_the_page=True)
            if not result.not_run:
                break
        # Until the first cell, what shows nothing is there for its effect, such as a chdir.
        if not (self._began or self._answered or result.error):
            self.session.add_startup(request.code)
        return result

    async def execute_in_subshell(self, request: Request) -> Result:
        return await self._serve_in_subshell(request, SubshellExecution.run)

    async def handle_comm_in_subshell(self, relay: Relay) -> None:
        if members := self.comms.recipients(relay):
            request = Request("", 0, parent=relay.parent)
            await self._serve_in_subshell(request, lambda run: run.run_comm(relay, members))

    async def _serve_in_subshell(
        self, request: Request, work: Callable[[SubshellExecution], Awaitable[Result]]
    ) -> Result:
        publisher = Publisher(self._send_now, self._from_rank, self._publisher.warnings)
        self._open(publisher, request)
        publisher.logs_warnings = False  # it has no cell's number
        execution = SubshellExecution(request, self._context(request, publisher))
        self._subshell_requests.add(execution)
        result = await self._see_through(work(execution), publisher)
        self._subshell_requests.remove(execution)
        self._show_error(result, request)
        return result

    async def handle_comm(self, relay: Relay, count: int) -> None:
        members = self.comms.recipients(relay)
        if members and not self.session.cluster.dead():  # a death is for the next cell to report
            ranks = tuple(sorted(member.rank for member in members))
            request = Request("", count, parent=relay.parent)
            result = await self._serve(
                request, lambda run: run.run_comm(relay, ranks), off_the_page=True
            )
            self._show_error(result, request)

    async def _serve(
        self, request: Request, work: Callable[[Execution], Awaitable[Result]], off_the_page: bool
    ) -> Result:
        publisher = self._publisher
        if request.hidden:  # its output bypasses publishers, and threads' stays with the last cell
            publisher = Publisher(lambda *_: None, self._from_rank)
        with publisher.off_the_page() if off_the_page else contextlib.nullcontext():
            self._open(publisher, request)
            is_kept = not off_the_page and self._begin_a_record(request)
            self._execution = Execution(request, self._context(request, publisher))
            result = await self._see_through(work(self._execution), publisher)
            if is_kept:
                self.recent.end(result.error)
            self._execution = None
            self.session.cluster_choice.forget_candidate()
        if off_the_page and result.replaced and (error := result.error):
            earlier = self._pending_error.traceback if self._pending_error else []
            self._pending_error = error._replace(traceback=earlier + error.traceback)
        return result

    def _open(self, publisher: Publisher, request: Request) -> None:
        in_place = bool(request.cell_id)  # only pages name their cells
        publisher.open(
            request.parent, request.count, self._settings(), request.store_history, in_place
        )

    def _begin_a_record(self, request: Request) -> bool:
        if not request.code.strip() or only_looks(request.code):
            return False
        client = str(request.parent.get("session"))
        if (news := self.recent.take_news(client)) and request.allow_stdin:
            self._publisher.print(news, SUMMARY_STREAM)
        self.recent.begin(request.count, request.code, client, self._publisher.cell)
        return True

    async def status_text(self) -> str:
        of = f" of {name}.ipynb" if (name := self._saves.catalogue.notebook.name) else ""
        cells = f"The kernel{of} has pid {os.getpid()}.\n{self.recent.outcomes()}".strip()
        if not self.session.started:
            return f"{cells}\nNo ranks are running.".strip()
        bundle = await status_bundle(self.session.cluster, self.sources, False, cells)
        return str(bundle["text/plain"])

    async def _see_through(self, work: Awaitable[Result], publisher: Publisher) -> Result:
        try:
            try:
                return await work
            finally:
                self.comms.flush()
                await publisher.close()
        except Exception as error:  # a bug of ours must still end the cell
            lines = ["This is a fault in ddpkernel.", *traceback.format_exc().splitlines()]
            return Result(Error(type(error).__name__, str(error), lines))

    def _settings(self) -> Settings:
        try:
            return self.session.settings()
        except UsageError:
            return Settings()  # the cell will report it, unless it overrides the setting

    def _context(self, request: Request, publisher: Publisher) -> Context:
        lasting = (self.sources, self.debugging, self._saves, self.recent)
        return Context(self.session, publisher, *lasting, request.count, request.allow_stdin)

    def _show_error(self, result: Result, request: Request) -> None:
        # A widget's message has no place on the page, unless its callback wrote to one.
        if result.error and (
            request.code or not self.comms.show_error(result.error, request.parent)
        ):
            self._send(Message("error", result.error._asdict()), request.parent)

    def _send(self, message: Message, parent: Any) -> None:
        if message.type == "execute_result":
            self._last_result = message.content["data"].get("text/plain")
        self._send_now(message, parent)

    def _send_now(self, message: Message, parent: Any) -> None:
        self._publish(Relay(message.type, message.content, parent=parent or {}))

    def _from_rank(self, rank: int, event: Relay | Prompt) -> None:
        if isinstance(event, Prompt) and event.is_a_load:
            members = self.session.cluster.members
            task = asyncio.ensure_future(
                loads_in_loops.answer(self._saves, members[rank], len(members), event)
            )
            self._saves.in_background.add(task)
            task.add_done_callback(self._saves.in_background.discard)
        elif isinstance(event, Prompt):
            self.debugging.prompt(rank, event)
        elif event.msg_type.startswith("comm_"):
            self.comms.from_rank(rank, event)
        else:  # the output of a hidden request
            self._answered = True
            self._publish(event)
