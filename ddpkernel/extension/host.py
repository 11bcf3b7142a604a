"""Takes the user's requests from the host kernel's handlers, and gives them to the guest."""

import asyncio
import contextlib
import inspect
import json
import re
import signal
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import Any, TypeVar

from IPython.core.error import UsageError

from ddpkernel.extension.guest import Guest, Message, is_colab
from ddpkernel.front import stdin
from ddpkernel.protocol.colab import secret_named_by
from ddpkernel.protocol.errors import RankDied
from ddpkernel.protocol.events import SUMMARY_STREAM, WIDGET_CONTROL
from ddpkernel.render.report import Error, kernel_error

T = TypeVar("T")

_LOCAL = re.compile(r"(?:\s*#.*\n)*\s*%%local\b[ \t]*(?:#.*)?(?=\r?\n|$)")
_ABOUT_THE_EXTENSION = re.compile(r"(?m)^\s*%(un|re)load_ext\s+ddpkernel\s*(#.*)?$")

_host: "Host | None" = None


def load(shell: Any) -> None:
    global _host
    if sys.platform != "linux":
        raise UsageError("ddpkernel needs Linux. On Windows, run it in WSL.")
    if getattr(shell, "kernel", None) is None:
        raise UsageError("ddpkernel needs a Jupyter kernel, and this IPython runs in a terminal.")
    _host = Host(shell)
    print("From the next cell on, cells run on ranks. One that starts with %%local runs here.")


def unload() -> None:
    global _host
    if _host:
        _host.close()
        _host = None


