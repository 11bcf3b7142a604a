"""What a rank needs of ipyparallel and ipykernel, and older versions lack."""

import os
from typing import Any

from ipykernel.control import ControlThread
from zmq.eventloop.zmqstream import ZMQStream

from ddpkernel.compat.control import listen_on_its_own_thread


def ensure_notebook_defaults(shell: Any) -> None:
    """Inline plots and %store, which ipyparallel 8 leaves out."""
    if not os.environ.get("MPLBACKEND"):
        os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
    shell.extension_manager.load_extension("storemagic")


def ensure_control_thread(kernel: Any) -> None:
    """Before the kernel starts. ipyparallel 8 serves control requests only between cells."""
    if kernel.control_thread is None:
        stream, thread = kernel.control_stream, ControlThread(daemon=True)
        stream.io_loop.remove_handler(stream.socket)
        kernel.control_thread = thread
        kernel.control_stream = ZMQStream(stream.socket, thread.io_loop)
        stream.socket = None  # so that it counts as closed, and never touches the socket again
        thread.start()
    listen_on_its_own_thread(kernel.control_stream)
