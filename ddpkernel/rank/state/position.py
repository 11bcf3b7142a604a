"""Where a training cell can go on. It goes into saves, so these fields are part of their format."""

import ast
import copyreg
import types
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ddpkernel.rank.state.undo import Undo

POSITION = "<position>"  # its entry in a save
Site = tuple[int, int]  # a line and a column
# At the top of a loop, before a statement, between a comprehension's results, or at the end.
Kind = Literal["top", "statement", "result", "end"]

# All syntax trees share these nodes, and IPython's tracebacks give each a `parent`. Through that, a
# copy or a pickle of any tree would take along the whole of the last file in a traceback.
for _base in (ast.expr_context, ast.operator, ast.unaryop, ast.boolop, ast.cmpop):
    for _kind in _base.__subclasses__():
        copyreg.pickle(_kind, lambda node: (type(node), ()))


class Scope(NamedTuple):
    """The syntax of a function, a script, or a statement of a cell, without its marks."""

    node: Any
    file: str
    qualified_name: str = ""  # of a function
    is_a_file: bool = False  # as a script is


@dataclass
class Frame:
    scope: Scope
    statement: Site  # where it begins
    call: Site | None  # where the call in it ends that leads to the next frame, if a function's
    home: Any  # the module whose globals it has, or else those
    locals: dict[str, Any] = field(default_factory=dict)
    cells: dict[str, types.CellType] = field(default_factory=dict)  # that closures share with it
    loops: dict[Site, Any] = field(default_factory=dict)  # each one's cursor. A `while` has none
    sweeps: dict[Site, tuple[Any, list[Any]]] = field(default_factory=dict)  # items and results

    @property
    def globals(self) -> dict[str, Any]:
        return vars(self.home) if isinstance(self.home, types.ModuleType) else self.home


@dataclass
class Position:
    cell: str  # as it was typed
    count: int
    lines: tuple[int, int]  # the part of it
    kind: Kind
    frames: list[Frame] = field(default_factory=list)  # the outermost first
    undo: Undo = field(default_factory=Undo)
    random: dict[str, Any] = field(default_factory=dict)
    drawn: tuple[str, ...] = ()  # the generators among those that the run draws from
    step: int = 0
    where: str = ""  # as in "epoch 3, batch 7"
    differs: list[str] = field(default_factory=list)  # from an undisturbed run, or may
    reads: tuple[str, ...] = ()  # the variables that the rest of the run names
    failed_batch: tuple[int, int] | None = None  # which of the undo's cursors gave it, and when
    is_after_error: bool = False
    optimizers: list[Any] = field(default_factory=list)
    layouts: dict[str, list[list[int]]] = field(default_factory=dict)  # as in Contents
