"""The one place where an observer's error ends. Looking at training must never break it."""

import functools
import logging
from collections.abc import Callable
from typing import ParamSpec

from ddpkernel.rank.compat.c10d import untraced

P = ParamSpec("P")
_log = logging.getLogger("ddpkernel.watch")


def observer(look: Callable[P, object]) -> Callable[P, None]:
    """For all that the user's code, or the kernel around it, calls in this package."""

    @untraced
    @functools.wraps(look)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            look(*args, **kwargs)
        except Exception:
            _log.debug("%s failed", look.__qualname__, exc_info=True)

    return guarded
