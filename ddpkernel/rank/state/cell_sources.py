"""Carries the cells that defined copied code, for tracebacks, inspect and debuggers."""

import linecache
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from IPython import get_ipython

from ddpkernel.rank import frames


class CellSource(NamedTuple):
    lines: list[str]
    number: int | None


def collect(files: Iterable[str]) -> dict[str, CellSource]:
    numbers = get_ipython().compile.numbers
    cells = (file for file in files if file in frames.cell_files)
    return {file: CellSource(linecache.getlines(file), numbers.get(file)) for file in cells}


def remember(cells: Mapping[str, CellSource]) -> None:
    for file, (lines, number) in cells.items():
        if file not in frames.cell_files:
            frames.cell_files[file] = None
            # With no time of change, linecache never looks for it on disk.
            linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
            get_ipython().compile.numbers.update({} if number is None else {file: number})
