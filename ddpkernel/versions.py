"""The versions that should be equal on all hosts."""

import platform
from importlib import metadata


def installed_versions() -> dict[str, str]:
    try:
        torch = metadata.version("torch")
    except metadata.PackageNotFoundError:
        torch = "unknown"
    return {"Python": platform.python_version(), "torch": torch}
