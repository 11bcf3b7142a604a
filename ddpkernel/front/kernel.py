"""The Jupyter kernel. It only translates between the wire and the rest of the front."""

import asyncio
import platform
import signal
from collections.abc import Coroutine, Sequence
from typing import Any

from ipykernel import kernel_protocol_version
from ipykernel.kernelbase import Kernel

from ddpkernel import __version__
from ddpkernel.cluster.services import Services
from ddpkernel.debug.stacks import describe_stacks
from ddpkernel.front import completion, stdin
from ddpkernel.front.cell.rank_requests import Request
from ddpkernel.front.dispatcher import Dispatcher
from ddpkernel.front.hidden import HiddenRequests
from ddpkernel.front.receipts import Receipts
from ddpkernel.front.subshells import Subshells
from ddpkernel.front.wire import execute_reply, header_of, relay_of
from ddpkernel.protocol.events import Relay, pack


class FrontKernel(Kernel):  # type: ignore[misc]
    execution_count: int
    one_thread = True  # as a debugger's client: see debug/router.py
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

    async def attach(self, services: Services, flags: Sequence[str]) -> None:
        self._loop = asyncio.get_running_loop()
        self._dispatcher = Dispatcher(services, flags, self.publish, self._ask)
        self.current_request: tuple[Any, Any] = (None, None)  # the cell's message, and its sender
        self._receipts, self._hidden = Receipts(self.publish), HiddenRequests()
        self._subshells = Subshells(self, self._dispatcher, self._receipts)
        for verb in ("create", "delete", "list"):
            self.control_handlers[f"{verb}_subshell_request"] = self._subshell_request
        self._execute_sleep = 0.0
        self.session.pack = pack
        self.control_handlers["ddp_stacks_request"] = self._stacks_request
        self.control_handlers["ddp_status_request"] = self._status_request
        for kind in ("comm_open", "comm_msg", "comm_close"):
            self.shell_handlers[kind] = self._comm_message
        self._loop.add_signal_handler(signal.SIGINT, self._dispatcher.interrupt)

    @property
    def kernel_info(self) -> dict[str, Any]:
        return {
            "protocol_version": kernel_protocol_version,
            "implementation": self.implementation,
            "implementation_version": self.implementation_version,
            "language_info": self.language_info,
            "banner": self.banner,
            "help_links": [],
            "supported_features": ["debugger", "kernel subshells"],
            "debugger": True,
        }

    def pre_handler_hook(self) -> None:
        """An interrupt is for the ranks, and must not raise in here."""

    def post_handler_hook(self) -> None:
        pass

    async def interrupt_request(self, stream: Any, ident: Any, parent: Any) -> None:
        self._loop.call_soon_threadsafe(self._dispatcher.interrupt)
        self.session.send(stream, "interrupt_reply", {"status": "ok"}, parent, ident=ident)

    async def debug_request(self, stream: Any, ident: Any, parent: Any) -> None:
        response = self._dispatcher.debugging.router.handle(self, parent["content"])
        self._reply_later(response, stream, "debug_reply", parent, ident)

    async def _ask(self, prompt: str, password: bool) -> str:
        await self._receipts.wait(
            self.current_request[0]
        )  # or a clearing could overtake the prompt
        return await stdin.ask(self, self.current_request, prompt, password)

    def send_event(self, event: dict[str, Any]) -> None:
        self.publish(Relay("debug_event", event, parent=header_of(self.current_request[0] or {})))

    def _stacks_request(self, stream: Any, ident: Any, parent: Any) -> None:
        async def stacks() -> dict[str, Any]:
            native, all_threads = (
                bool(parent["content"].get(k)) for k in ("native", "all_threads")
            )
            return {
                "text": await describe_stacks(
                    self._dispatcher.session.cluster, self._dispatcher.sources, native, all_threads
                )
            }

        self._reply_later(stacks(), stream, "ddp_stacks_reply", parent, ident)

    def _status_request(self, stream: Any, ident: Any, parent: Any) -> None:
        async def status() -> dict[str, Any]:
            return {"text": await self._dispatcher.status_text()}

        self._reply_later(status(), stream, "ddp_status_reply", parent, ident)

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
        self.current_request = (self.get_parent("shell"), self._parent_ident["shell"])
        metadata = self.current_request[0].get("metadata") or {}
        if isinstance(hosts := metadata.get("ddpkernel"), dict):  # the extension's host counts
            self.execution_count = hosts.get("execution_count", self.execution_count)
        count, stored = self.execution_count, store_history and not silent and bool(code.strip())
        if not (silent or stored):
            self.execution_count -= 1  # as in IPython, only history takes a number
        header, expressions = header_of(self.current_request[0]), user_expressions or {}
        request = Request(code, count + silent, silent, stored, allow_stdin, header, expressions)
        request.cell_id = str(metadata.get("cellId") or "")
        # Colab names no cell.
        request.is_from_a_page = bool(request.cell_id or (hosts and allow_stdin))
        request.hidden = self._hidden.is_hidden(self.current_request[0])
        result = await self._dispatcher.execute(request)
        return execute_reply(result, self.execution_count)

    def finish_metadata(self, parent: Any, metadata: dict[str, Any], reply: Any) -> dict[str, Any]:
        return {**metadata, "ddpkernel": self._dispatcher.about_last_cell}

    def start(self) -> None:
        super().start()
        self.shell_stream.on_recv(self._subshells.receive, copy=False)
        self.io_loop.add_callback(self._subshells.main.serve)

    def _abort_queues(self, *_: Any) -> None:
        request, count = self.current_request[0], self.execution_count
        release = self._subshells.main.abort_waiting(str(request["header"].get("session")))

        def on_receipt(has_seen_it: bool) -> None:
            release(has_seen_it)
            if has_seen_it:
                self._dispatcher.recent.note_seen(count)

        self._receipts.ask(request, on_receipt)

    def _subshell_request(self, stream: Any, ident: Any, parent: Any) -> None:
        kind = parent["msg_type"].replace("_request", "_reply")
        self._reply_later(self._subshells.control(parent), stream, kind, parent, ident)

    async def _comm_message(self, stream: Any, ident: Any, message: dict[str, Any]) -> None:
        await self._subshells.overtaken()  # or an older value of a widget could come last
        await self._dispatcher.handle_comm(relay_of(message), self.execution_count + 1)

    async def comm_info_request(self, stream: Any, ident: Any, parent: Any) -> None:
        comms = self._dispatcher.comms.info(parent["content"].get("target_name"))
        self.session.send(
            stream, "comm_info_reply", {"status": "ok", "comms": comms}, parent, ident
        )

    async def do_complete(self, code: str, cursor_pos: int | None) -> dict[str, Any]:
        cursor = len(code) if cursor_pos is None else cursor_pos
        return await completion.complete(self._dispatcher.session, code, cursor)

    async def do_inspect(
        self, code: str, cursor_pos: int, detail_level: int = 0, omit_sections: Any = ()
    ) -> dict[str, Any]:
        more = {"detail_level": detail_level, "omit_sections": list(omit_sections)}
        return await completion.inspect(self._dispatcher.session, code, cursor_pos, **more)

    async def do_is_complete(self, code: str) -> dict[str, Any]:
        return completion.is_complete(code)

    async def do_history(self, **query: Any) -> dict[str, Any]:
        return {"status": "ok", "history": self._dispatcher.history.find(**query)}

    def publish(self, message: Relay) -> None:
        self.session.send(
            self.iopub_socket,
            message.msg_type,
            message.content,
            {"header": message.parent},
            self._topic(message.msg_type),
            list(message.buffers),
            metadata=message.metadata,
        )

    async def do_shutdown(self, restart: bool) -> dict[str, Any]:
        closing = asyncio.run_coroutine_threadsafe(
            self._dispatcher.session.cluster_choice.close(), self._loop
        )
        await asyncio.wrap_future(closing)
        return {"status": "ok", "restart": restart}
