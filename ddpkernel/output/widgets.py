"""Merges what the ranks' copies of one Output widget hold, as a cell's output is merged."""

from collections.abc import Iterator, Mapping
from typing import Any

from ddpkernel.output.cell import CellOutput
from ddpkernel.output.displays import Displays
from ddpkernel.protocol.events import Display, Output, Write
from ddpkernel.protocol.ranksets import Ranks

Outputs = list[dict[str, Any]]  # as a notebook stores them

_MOST_TEXT = 1_000_000


def merged_outputs(by_rank: Mapping[int, Outputs], holders: Ranks) -> Outputs:
    first = by_rank[min(by_rank)]
    alike = len(by_rank) == len(holders) and all(other == first for other in by_rank.values())
    if alike or (first and all(map(_is_progress, first))):
        return first
    cell = CellOutput("", 0, _MOST_TEXT, False, Displays())
    cell.begin(holders)
    for rank, outputs in by_rank.items():
        cell.add(rank, (event for output in outputs for event in _events(output)), 0.0)
    cell.end(lambda: "[...]\n")
    return [
        {
            "output_type": kind,
            **{key: value for key, value in content.items() if key != "transient"},
        }
        for kind, content in cell.finish()
    ]


def _is_progress(output: dict[str, Any]) -> bool:
    """Rich draws its bars in an Output widget, and no two ranks' are alike for long."""
    return "\u2501" in str(output.get("data", {}).get("text/plain", ""))


def _events(output: dict[str, Any]) -> Iterator[Output]:
    if "data" in output:
        yield Display("display_data", output["data"], output.get("metadata", {}))
    elif "text" in output:
        for line in str(output["text"]).splitlines(keepends=True):
            yield Write("stderr" if output.get("name") == "stderr" else "stdout", line)
    else:
        yield Write("stderr", "\n".join([*output.get("traceback", ()), ""]))
