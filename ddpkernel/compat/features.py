"""The optional features that other libraries decide, each with the sentence for its absence."""

import importlib.util
from collections.abc import Callable
from typing import NamedTuple

from ddpkernel.compat import curve


class Feature(NamedTuple):
    name: str
    available: Callable[[], bool]
    absence: str
    remedy: str

    @property
    def sentence(self) -> str:
        return f"{self.absence} {self.remedy}"


def _installed(module: str) -> Callable[[], bool]:
    return lambda: importlib.util.find_spec(module) is not None


ENCRYPTION = Feature(
    "encryption",
    lambda: curve.AVAILABLE,
    "This pyzmq has no CurveZMQ, so nothing is encrypted, and ranks can't run on other hosts.",
    "Install pyzmq's own wheel, with `pip install --force-reinstall pyzmq`.",
)
NATIVE_STACKS = Feature(
    "pystack",
    _installed("pystack"),
    "pystack is not installed, so stacks can't be read from outside a rank.",
    "Run `pip install pystack`.",
)
NATIVE_BREAKPOINTS = Feature(
    "pygdbmi",
    _installed("pygdbmi"),
    "pygdbmi is not installed, so --gdb can't be used.",
    "Run `pip install pygdbmi`.",
)
FEATURES = (ENCRYPTION, NATIVE_STACKS, NATIVE_BREAKPOINTS)
