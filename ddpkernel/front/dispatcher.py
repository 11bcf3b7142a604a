"""The kernel's behaviour, apart from the wire: runs one request at a time, and keeps what lasts."""

import contextlib
import traceback
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ddpkernel.cluster.services import Services
from ddpkernel.compat.features import AWAITING_WIDGETS
from ddpkernel.config import Settings
from ddpkernel.front.cell.execution import Execution, Result
from ddpkernel.front.cell.rank_requests import Request
from ddpkernel.front.comms import Comms
from ddpkernel.front.completion import History
from ddpkernel.front.context import Context
from ddpkernel.front.publish.publisher import Publisher
from ddpkernel.front.saves.saves import Saves
from ddpkernel.front.session.debugging import Debugging
from ddpkernel.front.session.session import Session
from ddpkernel.output.units import Message
from ddpkernel.protocol.errors import UsageError
from ddpkernel.protocol.events import Prompt, Relay, Warned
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
        self.sources, self.history = Sources(), History()
        self._publisher = Publisher(self._send, self._from_rank)
        self.session = Session(services, flags, self._publisher)
        self.debugging = Debugging(self.session, self._publisher, ask)
        self._saves = Saves(self.session)
        self.comms = Comms(lambda: self.session.cluster.members, publish)
        self._execution: Execution | None = None
        self._told_of_widgets = False
        self.awaiting = False  # the running cell may be waiting for a widget
        self.about_last_cell: dict[str, Any] = {}  # for `ddpkernel run`
        self._last_result: str | None = None
        self._pending_error: Error | None = None

    def interrupt(self) -> None:
        if self._execution:
            self._execution.interrupt()

    async def execute(self, request: Request) -> Result:
        self._last_result, self.awaiting = None, "await " in request.code
        self._saves.notebook.note_cell(request.cell_id)
        if self._pending_error and not request.silent:
            pending, self._pending_error = self._pending_error, None
            lines = ["Before this cell, which was not run:", *pending.traceback]
            result = Result(pending._replace(traceback=lines))
        else:
            result = await self._serve(request, Execution.run, aside=request.silent)
        self.awaiting = False
        self.about_last_cell = {
            "world_size": len(self.session.cluster.members),
            "ranks": sorted(result.ranks),
            "warnings": self._publisher.warnings.of_cell(request.count),
        }
        if request.store_history:
            self.history.add(request.count, request.code, self._last_result)
        if result.error:
            self._send(Message("error", result.error._asdict()), request.parent)
        return result

    def tell_running_cell(self, relay: Relay) -> None:
        members = self.comms.recipients(relay)
        for member in members:
            member.tell(relay)
        if not (AWAITING_WIDGETS.available() or self._told_of_widgets):
            self._told_of_widgets = True
            for member in members:
                self._publisher.add(member.rank, [Warned("UserWarning", AWAITING_WIDGETS.sentence)])

    async def handle_comm(self, relay: Relay, count: int) -> None:
        members = self.comms.recipients(relay)
        if members and not self.session.cluster.dead():  # a death is for the next cell to report
            ranks = tuple(sorted(member.rank for member in members))
            request = Request("", count, parent=relay.parent)
            result = await self._serve(request, lambda run: run.run_comm(relay, ranks), aside=True)
            if result.error:
                self._send(Message("error", result.error._asdict()), relay.parent)

    async def _serve(
        self, request: Request, work: Callable[[Execution], Awaitable[Result]], aside: bool
    ) -> Result:
        try:
            settings = self.session.settings()
        except UsageError:
            settings = Settings()  # the cell will report it, unless it overrides the setting
        with self._publisher.aside() if aside else contextlib.nullcontext():
            self._publisher.open(request.parent, request.count, settings, request.store_history)
            context = Context(
                self.session,
                self._publisher,
                self.sources,
                self.debugging,
                self._saves,
                request.count,
                request.allow_stdin,
            )
            self._execution = Execution(request, context)
            try:
                try:
                    result = await work(self._execution)
                finally:
                    self._execution = None
                    self.session.cluster_choice.forget_candidate()
                    await self._publisher.close()
            except Exception as error:  # a bug of ours must still end the cell
                lines = ["This is a fault in ddpkernel.", *traceback.format_exc().splitlines()]
                return Result(Error(type(error).__name__, str(error), lines))
        if aside and result.replaced:
            self._pending_error = result.error
        return result

    def _send(self, message: Message, parent: Any) -> None:
        if message.type == "execute_result":
            self._last_result = message.content["data"].get("text/plain")
        self._publish(Relay(message.type, message.content, parent=parent or {}))

    def _from_rank(self, rank: int, event: Relay | Prompt) -> None:
        if isinstance(event, Prompt):
            self.debugging.prompt(rank, event)
        else:
            self.comms.from_rank(rank, event)
