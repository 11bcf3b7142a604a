"""Every warning so far, for `%ddp warnings`."""

from dataclasses import dataclass, field

from ddpkernel.protocol.events import Bundle, Warned
from ddpkernel.protocol.ranksets import format_ranks
from ddpkernel.render.ansi import ANSI
from ddpkernel.render.tables import table

_MOST_KEPT = 1000


@dataclass
class _Record:
    location: str
    ranks: set[int] = field(default_factory=set)
    cells: set[int] = field(default_factory=set)
    count: int = 0


class WarningLog:
    def __init__(self) -> None:
        self._records: dict[tuple[str, str], _Record] = {}
        self._unkept = 0

    def add(self, rank: int, warning: Warned, cell: int) -> None:
        key = (warning.category, warning.message)
        if key not in self._records and len(self._records) >= _MOST_KEPT:
            self._unkept += 1
            del self._records[next(iter(self._records))]
        record = self._records.setdefault(key, _Record(warning.location))
        record.ranks.add(rank)
        record.cells.add(cell)
        record.count += 1

    def of_cell(self, cell: int) -> list[str]:
        return [f"{kind}: {text}" for (kind, text), r in self._records.items() if cell in r.cells]

    def bundle(self) -> Bundle:
        if not self._records:
            return {"text/plain": "No warnings so far."}
        rows = [
            (
                format_ranks(record.cells),
                format_ranks(record.ranks),
                str(record.count),
                f"{category}: {' '.join(ANSI.sub('', message).split())}",
            )
            for (category, message), record in sorted(
                self._records.items(), key=lambda item: (min(item[1].cells), min(item[1].ranks))
            )
        ]
        footer = f"{self._unkept} older ones were not kept." if self._unkept else ""
        return table("", ("cell", "ranks", "count", "warning"), rows, footer)
