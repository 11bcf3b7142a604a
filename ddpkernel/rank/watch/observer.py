"""Looking at training must never break it."""

import functools
from collections.abc import Callable
from typing import ParamSpec

from ddpkernel import boundary
from ddpkernel.rank.compat.c10d import untraced

P = ParamSpec("P")


def observer(look: Callable[P, object]) -> Callable[P, None]:
    """For all that the user's code, or the kernel around it, calls in this package."""

    @untraced
    @functools.wraps(look)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            look(*args, **kwargs)
        except Exception as error:
            boundary.report(error)

    return guarded
