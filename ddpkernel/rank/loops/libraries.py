"""Trainer's and Lightning's own loops get marks too, and go on as the user's do.

Their own resume would not be exact: Lightning's starts the epoch's data again, and Trainer's
forgets the loss since its last log.
"""

import ast
import re
from collections.abc import Iterable
from typing import Any

from ddpkernel.rank.compat import trainers
from ddpkernel.rank.loops.calls import Callees, calls_in, name_of
from ddpkernel.rank.loops.marking import mark_function

_LIGHTNING = r"/(lightning/pytorch|pytorch_lightning)/"
# The files whose frames may lie between a cell and the loop.
_ON_THE_WAY = re.compile(
    rf"(/transformers/trainer|/trl/\w+/\w+|{_LIGHTNING}(trainer/(trainer|call)|loops/(fit|training_epoch)_loop))\.py$"
)
_WITH_LOOPS = re.compile(
    rf"(/transformers/trainer|{_LIGHTNING}loops/(fit|training_epoch)_loop)\.py$"
)
_MARKED = ("_inner_training_loop", "_run_epoch", "run", "advance", "on_advance_end")
_TRAINING = re.compile(
    r"step|_run_epoch|advance|(automatic|manual)_optimization\.run|epoch_loop\.run"
)


class _Callees(Callees):
    def may_train(self, node: ast.AST) -> bool:
        owners = ((name_of(getattr(call.func, "value", call)), call) for call in calls_in(node))
        names = (name for o, call in owners for name in (name_of(call), f"{o}.{name_of(call)}"))
        return any(map(_TRAINING.fullmatch, names))


CALLEES = _Callees()


def is_on_the_way(file: str) -> bool:
    return bool(_ON_THE_WAY.search(file))


def has_loops(file: str) -> bool:
    return bool(_WITH_LOOPS.search(file))


def mark(module: ast.Module) -> None:
    """In place, and only a few methods, since these files are long."""
    for kind in (one for one in module.body if isinstance(one, ast.ClassDef)):
        for method in (one for one in kind.body if getattr(one, "name", "") in _MARKED):
            mark_function(method, CALLEES)


def own_step(selves: Iterable[Any]) -> tuple[Any, int] | None:
    """The library's optimizer and its count of steps, from the `self` of frames on the way."""
    return next(filter(None, map(trainers.optimizer_and_step, selves)), None)
