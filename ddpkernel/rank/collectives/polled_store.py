"""A store whose waits ask again and again, at first very soon, and can be called off."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch.distributed as dist


class _OnThisThread(threading.local):
    prefix = ""  # of the group that it is connecting
    known: dict[str, bytes]


class PolledStore(dist.Store):
    """Torch calls it from C++, which does not keep it alive: the rendezvous does."""

    def __init__(self) -> None:
        super().__init__()
        self.epoch = 0
        self._thread = _OnThisThread()

    def fetch(self, key: str, prefix: str, skip: int) -> dict[str, bytes]:
        """The key's value if it has one. With a prefix, it may be all under that but the first."""
        raise NotImplementedError

    @contextlib.contextmanager
    def connecting(self, prefix: str) -> Iterator[None]:
        """Meanwhile each member sets its keys once and reads all others', so they come in bulk."""
        self._thread.prefix, self._thread.known = prefix, {}
        try:
            yield
        finally:
            self._thread.prefix, self._thread.known = "", {}

    def get(self, key: str) -> bytes:
        return self._await_value(key, None)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._await_value(key, timeout)

    def clone(self) -> "PolledStore":
        return self

    def _await_value(self, key: str, timeout: timedelta | None) -> bytes:
        prefix = self._thread.prefix if key.startswith(self._thread.prefix) else ""
        known = self._thread.known if prefix else {}

        def has_come() -> bool:
            known.update(self.fetch(key, prefix, len(known)))
            return key in known

        if key not in known:
            self._poll(has_come, timeout)
        return known[key]

    def _poll(self, condition: Callable[[], bool], timeout: timedelta | None) -> None:
        epoch, pause, began = self.epoch, 0.0001, time.monotonic()
        while not condition():
            if self.epoch != epoch:
                raise RuntimeError("This meeting was called off by a repair.")
            if timeout and time.monotonic() - began > timeout.total_seconds():
                raise dist.DistStoreError("Wait timeout")
            time.sleep(pause)
            pause = min(pause * 1.5, 0.05)


class PolledFileStore(PolledStore):
    """A FileStore's own waits sleep for 10 ms at a time, which is most of making a small group."""

    def __init__(self, file: dist.Store) -> None:
        super().__init__()
        self._file = file

    def fetch(self, key: str, prefix: str, skip: int) -> dict[str, bytes]:
        return {key: self._file.get(key)} if self._file.check([key]) else {}

    def set(self, key: str, value: str | bytes) -> None:
        self._file.set(key, value)  # type: ignore[arg-type]

    def add(self, key: str, value: int) -> int:
        return self._file.add(key, value)

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        return self._file.compare_set(key, expected, desired)  # type: ignore[arg-type]

    def check(self, keys: list[str]) -> bool:
        return self._file.check(keys)

    def delete_key(self, key: str) -> bool:
        return self._file.delete_key(key)

    def num_keys(self) -> int:
        return self._file.num_keys()
