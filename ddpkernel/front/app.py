"""Starts the kernel's process."""

import gc
from collections.abc import Sequence
from typing import Any

from ddpkernel.cluster.services import Services, Workspace
from ddpkernel.protocol.launches import Target


def run_kernel(connection_file: str, flags: Sequence[str]) -> None:
    # First, so that torch is imported while we import ipykernel.
    services = Services(Workspace(), Target())

    from ipykernel import iostream, kernelapp
    from tornado.ioloop import IOLoop

    from ddpkernel.front.kernel import FrontKernel

    class IOPubThread(iostream.IOPubThread):  # type: ignore[misc]
        def __init__(self, socket: Any, pipe: bool = False, **options: Any) -> None:
            # The pipe is an unencrypted port for forked children, which the front never has.
            super().__init__(socket, pipe=False, **options)

    class App(kernelapp.IPKernelApp):  # type: ignore[misc]
        def init_kernel(self) -> None:
            self.shell_channel_thread = None  # it routes to subshells, and the front has none
            super().init_kernel()

    kernelapp.IOPubThread = IOPubThread
    app = App.instance(kernel_class=FrontKernel, outstream_class=None)
    app.initialize(["-f", connection_file])
    app.log.setLevel(app.log_level)  # or every message makes debug records for nobody
    IOLoop.current().run_sync(lambda: app.kernel.attach(services, flags))
    # Output is many small objects that make no cycles, and a quarter of its time went to looking.
    gc.freeze()
    gc.set_threshold(50_000)
    app.start()
