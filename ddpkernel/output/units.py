"""The units of merging: one print call, descriptor line, display or warning."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ddpkernel.model.events import Bundle, Display

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_TIMING = re.compile(r"[\d:]+(<[\d:?]+)?, +[\d.?]+ ?(\S*/s|s/\w+)| +$")
_WIDGET = "application/vnd.jupyter.widget-view+json"


class Bar(str):
    """A progress bar's text. Bars that differ only in their timing are the same bar."""

    def __eq__(self, other: object) -> bool:
        return type(other) is Bar and _TIMING.sub("", self) == _TIMING.sub("", other)

    def __hash__(self) -> int:
        return hash(_TIMING.sub("", self))


class Text(NamedTuple):
    stream: str
    text: str


@dataclass(frozen=True)
class Rich:
    kind: str
    digest: str
    display_id: str | None
    data: Bundle = field(compare=False)
    metadata: Bundle = field(compare=False)


@dataclass(frozen=True)
class Notice:
    """A warning. It is the same warning wherever it was raised."""

    category: str
    message: str
    location: str = field(compare=False)


Unit = Text | Rich | Notice


class Message(NamedTuple):
    """An iopub message to publish."""

    type: str
    content: dict[str, Any]


def digest_of(display: Display) -> str:
    data = {_WIDGET: display.data[_WIDGET]} if _WIDGET in display.data else dict(display.data)
    if isinstance(data.get("text/plain"), str):
        # Or the result of plt.plot would show once for each rank.
        data["text/plain"] = _ADDRESS.sub("", data["text/plain"])
    encoded = json.dumps([data, display.metadata], sort_keys=True).encode()
    return hashlib.blake2b(encoded, digest_size=12).hexdigest()
