"""Keeps the control socket to the control thread."""

from functools import partial
from typing import Any


def listen_on_its_own_thread(stream: Any) -> None:
    """ipykernel starts listening from the main thread, which then polls the socket once.

    If a request is waiting, such as an early shutdown, the control thread is reading it by then.
    libzmq aborts the process when it finds two threads in one socket.
    """
    stream.on_recv = partial(stream.io_loop.add_callback, stream.on_recv)
