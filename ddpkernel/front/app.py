"""Starts the kernel's process."""

from collections.abc import Sequence

from ddpkernel.cluster.services import Services


def run_kernel(connection_file: str, flags: Sequence[str]) -> None:
    services = Services()  # first, so that torch is imported while we import ipykernel

    from ipykernel.kernelapp import IPKernelApp
    from tornado.ioloop import IOLoop

    from ddpkernel.front.kernel import FrontKernel

    app = IPKernelApp.instance(kernel_class=FrontKernel, outstream_class=None)
    app.initialize(["-f", connection_file])
    IOLoop.current().run_sync(lambda: app.kernel.attach(services, flags))
    app.start()
