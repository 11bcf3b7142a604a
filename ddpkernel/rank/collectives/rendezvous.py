"""Where ranks meet to make a group. Every wait here can be called off."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from ddpkernel.protocol.hosts import RankSpec
from ddpkernel.rank.collectives.polled_store import PolledFileStore
from ddpkernel.rank.collectives.remote_store import RemoteStore
from ddpkernel.rank.frames import start_service_thread

T = TypeVar("T")

# Never a reason to fail: a slow or paused rank is waited for, and a deadlock is diagnosed.
PATIENCE = timedelta(days=20)


class Rendezvous:
    """Uses a file in memory, or the front's store. Anyone could write to a TCPStore.

    The file has no name, so that nothing which cleans up temporary files can take it away.
    """

    def __init__(self, spec: RankSpec, file: int, give_up_if_halted: Callable[[], None]) -> None:
        self._run, self._give_up_if_halted = spec.run, give_up_if_halted
        remote = RemoteStore(spec.store) if spec.store else None
        self._root = remote or dist.FileStore(f"/proc/self/fd/{file}", -1)
        self._polled = remote or PolledFileStore(self._root)
        self.epoch = -1
        self.enter(0)

    def enter(self, epoch: int) -> None:
        """Each repair starts afresh, so that nothing is left of a meeting that failed."""
        if epoch != self.epoch:
            self.epoch = self._polled.epoch = epoch
            self._store = dist.PrefixStore(f"{self._run}/{epoch}", self._root)
            self._store.set_timeout(PATIENCE)

    def store(self, key: str, backend: str = "") -> Any:
        # NCCL's own threads use its store, and had better not need the GIL.
        root = self._polled if backend == "gloo" else self._root
        store = dist.PrefixStore(f"{self._run}/{self.epoch}/{key}", root)
        store.set_timeout(PATIENCE)
        return store

    def connecting(self, key: str) -> contextlib.AbstractContextManager[None]:
        return self._polled.connecting(f"{self._run}/{self.epoch}/{key}/")

    def meet(self, key: str, size: int) -> None:
        """Waits here, because a rank that waits inside the backend can't be released."""
        self.meet_all({key: size})

    def meet_all(self, sizes: Mapping[str, int]) -> None:
        """Arrives at every meeting before it waits for any, so that their order can't matter."""
        store = self._store
        for key, size in sizes.items():
            if store.add(f"arrived/{key}", 1) >= size:
                store.set(f"met/{key}", "")
        self.wait_until(lambda: store.check([f"met/{key}" for key in sizes]))

    def wait_until(self, condition: Callable[[], bool]) -> None:
        pause = 0.0001
        while not condition():
            self._give_up_if_halted()
            time.sleep(pause)
            pause = min(pause * 1.5, 0.02)

    def run_abandonable(self, function: Callable[[], T], seconds: float = math.inf) -> T:
        """Runs it on a thread that can be left behind, should it hang or a peer die."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(function())
            except BaseException as error:
                outcome.set_exception(error)

        thread = start_service_thread("abandonable", run)
        deadline = time.monotonic() + seconds
        while not outcome.done():
            self._give_up_if_halted()
            if time.monotonic() > deadline:
                raise TimeoutError(f"it did not finish in {seconds:.0f} s")
            thread.join(0.02)
        return outcome.result()

    def agrees(self, key: str, code: int) -> bool:
        """Whether the first rank to reach this operation gave the same code. It never waits."""
        return bool(self._store.compare_set(f"check/{key}", "", str(code)) == str(code).encode())

    def retract(self, key: str) -> None:
        self._store.delete_key(f"check/{key}")
