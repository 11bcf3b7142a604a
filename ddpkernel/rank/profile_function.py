"""Sets the profile functions with which a rank waits for a certain call.

Under one, Python 3.11.0 to 3.11.2 can crash as it collects garbage (python/cpython#101975), and
Debian 12 has 3.11.2. There the collector waits too.
"""

import gc
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

_CAN_CRASH = (3, 11) <= sys.version_info < (3, 11, 3)
_has_paused_the_collector = False


def install(function: Callable[[FrameType, str, Any], None]) -> None:
    global _has_paused_the_collector
    if _CAN_CRASH and gc.isenabled():
        _has_paused_the_collector = True
        gc.disable()
    sys.setprofile(function)


def remove() -> None:
    sys.setprofile(None)
    resume_collecting()


def resume_collecting() -> None:
    """Also for a cell's end, since Python itself removes a function that raises."""
    global _has_paused_the_collector
    if _has_paused_the_collector:
        _has_paused_the_collector = False
        gc.enable()
