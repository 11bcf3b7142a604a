"""Follows displays that can be updated, from the ranks' own ids to the outputs on the page."""

from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import TypeVar

from ddpkernel.output.units import Message, Rich, digest_and_size
from ddpkernel.protocol.events import Bundle, Display
from ddpkernel.protocol.ranksets import Ranks, format_ranks
from ddpkernel.render.bundles import is_plain, labelled_plain, stacked
from ddpkernel.render.labels import alike

K = TypeVar("K")
V = TypeVar("V")

_MOST_FOLLOWED = 10_000


@dataclass
class _Slot:
    """One output on the page, which several ranks may share."""

    content: dict[int, Rich]
    labelled: bool


class Displays:
    """Lives as long as the kernel, since a cell may update an earlier cell's display."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._names: OrderedDict[tuple[int, str], str] = OrderedDict()
        self._slots: OrderedDict[str, dict[str, _Slot]] = OrderedDict()
        self._latest: OrderedDict[tuple[int, str], Rich] = OrderedDict()
        self._occurrences: Counter[tuple[int, str]] = Counter()
        self._cell = 0
        self._changed: dict[str, _Slot] = {}
        self._moved: OrderedDict[str, str] = OrderedDict()

    def next_cell(self) -> None:
        self._cell += 1
        self._occurrences.clear()

    def unit(self, rank: int, display: Display) -> Rich:
        """Ids are random on each rank, so a display is renamed after what it first showed."""
        (digest, size), name = digest_and_size(display), None
        if display.display_id is not None:
            name = self._names.get((rank, display.display_id))
            if name is None:
                self._occurrences[rank, digest] += 1
                name = f"{self._prefix}{digest}-{self._cell}-{self._occurrences[rank, digest]}"
            _remember(self._names, (rank, display.display_id), name)
        unit = Rich(display.kind, digest, name, display.data, display.metadata, size)
        if name is not None:
            _remember(self._latest, (rank, name), unit)
            for page_id, slot in self._slots.get(name, {}).items():
                if rank in slot.content:
                    slot.content[rank] = unit
                    self._changed[page_id] = slot
        return unit

    def place(self, ranks: Ranks, unit: Rich, labelled: bool) -> Bundle:
        """Notes that the unit goes on the page. Returns its latest content, with its id there."""
        name = unit.display_id or ""
        page_id = f"{name}-{format_ranks(ranks)}"
        slot = _Slot({rank: self._latest.get((rank, name), unit) for rank in ranks}, labelled)
        _remember(self._slots, name, {**self._slots.get(name, {}), page_id: slot})
        return _content(page_id, slot)

    def move(self, page_id: str, to: str) -> None:
        """It has stayed in a display that had an id already."""
        _remember(self._moved, page_id, to)

    def take_updates(self) -> list[Message]:
        changed, self._changed = self._changed, {}
        return [
            Message("update_display_data", _content(self._moved.get(page_id, page_id), slot))
            for page_id, slot in changed.items()
        ]


def _remember(cache: OrderedDict[K, V], key: K, value: V) -> None:
    cache[key] = value
    cache.move_to_end(key)
    if len(cache) > _MOST_FOLLOWED:
        cache.popitem(last=False)


def _content(page_id: str, slot: _Slot) -> Bundle:
    variants = alike(slot.content, lambda unit: unit.digest)
    ranks, first = variants[0]
    data, metadata = first.data, first.metadata
    if len(variants) > 1:
        data, metadata = stacked([(ranks, unit.data) for ranks, unit in variants]), {}
    elif slot.labelled and is_plain(data):
        data = {"text/plain": labelled_plain(ranks, data)}
    return {"data": data, "metadata": metadata, "transient": {"display_id": page_id}}
