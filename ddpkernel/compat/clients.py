"""Settings for a KernelManager that older versions of jupyter_client lack."""

from jupyter_client.manager import KernelManager

from ddpkernel.compat import curve


def encryption(mode: str = "auto") -> dict[str, object]:
    """Nothing where the client can't encrypt."""
    can = curve.AVAILABLE and hasattr(KernelManager, "transport_encryption")
    return {"transport_encryption": mode} if can else {}
