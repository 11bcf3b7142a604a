"""The Jupyter kernel. It only translates between the wire and the rest of the front."""

import asyncio
import platform
import signal
import traceback
from collections.abc import Coroutine, Sequence
from functools import partial
from typing import Any

from ipykernel import kernel_protocol_version
from ipykernel.kernelbase import Kernel

from ddpkernel import __version__
from ddpkernel.cluster.services import Services
from ddpkernel.config import Settings
from ddpkernel.debug.stacks import describe_stacks
from ddpkernel.front import stdin
from ddpkernel.front.context import Context
from ddpkernel.front.debugging import Debugging
from ddpkernel.front.execution import Execution, Request, Result
from ddpkernel.front.screen import Screen
from ddpkernel.front.session import Session
from ddpkernel.model.errors import UsageError
from ddpkernel.model.events import Prompt, Relay
from ddpkernel.output.units import Message
from ddpkernel.render.report import Error
from ddpkernel.render.sources import Sources


class FrontKernel(Kernel):  # type: ignore[misc]
    implementation = "ddpkernel"
    implementation_version = __version__
    banner = f"ddpkernel {__version__}: cells run on N PyTorch ranks. Try %ddp help."
    language_info = {  # noqa: RUF012
        "name": "python",
        "version": platform.python_version(),
        "mimetype": "text/x-python",
        "codemirror_mode": {"name": "ipython", "version": 3},
        "pygments_lexer": "ipython3",
        "nbconvert_exporter": "python",
        "file_extension": ".py",
    }

    _execution: Execution | None = None

    async def attach(self, services: Services, flags: Sequence[str]) -> None:
        self._loop = asyncio.get_running_loop()
        self._sources = Sources()
        self._screen = Screen(self._publish, self._relay)
        self.ranks = Session(services, flags, self._screen)
        self._debugging = Debugging(self.ranks, self._screen, partial(stdin.ask, self))
        self.current_request: tuple[Any, Any] = (None, None)  # the cell's message, and its sender
        self._execute_sleep = 0.0
        self.control_handlers["ddp_stacks_request"] = self._stacks_request
        self._loop.add_signal_handler(signal.SIGINT, self._interrupt)

    @property
    def kernel_info(self) -> dict[str, Any]:
        return {
            "protocol_version": kernel_protocol_version,
            "implementation": self.implementation,
            "implementation_version": self.implementation_version,
            "language_info": self.language_info,
            "banner": self.banner,
            "help_links": [],
            # No subshells: cells would run side by side, and their collectives pair at random.
            "supported_features": ["debugger"],
            "debugger": True,
        }

    def pre_handler_hook(self) -> None:
        """An interrupt is for the ranks, and must not raise in here."""

    def post_handler_hook(self) -> None:
        pass

    async def interrupt_request(self, stream: Any, ident: Any, parent: Any) -> None:
        self._loop.call_soon_threadsafe(self._interrupt)
        self.session.send(stream, "interrupt_reply", {"status": "ok"}, parent, ident=ident)

    def _interrupt(self) -> None:
        if self._execution:
            self._execution.interrupt()

    async def debug_request(self, stream: Any, ident: Any, parent: Any) -> None:
        response = self._debugging.router.handle(self, parent["content"])
        self._reply_later(response, stream, "debug_reply", parent, ident)

    one_thread = True

    def send_event(self, event: dict[str, Any]) -> None:
        self._publish(Message("debug_event", event), self.current_request[0])

    def _stacks_request(self, stream: Any, ident: Any, parent: Any) -> None:
        async def stacks() -> dict[str, Any]:
            native, all_threads = (
                bool(parent["content"].get(k)) for k in ("native", "all_threads")
            )
            return {
                "text": await describe_stacks(
                    self.ranks.cluster, self._sources, native, all_threads
                )
            }

        self._reply_later(stacks(), stream, "ddp_stacks_reply", parent, ident)

    def _reply_later(
        self, work: Coroutine[Any, Any, Any], stream: Any, kind: str, parent: Any, ident: Any
    ) -> None:
        """Control requests are served one at a time, so waiting here would hold up an interrupt."""

        def send(done: Any) -> None:
            self.session.send(stream, kind, done.result(), parent, ident)

        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        future.add_done_callback(lambda done: stream.io_loop.add_callback(send, done))

    async def do_execute(
        self,
        code: str,
        silent: bool,
        store_history: bool = True,
        user_expressions: dict[str, str] | None = None,
        allow_stdin: bool = False,
        **_: Any,
    ) -> dict[str, Any]:
        count, stored = self.execution_count, store_history and not silent and bool(code.strip())
        if not (silent or stored):
            self.execution_count -= 1  # as in IPython, only history takes a number
        request = Request(code, count + silent, silent, stored, allow_stdin, user_expressions or {})
        result = await self._execute(request)
        reply: dict[str, Any] = {"execution_count": self.execution_count, "payload": result.payload}
        if result.error is None:
            return {**reply, "status": "ok", "user_expressions": result.user_expressions}
        self._publish(Message("error", result.error._asdict()), self.get_parent("shell"))
        return {**reply, "status": "error", "user_expressions": {}, **result.error._asdict()}

    async def _execute(self, request: Request) -> Result:
        try:
            settings = self.ranks.settings()
        except UsageError:
            settings = Settings()  # the cell will report it, unless it overrides the setting
        self.current_request = (self.get_parent("shell"), self._parent_ident["shell"])
        self._screen.open(self.current_request[0], request.count, settings)
        context = Context(self.ranks, self._screen, self._sources, self._debugging)
        self._execution = Execution(request, context)
        try:
            try:
                return await self._execution.run()
            finally:
                self._execution = None
                await self._screen.close()
        except Exception as error:  # a bug of ours must still end the cell
            lines = ["This is a fault in ddpkernel itself.", *traceback.format_exc().splitlines()]
            return Result(Error(type(error).__name__, str(error), lines))

    def _publish(self, message: Message, parent: Any) -> None:
        topic = self._topic(message.type)
        self.session.send(self.iopub_socket, message.type, message.content, parent, topic)

    def _relay(self, rank: int, relay: Relay | Prompt) -> None:
        if isinstance(relay, Prompt):
            self._debugging.prompt(rank, relay)
            return
        self.session.send(
            self.iopub_socket,
            relay.msg_type,
            relay.content,
            self.get_parent("shell"),
            buffers=list(relay.buffers),
            metadata=relay.metadata,
        )

    async def do_shutdown(self, restart: bool) -> dict[str, Any]:
        self.ranks.cluster.services.close()
        return {"status": "ok", "restart": restart}
