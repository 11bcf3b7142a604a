"""Starts the kernel's process."""

import gc
import os
from collections.abc import Sequence

from ddpkernel.cluster.services import Services, Workspace
from ddpkernel.protocol.launches import Target


def run_kernel(connection_file: str, flags: Sequence[str]) -> None:
    os.environ.setdefault("PYDEVD_DISABLE_FILE_VALIDATION", "1")  # ipykernel 6 imports debugpy
    # First, so that torch is imported while we import ipykernel.
    services = Services(Workspace(), Target())

    from tornado.ioloop import IOLoop

    from ddpkernel.compat.kernel_app import KernelApp

    app = KernelApp.instance()
    # As an argument, which outranks a site's configuration that names its own kernel.
    ours = "--IPKernelApp.kernel_class=ddpkernel.front.kernel.FrontKernel"
    app.initialize(["-f", connection_file, ours])
    app.log.setLevel(app.log_level)  # or every message makes debug records for nobody
    IOLoop.current().run_sync(lambda: app.kernel.attach(services, flags))
    # Output is many small objects that make no cycles, and a quarter of its time went to looking.
    gc.freeze()
    gc.set_threshold(50_000)
    app.start()
