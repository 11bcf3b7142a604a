"""The front's store, as torch.distributed expects one. Unlike a TCPStore, it is encrypted and
authenticated, and no host's loss takes it along."""

import itertools
import threading
from typing import Any

import msgspec
import torch.distributed as dist
import zmq

from ddpkernel.compat import curve
from ddpkernel.protocol.hosts import KEEPALIVE, StoreAddress
from ddpkernel.protocol.store import Answer, Query, Refusal
from ddpkernel.rank.collectives.polled_store import PolledStore


class RemoteStore(PolledStore):
    def __init__(self, address: StoreAddress) -> None:
        super().__init__()
        self._socket = curve.client(zmq.Context.instance(), address.server_key, **KEEPALIVE)
        self._socket.connect(address.url)
        self._lock = threading.Lock()
        self._numbers = itertools.count()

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

    def fetch(self, key: str, prefix: str, skip: int) -> dict[str, bytes]:
        if prefix:
            return dict(self._ask("list", [prefix], str(skip)))
        return {} if (value := self._ask("get", [key])) is None else {key: value}

    def set(self, key: str, value: str | bytes) -> None:
        self._ask("set", [key], value)

    def add(self, key: str, value: int) -> int:
        return int(self._ask("add", [key], str(value)))

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        return bytes(self._ask("compare", [key], desired, expected))

    def check(self, keys: list[str]) -> bool:
        return bool(self._ask("check", keys))

    def delete_key(self, key: str) -> bool:
        return bool(self._ask("delete", [key]))

    def num_keys(self) -> int:
        return int(self._ask("count", []))
