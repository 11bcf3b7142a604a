"""Starting a ddpkernel, alike on every version of jupyter_client."""

import contextlib
import sys
from typing import Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager, NoSuchKernel
from jupyter_client.manager import AsyncKernelManager, KernelManager

from ddpkernel.compat import curve


def encryption(mode: str = "auto") -> dict[str, object]:
    """Nothing where the client can't encrypt."""
    can = curve.AVAILABLE and hasattr(KernelManager, "transport_encryption")
    return {"transport_encryption": mode} if can else {}


class _OurKernel(KernelSpecManager):
    """The notebook's own kernelspec if that is a ddpkernel, and otherwise this Python's."""

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        with contextlib.suppress(NoSuchKernel):
            spec = super().get_kernel_spec(kernel_name)
            if spec.argv[1:4] == ["-m", "ddpkernel", "kernel"]:
                return spec
        return KernelSpec(
            argv=[sys.executable, "-m", "ddpkernel", "kernel", "-f", "{connection_file}"],
            interrupt_mode="message",
            metadata={"supported_encryption": ["curve"]},
        )


class OwnKernelManager(AsyncKernelManager):
    def __init__(self, **options: Any) -> None:
        # jupyter_client 7 doesn't read cache_ports from the config, and would choose other ports.
        super().__init__(kernel_spec_manager=_OurKernel(), cache_ports=False, **options)
