"""One debug adapter for all ranks. To a client, each rank that can stop is a thread."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Protocol

from ddpkernel.cluster.cluster import Cluster
from ddpkernel.debug import ids, inspection
from ddpkernel.debug.cell_files import CellFiles
from ddpkernel.debug.peer import DapError, Json, Peer
from ddpkernel.debug.stepping import Stepping, thread_of
from ddpkernel.protocol.debug import Explore
from ddpkernel.protocol.errors import KernelError
from ddpkernel.protocol.ranksets import Ranks

_CAPABILITIES = {
    "supportsConfigurationDoneRequest": True,
    "supportsConditionalBreakpoints": True,
    "supportsHitConditionalBreakpoints": True,
    "supportsEvaluateForHovers": True,
    "supportsExceptionInfoRequest": True,
    "supportsSetExpression": True,
    "supportsSetVariable": True,
    "exceptionBreakpointFilters": [
        {"filter": "raised", "label": "Raised Exceptions", "default": False},
        {"filter": "uncaught", "label": "Uncaught Exceptions", "default": False},
    ],
}
_NO_EXCEPTIONS: Json = {"filters": []}
_RESUMES = ("continue", "next", "stepIn", "stepOut")


class DebugClient(Protocol):
    one_thread: bool  # it follows only the thread that stopped, as JupyterLab does

    def send_event(self, event: Json) -> None: ...


class Router:
    def __init__(self, cluster: Callable[[], Cluster]) -> None:
        self._cluster = cluster
        self.chosen: Ranks | None = None  # by `%ddp debug`
        self.client: DebugClient | None = None
        self._selected: Ranks = ()  # the ranks that are running a cell
        self._peers: dict[str, Peer] = {}
        self._breakpoints: dict[str, Json] = {}
        self._exceptions = _NO_EXCEPTIONS
        self._numbers = itertools.count(1)
        # VS Code counts a cell's lines from its first that is not blank, as ipykernel does.
        self._from_first_code = False
        self._blank_lines: dict[str, int] = {}  # at the start of each cell's file
        self._stepping = Stepping(self._tell, lambda: cluster().changed.set())

    @property
    def files(self) -> CellFiles:
        return CellFiles(self._cluster().services.workspace)

    @property
    def paused(self) -> set[int]:
        return {peer.rank for peer in self._stepping.stopped}

    async def begin_cell(self, code: str, selected: Ranks) -> set[int]:
        """Returns the ranks to trace. With no client, there are none and nothing is done."""
        self._selected = selected
        if self.client:
            self._dump(code)
        await self._sync()
        return {peer.rank for peer in self._stepping.active}

    def _dump(self, code: str) -> str:
        path = self.files.write(code)
        self._blank_lines[path] = code[: len(code) - len(code.lstrip())].count("\n")
        return path

    def _offset(self, source: Json) -> int:
        return self._blank_lines.get(source.get("path", ""), 0) * self._from_first_code

    def release(self) -> None:
        """The ranks have been halted, which resumes them."""
        self._stepping.end()

    def end_cell(self) -> None:
        self._stepping.end()
        self._selected, self._stepping.active = (), []

    async def _sync(self) -> None:
        members = {
            member.spec.uid: member for member in self._cluster().members if not member.death
        }
        self._peers = {uid: peer for uid, peer in self._peers.items() if uid in members}
        stopping = (
            self._selected[:1] if self.chosen is None else set(self.chosen) & set(self._selected)
        )
        active = [uid for uid, m in members.items() if self.client and m.rank in stopping]
        for uid in set(active) - self._peers.keys():
            self._peers[uid] = Peer(members[uid], self.files.prefix, self._stepping.on_stop)
        self._stepping.active = [self._peers[uid] for uid in active]
        with contextlib.suppress(KernelError):  # a death is the cell's to report
            await asyncio.gather(
                *(
                    peer.sync(self._breakpoints, self._exceptions)
                    if uid in active
                    else peer.sync({}, _NO_EXCEPTIONS)
                    for uid, peer in self._peers.items()
                )
            )

    def _tell(self, event: str, body: Json) -> None:
        if self.client:
            message = {"seq": next(self._numbers), "type": "event", "event": event, "body": body}
            self.client.send_event(message)

    async def handle(self, client: DebugClient, request: Json) -> Json:
        command = str(request.get("command"))
        response = {"type": "response", "request_seq": request.get("seq", 0), "command": command}
        try:
            body = await self._serve(client, command, request.get("arguments") or {})
            response.update(success=True, body=body)
        except (KernelError, OSError, KeyError, TypeError, ValueError) as error:
            text = (
                str(error)
                if isinstance(error, KernelError | OSError)
                else f"Bad request: {error!r}"
            )
            response.update(success=False, message=text, body={})
        return {**response, "seq": next(self._numbers)}

    async def _serve(self, client: DebugClient, command: str, arguments: Json) -> Json:
        if command == "debugInfo":
            return self._info(client)
        if command == "dumpCell":
            return {"sourcePath": self._dump(arguments["code"])}
        if command == "initialize":
            if self.client not in (None, client):
                raise DapError("Another debugger is attached to this kernel. Detach it first.")
            self.client = client
            self._from_first_code = client.one_thread and arguments.get("clientID") == "vscode"
            return _CAPABILITIES
        if command in inspection.COMMANDS:
            return await inspection.inspect(
                command, arguments, self._cluster(), self._stepping, self._in_view()
            )
        if client is not self.client:
            if command == "disconnect":
                return {}
            raise DapError("The debugger has not been started.")
        if command in _RESUMES:
            await self._stepping.resume(command)
            return {"allThreadsContinued": True} if command == "continue" else {}
        if handler := self._handlers().get(command):
            body: Json | None = await handler(arguments)
            return body or {}
        raise DapError(f"The request {command!r} is not supported.")

    def _handlers(self) -> dict[str, Callable[[Json], Awaitable[Json | None]]]:
        return {
            "attach": self._attach,
            "configurationDone": lambda _: self._sync(),
            "setBreakpoints": self._set_breakpoints,
            "setExceptionBreakpoints": self._set_exceptions,
            "threads": self._threads,
            "stackTrace": self._stack_trace,
            "source": self._source,
            "pause": self._pause,
            "disconnect": lambda _: self.disconnect(),
        }

    def _in_view(self) -> int:
        view = self._stepping.view
        return view.rank if view and self._stepping.shown else min(self.chosen or (0,))

    def _info(self, client: DebugClient) -> Json:
        ours = client is self.client
        breakpoints = self._breakpoints.items() if ours else ()
        return {
            **self.files.naming(),
            "isStarted": ours,
            "breakpoints": [{"source": p, "breakpoints": a["breakpoints"]} for p, a in breakpoints],
            "stoppedThreads": [thread_of(self._in_view())] if ours and self._stepping.shown else [],
            "richRendering": True,
            "exceptionPaths": ["Python Exceptions"],
            "copyToGlobals": True,
        }

    async def _attach(self, arguments: Json) -> None:
        self._tell("initialized", {})
        await self._sync()

    async def _set_breakpoints(self, arguments: Json) -> Json:
        source = arguments["source"]
        wanted = arguments.get("breakpoints") or []
        self._breakpoints[source["path"]] = {
            "source": {"path": source["path"]},
            "breakpoints": [{**b, "line": b["line"] + self._offset(source)} for b in wanted],
        }
        await self._sync()
        verified = [{"verified": True, "line": b["line"], "source": source} for b in wanted]
        return {"breakpoints": [{**b, "id": next(self._numbers)} for b in verified]}

    async def _set_exceptions(self, arguments: Json) -> None:
        # IPython catches everything, so uncaught can only mean that it left the user's code.
        filters = {"userUnhandled" if f == "uncaught" else f for f in arguments["filters"]}
        self._exceptions = {"filters": sorted(filters)}
        await self._sync()

    async def _threads(self, arguments: Json) -> Json:
        ranks = [peer.rank for peer in self._stepping.active] or self.chosen or (0,)
        return {"threads": [{"id": thread_of(rank), "name": f"rank {rank}"} for rank in ranks]}

    async def _stack_trace(self, arguments: Json) -> Json:
        peers = self._stepping.stopped
        if not (self.client and self.client.one_thread):
            peers = [peer for peer in peers if thread_of(peer.rank) == arguments["threadId"]]
        frames = [
            {**f, "id": ids.outward(f["id"], peer.rank), "name": f"[rank {peer.rank}] {f['name']}"}
            for peer in peers
            for f in (peer.stop.frames if peer.stop else ())
        ]
        for frame in frames:
            frame["line"] -= self._offset(frame.get("source", {}))
        start, levels = arguments.get("startFrame", 0), arguments.get("levels") or len(frames)
        return {"stackFrames": frames[start : start + levels], "totalFrames": len(frames)}

    async def _source(self, arguments: Json) -> Json:
        path, cluster = arguments["source"]["path"], self._cluster()
        if cluster.remote and cluster.members and not path.startswith(self.files.prefix):
            member = cluster.members[self._in_view() % len(cluster.members)]
            return await member.ask(Explore("source", {"path": path}), Json)
        return {"content": Path(path).read_text("utf-8", "replace")}

    async def _pause(self, arguments: Json) -> None:
        await asyncio.gather(*(peer.pause() for peer in self._stepping.active if not peer.stop))

    async def disconnect(self) -> None:
        self._breakpoints, self._exceptions = {}, _NO_EXCEPTIONS
        await self._sync()  # first, or a rank could stop again with nobody to resume it
        await self._stepping.resume("continue")
        self.client = None
