"""Every rank numbers its frames and variables from 1, so a client sees them with the rank in."""

from typing import Any

_SLOTS = 8192
IDLE = _SLOTS // 2  # added to the rank, for the variables of one that is not stopped
_REFERENCES = ("frameId", "variablesReference", "srcFrameId")


def outward(number: int, slot: int) -> int:
    return number * _SLOTS + slot if number else 0


def mark(body: Any, slot: int) -> Any:
    """A response's body, with its variable references as the client sees them."""
    if isinstance(body, list):
        return [mark(item, slot) for item in body]
    if not isinstance(body, dict):
        return body
    return {
        key: outward(value, slot) if key == "variablesReference" else mark(value, slot)
        for key, value in body.items()
    }


def inward(arguments: dict[str, Any]) -> tuple[int | None, dict[str, Any]]:
    """The slot that a request is about, if any, and its arguments as that rank knows them."""
    slot, own = None, dict(arguments)
    for key in _REFERENCES:
        if isinstance(own.get(key), int) and own[key]:
            own[key], slot = divmod(own[key], _SLOTS)
    return slot, own
