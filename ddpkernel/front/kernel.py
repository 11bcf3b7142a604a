"""The Jupyter kernel. It only translates between the wire and the rest of the front."""

import asyncio
import platform
import signal
import traceback
from collections.abc import Sequence
from typing import Any

from ipykernel import kernel_protocol_version
from ipykernel.kernelbase import Kernel

from ddpkernel import __version__
from ddpkernel.cluster.services import Services
from ddpkernel.config import Settings
from ddpkernel.front.execution import Execution, Request, Result
from ddpkernel.front.screen import Screen
from ddpkernel.front.session import Session
from ddpkernel.model.errors import UsageError
from ddpkernel.model.events import Relay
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
        self._execute_sleep = 0.0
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
            "supported_features": [],
        }

    def pre_handler_hook(self) -> None:
        """An interrupt is for the ranks, and must not raise in here."""

    def post_handler_hook(self) -> None:
        pass

    async def interrupt_request(self, stream: Any, ident: Any, parent: Any) -> None:
        self._loop.call_soon_threadsafe(self._interrupt)
        assert self.session is not None
        self.session.send(stream, "interrupt_reply", {"status": "ok"}, parent, ident=ident)

    def _interrupt(self) -> None:
        if self._execution:
            self._execution.interrupt()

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
        self._screen.open(self.get_parent("shell"), request.count, settings)
        self._execution = Execution(request, self.ranks, self._screen, self._sources)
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
        assert self.session is not None
        topic = self._topic(message.type)
        self.session.send(self.iopub_socket, message.type, message.content, parent, topic)

    def _relay(self, rank: int, relay: Relay) -> None:
        assert self.session is not None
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
