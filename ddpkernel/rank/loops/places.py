"""A place from which a running cell could go on, and the stack that leads to it."""

import itertools
import types
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ddpkernel.rank import frames
from ddpkernel.rank.loops import routes
from ddpkernel.rank.loops.gradients import GradientNote
from ddpkernel.rank.loops.routes import Route
from ddpkernel.rank.state.notes import Note
from ddpkernel.rank.state.position import Kind, Site

Stack = list[tuple[types.FrameType, int, int]]  # each with its offset and line, outermost first


class Sweep(NamedTuple):
    items: Any
    results: list[Any]


class Way(NamedTuple):
    route: Route
    frames: list[types.FrameType]  # one for each of its legs


class Held(NamedTuple):
    """What one of the user's frames had."""

    code: types.CodeType
    globals: dict[str, Any]
    locals: dict[str, Any]
    loops: dict[Site, Any]
    sweeps: dict[Site, Sweep]


@dataclass
class Place:
    serial: int
    kind: Kind
    steps: int
    issued: int
    since_step: int  # collectives
    note: Note
    step: int  # as the user's optimizer counts
    route: Route | None = None
    held: list[Held] = field(default_factory=list)
    random: dict[str, Any] = field(default_factory=dict)
    gradients: list[GradientNote] = field(default_factory=list)
    top: str = ""  # equal on ranks that are at the top of the same iteration
    in_window: bool = False
    skipped: str = ""  # the lines that going on here leaves out
    repeated: str = ""  # the function that had begun its work, and is called again


def stack_from(top: types.FrameType | None) -> Stack:
    own = (f for f in reversed(frames.users_stack(top)) if not routes.is_kernels(f.f_code))
    return [(frame, frame.f_lasti, frame.f_lineno) for frame in own]


def stack_of(error: BaseException, above: types.FrameType | None) -> Stack:
    """The frames that it has left, below those that it has yet to."""
    # A frame that raises its error again is in the traceback twice.
    by_frame = itertools.groupby(frames.entries(error.__traceback__), lambda one: one.tb_frame)
    left = [(frame, (entry := next(same)).tb_lasti, entry.tb_lineno) for frame, same in by_frame]
    own = (one for one in stack_from(above) + left if not routes.is_kernels(one[0].f_code))
    cells = frames.cell_files
    return list(itertools.dropwhile(lambda one: one[0].f_code.co_filename not in cells, own))
