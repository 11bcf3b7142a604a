"""`%ddp debug --listen`: the debug adapter on a loopback port, for an editor."""

import asyncio
import contextlib
import json

from ddpkernel.debug.peer import Json
from ddpkernel.debug.router import Router
from ddpkernel.protocol.errors import UsageError


class _Editor:
    one_thread = False

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer

    def send_event(self, event: Json) -> None:
        body = json.dumps(event).encode()
        self._writer.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))


class Listener:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._server: asyncio.Server | None = None
        self._connections: set[asyncio.StreamWriter] = set()

    async def open(self, port: int) -> int:
        # With port 0, keeps the port that is open, or picks one.
        if self._server is None or port not in (0, self._server.sockets[0].getsockname()[1]):
            try:
                server = await asyncio.start_server(self._serve, "127.0.0.1", port)
            except OSError as error:
                raise UsageError(
                    f"Port {port} can't be used: {error.strerror}. Leave it out to get a free one."
                ) from None
            self.close()
            self._server = server
        return int(self._server.sockets[0].getsockname()[1])

    def close(self) -> None:
        if self._server:
            self._server.close()
        for writer in self._connections:
            writer.close()
        self._server = None

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        editor, answering = _Editor(writer), set()

        async def answer(request: Json) -> None:
            editor.send_event(await self._router.handle(editor, request))

        self._connections.add(writer)
        with contextlib.suppress(
            OSError, EOFError, ValueError, TypeError, asyncio.LimitOverrunError
        ):
            while True:
                # Nothing but this header, so that a web page can't reach the port by HTTP.
                header = await reader.readuntil(b"\r\n\r\n")
                length = int(header.split(b"\r\n")[0].removeprefix(b"Content-Length:"))
                task = asyncio.ensure_future(
                    answer(dict(json.loads(await reader.readexactly(length))))
                )
                answering.add(task)
                task.add_done_callback(answering.discard)
        self._connections.discard(writer)
        writer.close()
        if self._router.client is editor:
            await self._router.disconnect()


def launch_entry(port: int) -> str:
    entry = {
        "name": "Attach to ddpkernel",
        "type": "debugpy",
        "request": "attach",
        "connect": {"host": "127.0.0.1", "port": port},
    }
    return json.dumps(entry, indent=2)
