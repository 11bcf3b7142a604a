"""Makes waits in a store interruptible. Torch's own sleep in C++ until their timeout."""

import functools
import threading
import time
from datetime import timedelta
from typing import Any

from ddpkernel.rank import patches
from ddpkernel.rank.compat.c10d import untraced

_AT_ONCE = timedelta(milliseconds=1)


def poll_in_python() -> None:
    for name in ("get", "multi_get", "wait"):
        patches.wrap(f"torch.distributed:Store.{name}", _polling)


def _polling(real: Any) -> Any:
    wait = patches.original("torch.distributed:Store.wait")

    @functools.wraps(real)
    @untraced
    def method(store: Any, *args: Any, **kwargs: Any) -> Any:
        if args and threading.current_thread() is threading.main_thread():
            keys = [args[0]] if isinstance(args[0], str | bytes) else args[0]
            timeout = args[1] if args[1:] else kwargs.get("timeout", store.timeout)
            if not _appear(store, keys, timeout):
                wait(store, keys, _AT_ONCE)  # for the store's own error
        return real(store, *args, **kwargs)

    return method


def _appear(store: Any, keys: Any, timeout: Any) -> bool:
    """False if the time ran out. True also where torch has to judge the call itself."""
    began, pause = time.monotonic(), 0.0002
    try:
        while not store.check(keys):
            if timeout and time.monotonic() - began > timeout.total_seconds():
                return False
            time.sleep(pause)
            pause = min(pause * 1.5, 0.02)
    except (AttributeError, RuntimeError, TypeError):  # bad arguments, or a store with no check
        pass
    return True
