"""The front's store, as torch.distributed expects one. Unlike a TCPStore, it is encrypted and
authenticated, and no host's loss takes it along."""

import itertools
import threading
import time
from datetime import timedelta
from typing import Any

import msgspec
import torch.distributed as dist
import zmq

from ddpkernel.compat import curve
from ddpkernel.protocol.hosts import KEEPALIVE, StoreAddress
from ddpkernel.protocol.store import Answer, Query, Refusal


class RemoteStore(dist.Store):
    """Torch calls it from C++, which does not keep it alive: the rendezvous does."""

    def __init__(self, address: StoreAddress) -> None:
        super().__init__()
        self._socket = curve.client(zmq.Context.instance(), address.server_key, **KEEPALIVE)
        self._socket.connect(address.url)
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self.epoch = 0

    def _ask(self, verb: str, keys: list[str], *values: str | bytes) -> Any:
        data = (value.encode() if isinstance(value, str) else value for value in values)
        with self._lock:
            query = Query(next(self._numbers), verb, tuple(keys), *data)
            self._socket.send(msgspec.msgpack.encode(query))
            while True:  # an interrupt may have left an earlier answer unread
                number, result = msgspec.msgpack.decode(self._socket.recv(), type=Answer)
                if number == query.number:
                    break
        if isinstance(result, Refusal):
            raise dist.DistStoreError(result.reason)
        return result

    def _await(self, verb: str, keys: list[str], timeout: timedelta | None = None) -> Any:
        epoch, pause, began = self.epoch, 0.0005, time.monotonic()
        while (result := self._ask(verb, keys)) in (None, 0):
            if self.epoch != epoch:
                raise RuntimeError("This meeting was called off by a repair.")
            if timeout and time.monotonic() - began > timeout.total_seconds():
                raise dist.DistStoreError("Wait timeout")
            time.sleep(pause)
            pause = min(pause * 1.5, 0.05)
        return result

    def set(self, key: str, value: str | bytes) -> None:
        self._ask("set", [key], value)

    def get(self, key: str) -> bytes:
        return bytes(self._await("get", [key]))

    def add(self, key: str, value: int) -> int:
        return int(self._ask("add", [key], str(value)))

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        return bytes(self._ask("compare", [key], desired, expected))

    def check(self, keys: list[str]) -> bool:
        return bool(self._ask("check", keys))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._await("check", keys, timeout)

    def delete_key(self, key: str) -> bool:
        return bool(self._ask("delete", [key]))

    def num_keys(self) -> int:
        return int(self._ask("count", []))

    def clone(self) -> "RemoteStore":
        return self
