"""`ddpkernel install`."""

import json
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from jupyter_client.kernelspec import KernelSpecManager

from ddpkernel import config
from ddpkernel.protocol.errors import UsageError

_OWN_FLAGS = ("--user", "--sys-prefix", "--prefix", "--name", "--display-name")


def _template() -> Path:
    package = Path(__file__).parent  # a wheel has it inside the package, and a checkout beside it
    return next(p for p in (package / "kernelspec", package.parent / "kernelspec") if p.is_dir())


def install(name: str, display_name: str | None, prefix: str | None, flags: Sequence[str]) -> str:
    """Writes the kernelspec, for this user unless there is a prefix, and says where."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", name):
        raise UsageError(
            f"A kernel's name has only letters, digits, '.', '_' and '-', not {name!r}."
        )
    settings = config.resolve(config.flag_layer(flags, "ddpkernel install", _OWN_FLAGS))
    spec = json.loads((_template() / "kernel.json").read_text())
    spec["argv"] = [sys.executable, *spec["argv"][1:], *flags]
    title = f"{settings.ranks} PyTorch ranks" if settings.ranks else "PyTorch ranks"
    spec["display_name"] = display_name or f"{title} ({name})"
    with tempfile.TemporaryDirectory() as staging:
        source = Path(
            shutil.copytree(_template(), Path(staging, name), copy_function=shutil.copyfile)
        )
        source.chmod(0o755)
        (source / "kernel.json").write_text(json.dumps(spec, indent=2) + "\n")
        try:
            manager = KernelSpecManager()
            path = manager.install_kernel_spec(str(source), name, user=not prefix, prefix=prefix)
        except OSError as error:
            raise UsageError(f"The kernelspec can't be written: {error}. Try --user.") from None
    return f"Installed the kernel {name.lower()} in {path}"
