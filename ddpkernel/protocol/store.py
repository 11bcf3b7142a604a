"""The keys through which ranks on several hosts meet. The front keeps them, and never waits."""

from msgspec import Struct

# With --check each operation leaves one, and no rank is this far behind another.
_MOST_COMPARED = 100_000


class Query(Struct, frozen=True, array_like=True):
    number: int  # comes back with the answer
    verb: str
    keys: tuple[str, ...]
    value: bytes = b""
    expected: bytes = b""


class Refusal(Struct, frozen=True):
    reason: str


Answer = tuple[int, bytes | int | list[tuple[str, bytes]] | Refusal | None]


def group_prefix(key: str) -> str:
    """The run, the repair and the group that a key begins with."""
    return "/".join(key.split("/", 3)[:3]) + "/"


class Table:
    # Its verbs mean what they do in torch.distributed.Store, and `list` gives a group's keys.

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._compared: dict[str, None] = {}
        self._by_group: dict[str, list[str]] = {}  # the keys that were set, in their order

    def answer(self, query: Query) -> Answer:
        try:
            return query.number, self._apply(query)
        except ValueError:
            return query.number, Refusal(f"The value of {query.keys[0]} is no whole number.")

    def _apply(self, query: Query) -> bytes | int | list[tuple[str, bytes]] | None:
        values = self._values
        if query.verb == "check":
            return int(all(key in values for key in query.keys))
        if query.verb == "count":
            return len(values)
        [key] = query.keys
        if query.verb == "delete":
            return int(values.pop(key, None) is not None)
        if query.verb == "list":
            later = self._by_group.get(key, [])[int(query.value) :]
            return [(name, values[name]) for name in later if name in values]
        if query.verb == "set":
            if key not in values:
                self._by_group.setdefault(group_prefix(key), []).append(key)
            values[key] = query.value
        elif query.verb == "add":
            values[key] = b"%d" % (int(values.get(key, 0)) + int(query.value))
        elif query.verb == "compare":
            return self._compare(key, query.expected, query.value)
        return values.get(key)

    def _compare(self, key: str, expected: bytes, value: bytes) -> bytes:
        if self._values.get(key, b"") != expected:
            return self._values.get(key, expected)
        self._values[key], self._compared[key] = value, None
        if len(self._compared) > 2 * _MOST_COMPARED:
            for old in list(self._compared)[:_MOST_COMPARED]:
                del self._compared[old]
                self._values.pop(old, None)
        return value
