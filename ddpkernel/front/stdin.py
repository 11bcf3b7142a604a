"""Asks the front end for a line, without blocking the event loop as ipykernel's own way does."""

import asyncio
from typing import Any

_POLL_SECONDS = 0.02


async def ask(kernel: Any, asker: tuple[Any, Any], prompt: str, password: bool) -> str:
    """`asker` is the running cell's message, and its sender."""
    socket, session = kernel.stdin_socket, kernel.session
    while socket.poll(0):  # answers to prompts that were given up
        socket.recv_multipart()
    content = {"prompt": prompt, "password": password}
    session.send(socket, "input_request", content, *asker)
    while True:
        while not socket.poll(0):
            await asyncio.sleep(_POLL_SECONDS)
        try:
            return str(session.recv(socket)[1]["content"]["value"])
        except (ValueError, KeyError, TypeError):
            kernel.log.warning("An input reply could not be read", exc_info=True)
