"""Jupyter's subshells: each has a queue of its own, which is served while a cell runs.

Completions and widgets' messages that a cell holds up in the main shell move to one too. So does
another client's look at that cell, as from a tab that was opened again.
"""

import asyncio
import uuid
from collections.abc import Callable
from typing import Any

from ddpkernel.front.cell.rank_requests import Request
from ddpkernel.front.dispatcher import Dispatcher
from ddpkernel.front.receipts import Receipts
from ddpkernel.front.shell_queue import Frames, ShellQueue, Waiting
from ddpkernel.front.syntax import only_looks
from ddpkernel.front.wire import execute_reply, header_of, relay_of
from ddpkernel.protocol.events import Relay

Message = dict[str, Any]

_QUESTIONS = tuple(
    f"{name}_request"
    for name in ("complete", "inspect", "is_complete", "kernel_info", "comm_info", "history")
)
_COMMS = ("comm_open", "comm_msg", "comm_close")
_TURN_SECONDS = 0.15  # cells that end sooner are waited for


class _Subshell:
    def __init__(self, serve: Callable[["_Subshell", Any, Message], Any]) -> None:
        self.count = 0
        self.waiting: asyncio.Queue[tuple[Any, Message] | None] = asyncio.Queue()
        self.to_abort = 0
        self._task = asyncio.ensure_future(self._run(serve))

    async def _run(self, serve: Callable[["_Subshell", Any, Message], Any]) -> None:
        while request := await self.waiting.get():
            await serve(self, *request)
            self.waiting.task_done()


class Subshells:
    def __init__(self, kernel: Any, dispatcher: Dispatcher, receipts: Receipts) -> None:
        self._kernel, self._dispatcher, self._receipts = kernel, dispatcher, receipts
        self.main = ShellQueue(kernel)
        self._subshells: dict[str, _Subshell] = {}
        self._for_questions, self._for_comms = _Subshell(self._serve), _Subshell(self._serve)

    async def control(self, message: Message) -> Message:
        """The reply to a request to create, delete or list them."""
        if message["msg_type"] == "list_subshell_request":
            return {"status": "ok", "subshell_id": list(self._subshells)}
        if message["msg_type"] == "create_subshell_request":
            name = str(uuid.uuid4())
            self._subshells[name] = _Subshell(self._serve)
            return {"status": "ok", "subshell_id": name}
        name = str(message["content"].get("subshell_id"))
        if name not in self._subshells:
            return _unknown(name)
        self._subshells.pop(name).waiting.put_nowait(None)
        return {"status": "ok"}

    def receive(self, frames: Frames) -> None:
        session = self._kernel.session
        try:
            _, header, _, _, content, *_ = session.feed_identities(frames, copy=False)[1]
            header, content = session.unpack(header.bytes), session.unpack(content.bytes)
            kind, name, client = header["msg_type"], header.get("subshell_id"), header["session"]
            if kind == "comm_close" and self._receipts.takes(client, str(content["comm_id"])):
                return
            looks = kind == "execute_request" and self._is_a_look_from_outside(
                client, content["code"]
            )
        except (ValueError, KeyError, TypeError):  # ipykernel logs it in its turn
            kind, name, client, looks = "", None, "", False
        if name:
            self._hand_to(self._subshells.get(str(name), self._for_questions), frames)
        elif self.main.busy and (looks or kind in (*_QUESTIONS, *_COMMS)):
            subshell = self._for_comms if kind in _COMMS else self._for_questions
            self._overtake_soon(self.main.put(frames, client), subshell)
        else:
            self.main.put(frames, client)

    def _is_a_look_from_outside(self, client: str, code: str) -> bool:
        """A client's own cells keep their order."""
        if not self._dispatcher.running:
            return False
        ahead = [one.client for one in self.main.waiting if not one.overtakes_by]
        ahead.append(self._kernel.current_request[0]["header"].get("session"))
        return client not in ahead and only_looks(str(code))

    def _overtake_soon(self, request: Waiting, subshell: _Subshell) -> None:
        def overtake() -> None:
            if request not in self.main.waiting:
                return
            if not self._dispatcher.running:
                self._overtake_soon(request, subshell)
                return
            # With all others of its kind, which keeps their order.
            for alike in [one for one in self.main.waiting if one.overtakes_by is subshell]:
                self.main.waiting.remove(alike)
                self._hand_to(subshell, alike.frames)

        request.overtakes_by = subshell
        asyncio.get_running_loop().call_later(_TURN_SECONDS, overtake)

    async def overtaken(self) -> None:
        """Until the widgets' messages that have overtaken a cell are served."""
        await self._for_comms.waiting.join()

    def _hand_to(self, subshell: _Subshell, frames: Frames) -> None:
        identities, parts = self._kernel.session.feed_identities(frames, copy=False)
        try:
            subshell.waiting.put_nowait(
                (identities, self._kernel.session.deserialize(parts, copy=False))
            )
        except ValueError:
            self._kernel.log.exception("A message could not be read")

    async def _serve(self, subshell: _Subshell, identities: Any, message: Message) -> None:
        kernel, kind = self._kernel, message["msg_type"]
        name, aborted = message["header"].get("subshell_id"), subshell.to_abort > 0
        subshell.to_abort -= aborted
        self._set_status("busy", message)
        try:
            reply: Message | None = None
            if kind in _COMMS:
                await self._comm(relay_of(message), bool(name))
            elif name and subshell is self._for_questions:
                reply = _unknown(name)
            elif kind == "execute_request":
                reply = {"status": "aborted"} if aborted else await self._execute(subshell, message)
            elif kind in kernel.shell_handlers:
                await kernel.shell_handlers[kind](kernel.shell_stream, identities, message)
            if reply:
                reply_type = kind.replace("_request", "_reply")
                kernel.session.send(kernel.shell_stream, reply_type, reply, message, identities)
        except Exception:
            kernel.log.exception("A subshell's request could not be served")
        self._set_status("idle", message)
        if self._dispatcher.running:  # front ends show whichever status came last
            self._set_status("busy", kernel.current_request[0])

    def _set_status(self, status: str, message: Message) -> None:
        content = {"execution_state": status}
        self._kernel.publish(Relay("status", content, parent=header_of(message)))

    async def _comm(self, relay: Relay, of_a_subshell: bool) -> None:
        # With no cell in the way, a callback may still communicate.
        if of_a_subshell and not self.main.busy:
            async with self.main.turn:
                await self._dispatcher.handle_comm(relay, self._kernel.execution_count + 1)
        else:
            await self._dispatcher.handle_comm_in_subshell(relay)

    async def _execute(self, subshell: _Subshell, message: Message) -> Message:
        content, parent = message["content"], header_of(message)
        code, silent = content["code"], bool(content.get("silent"))
        stored, count = content.get("store_history", True) and not silent, subshell.count + 1
        subshell.count += bool(stored and code.strip())
        if not silent:
            echo = {"code": code, "execution_count": count}
            self._kernel.publish(Relay("execute_input", echo, parent=parent))
        expressions = content.get("user_expressions") or {}
        request = Request(code, count, silent, stored, False, parent, expressions)
        request.cell_id = str((message.get("metadata") or {}).get("cellId") or "")
        result = await self._dispatcher.execute_in_subshell(request)
        if result.error and content.get("stop_on_error", True) and not silent:
            subshell.to_abort = subshell.waiting.qsize()
        return execute_reply(result, subshell.count)


def _unknown(name: str) -> Message:
    text = f"There is no subshell {name!r}. Open a new subshell console."
    return {"status": "error", "ename": "UsageError", "evalue": text, "traceback": [text]}
