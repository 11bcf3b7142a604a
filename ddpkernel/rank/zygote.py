"""Imports torch once, then forks a rank for each request from the host agent."""

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import msgspec

from ddpkernel.protocol.hosts import Descriptors, RankSpec

# Imported by every engine, or by its first traceback. None starts a thread or reads RANK.
_ALSO_PRELOADED = (
    "ipykernel.debugger",
    "ipykernel.control",
    "IPython.core.completer",
    "IPython.core.completerlib",
    "IPython.core.history",
    "IPython.core.magics.basic",
    "IPython.core.magics.execution",
    "IPython.core.magics.osm",
    "IPython.extensions.storemagic",
    "pygments.formatters.terminal256",
    "pygments.lexers.python",
    "stack_data",
    "zmq.asyncio",
)


def main() -> None:
    agent = os.getppid()
    link = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)  # or a child would keep the link open after we die
    gc.disable()  # imports make no garbage to speak of, and collecting takes a tenth of the time
    try:
        from ddpkernel.rank.gpus import take_inventory
        from ddpkernel.rank.main import become_rank, die_with
    except (ImportError, OSError) as error:  # a package or a library is missing
        sys.exit(f"{type(error).__name__}: {error} (in {sys.executable})")

    die_with(agent)
    for name in _ALSO_PRELOADED:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    from pygments.lexers import get_lexer_by_name

    get_lexer_by_name("python3")  # compiles its patterns
    gc.freeze()  # or each rank's collector would touch, and so copy, every shared page
    gc.enable()
    link.send(msgspec.json.encode(take_inventory()))
    while True:
        request, received, _, _ = socket.recv_fds(link, 1 << 16, len(Descriptors._fields))
        if not request:
            return
        if request == b"store":
            _fork(link, agent, partial(_keep_store, received[0], partial(die_with, agent)))
        else:
            spec = msgspec.json.decode(request, type=RankSpec)
            _fork(link, agent, partial(become_rank, spec, Descriptors(*received), agent))
        for descriptor in received:
            os.close(descriptor)


def _fork(link: socket.socket, agent: int, become: Callable[[], NoReturn]) -> None:
    """Forks twice, so that the agent adopts the child, and no rank depends on this process."""
    if middle := os.fork():
        os.waitpid(middle, 0)
        return
    middle = os.getpid()
    try:
        if child := os.fork():
            link.send(str(child).encode())
        else:
            link.close()
            while os.getppid() == middle:
                time.sleep(0.0005)
            become()
    except OSError:
        link.shutdown(socket.SHUT_RDWR)  # out of processes or memory: the agent must not wait
    finally:
        os._exit(0)


def _keep_store(listener: int, die_with_agent: Callable[[], None]) -> NoReturn:
    """The store at MASTER_PORT, which torchrun's agent would keep."""
    import torch.distributed as dist

    die_with_agent()
    with socket.socket(fileno=os.dup(listener)) as bound:
        host, port = bound.getsockname()
    serve = partial(
        dist.TCPStore, host, port, None, True, wait_for_workers=False, master_listen_fd=listener
    )
    try:
        _store = serve()
    except NotImplementedError:  # torch 2.7's libuv server can't take a socket
        _store = serve(use_libuv=False)
    while True:
        signal.pause()