class Host:
    def __init__(self, shell: Any) -> None:
        self._shell, self._kernel = shell, shell.kernel
        kernel, handlers = self._kernel, self._kernel.shell_handlers
        self._loop: asyncio.AbstractEventLoop = kernel.io_loop.asyncio_loop
        self._guest: Guest | None = None
        self._closing: Any = None
        self._comms: dict[str, str] = {}  # the guest's, with their targets
        self._asker: tuple[Any, Any] = (None, None)  # the running cell's message, and its sender
        # A client that stores its cells keeps only its own requests out of the history.
        self._stores_cells = kernel.get_parent("shell")["content"].get("store_history", True)
        ours = {
            **dict.fromkeys(("complete_request", "inspect_request"), self._question),
            **dict.fromkeys(("comm_open", "comm_msg", "comm_close"), self._comm),
            "comm_info_request": self._comm_info,
        }
        self._handlers = {kind: handlers[kind] for kind in ours}
        handlers.update(ours)
        self._execute_here, kernel.do_execute = kernel.do_execute, self._execute
        for name in ("ddp", "rank"):
            shell.register_magic_function(partial(_refuse, name), "line_cell", name)
        self._loop.call_soon_threadsafe(self._started_guest)

    def close(self) -> None:
        del self._kernel.do_execute
        self._kernel.shell_handlers.update(self._handlers)
        for table in self._shell.magics_manager.magics.values():
            del table["ddp"], table["rank"]
        self._closing = asyncio.run_coroutine_threadsafe(self._end_guest(), self._loop)

    def _started_guest(self) -> Guest:
        self._guest = self._guest or Guest(self._publish, self._ask)
        return self._guest

    async def _end_guest(self) -> None:
        guest, self._guest, self._comms = self._guest, None, {}
        if guest:
            await guest.close()

    async def _on_main_loop(self, work: Coroutine[Any, Any, T]) -> T:
        # Each of the host's subshells has a loop of its own.
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def _execute(self, code: str, silent: bool, *args: Any, **options: Any) -> Message:
        request = self._kernel.get_parent("shell")
        stored = bool(request["content"].get("store_history", True))
        local = _LOCAL.match(code)
        if (
            local
            or silent
            or (self._stores_cells and not stored)
            or _ABOUT_THE_EXTENSION.search(code)
        ):
            code = code[local.end() :] if local else code
            reply: Message = await _result(self._execute_here(code, silent, *args, **options))
            if self._closing:
                await asyncio.wrap_future(self._closing)
            return reply
        count, metadata = self._shell.execution_count, dict(request["metadata"])
        if stored and code.strip():
            self._shell.history_manager.store_inputs(count, code, code)
            self._shell.execution_count += 1
        metadata["ddpkernel"] = {"execution_count": count}
        content = {**request["content"], "stop_on_error": False}  # the host has the queue
        if not request["header"].get("subshell_id"):
            self._asker = request, self._kernel._parent_ident["shell"]
        reply = await self._on_main_loop(
            self._run_cell({**request, "content": content, "metadata": metadata})
        )
        return {**reply, "execution_count": self._shell.execution_count - 1}

    async def _run_cell(self, request: Message) -> Message:
        guest, name = self._started_guest(), request["header"]["msg_id"]
        running = asyncio.ensure_future(guest.serve(request))
        interrupts: list[asyncio.Future[None]] = []

        def interrupt() -> None:
            if guest.ready.done():
                interrupts.append(asyncio.ensure_future(guest.interrupt(name)))
            else:
                running.cancel()

        try:
            with self._on_sigint(None if request["header"].get("subshell_id") else interrupt):
                return await running
        except asyncio.CancelledError:
            return self._fail(kernel_error("KeyboardInterrupt", ""), request)
        except RankDied as error:
            await self._end_guest()
            return self._fail(kernel_error("RankDied", str(error)), request)
        finally:
            for waiting in interrupts:
                waiting.cancel()

    @contextlib.contextmanager
    def _on_sigint(self, action: Callable[[], None] | None) -> Iterator[None]:
        if action is None or threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGINT, lambda *_: self._loop.call_soon_threadsafe(action))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)

    def _fail(self, error: Error, request: Message) -> Message:
        self._kernel.session.send(self._kernel.iopub_socket, "error", error._asdict(), request)
        return {"status": "error", "user_expressions": {}, "payload": [], **error._asdict()}

    async def _question(self, stream: Any, identities: Any, request: Message) -> None:
        kind = request["msg_type"]
        if self._guest and not _LOCAL.match(request["content"].get("code", "")):
            with contextlib.suppress(RankDied):  # the next cell reports it
                reply = await self._on_main_loop(self._guest.serve(request))
                reply_type = kind.replace("_request", "_reply")
                self._kernel.session.send(stream, reply_type, reply, request, identities)
                return
        await _result(self._handlers[kind](stream, identities, request))

    async def _comm(self, stream: Any, identities: Any, message: Message) -> None:
        content, guest = message["content"], self._guest
        # The guest refuses that one, so a reloaded page asks for each widget of either kernel.
        if not guest or not (
            content.get("comm_id") in self._comms or content.get("target_name") == WIDGET_CONTROL
        ):
            await _result(self._handlers[message["msg_type"]](stream, identities, message))
            return
        if message["msg_type"] == "comm_close":
            del self._comms[content["comm_id"]]
        with contextlib.suppress(RankDied):
            await self._on_main_loop(guest.serve(message))

    def _comm_info(self, stream: Any, identities: Any, request: Message) -> None:
        own = {name: comm.target_name for name, comm in self._kernel.comm_manager.comms.items()}
        comms = {
            name: {"target_name": target}
            for name, target in {**own, **self._comms}.items()
            if request["content"].get("target_name") in (None, target)
        }
        reply = {"status": "ok", "comms": comms}
        self._kernel.session.send(stream, "comm_info_reply", reply, request, identities)

    def _publish(self, message: Message) -> None:
        kind, content, kernel = message["msg_type"], message["content"], self._kernel
        if kind == "comm_open":
            self._comms[content["comm_id"]] = content["target_name"]
        elif kind == "comm_close":
            self._comms.pop(content["comm_id"], None)
        elif content.get("name") == SUMMARY_STREAM and is_colab():
            content = {**content, "name": "stdout"}  # what its page makes of others is unknown
        parent, more = {"header": message["parent_header"]}, {"metadata": message["metadata"]}
        kernel.session.send(
            kernel.iopub_socket, kind, content, parent, buffers=message["buffers"], **more
        )

    async def _ask(self, prompt: Message) -> str:
        if is_colab() and (name := secret_named_by(prompt["prompt"])):
            return json.dumps(_colabs_secret(name))
        return await stdin.ask(self._kernel, self._asker, prompt["prompt"], prompt["password"])


def _colabs_secret(name: str) -> Any:
    """The page's reply. It blocks, since only this thread may read the socket."""
    messages = sys.modules["google.colab._message"]
    with contextlib.suppress(messages.MessageError):
        return messages.blocking_request("GetSecret", request={"key": name}, timeout_sec=10)
    return None


async def _result(returned: Any) -> Any:
    # A host's handlers may be coroutines or not.
    return await returned if inspect.isawaitable(returned) else returned


def _refuse(name: str, line: str, cell: str | None = None) -> None:
    raise UsageError(
        f"%{name} is for the ranks, and this cell runs here. Give it a cell of its own."
    )
