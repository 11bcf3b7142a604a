"""Makes Python 3.10's pathlib look up `io` and `os` at each call, as later versions do."""

import io
import os
from typing import Any

from ddpkernel.rank import patches


def bind_late() -> None:
    for target in (t for t in patches.PATCHES if t.startswith("pathlib:")):
        name = target.rpartition(".")[2]
        patches.replace(target, _looked_up(io if name == "open" else os, name))


def _looked_up(module: Any, name: str) -> Any:
    return staticmethod(lambda *args, **kwargs: getattr(module, name)(*args, **kwargs))
