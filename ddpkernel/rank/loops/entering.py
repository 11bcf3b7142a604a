"""Goes in again at a position: from the cell's statement down through each frame's variant.

A function's variant is called in place of the call that led to it. A statement, a script or a
magic's code is run by IPython as ever, and gets its variant when it is compiled.
"""

import ast
import copy
import sys
import types
from collections.abc import Callable
from typing import Any

from ddpkernel.protocol.continuing import GoOn
from ddpkernel.rank.compat import trainers
from ddpkernel.rank.compat.c10d import untraced
from ddpkernel.rank.loops import routes
from ddpkernel.rank.loops.marking import MARKS_NAME, parsed, placed
from ddpkernel.rank.loops.marks import MARKS as marks
from ddpkernel.rank.loops.marks import Marks
from ddpkernel.rank.loops.redefinitions import carry_over, is_a_script
from ddpkernel.rank.loops.sources import Sources
from ddpkernel.rank.loops.tracker import Loop, Tracker
from ddpkernel.rank.loops.variants import Variant, function_code
from ddpkernel.rank.state import randomness
from ddpkernel.rank.state.cursors import show_again
from ddpkernel.rank.state.position import Frame, Position, Site
from ddpkernel.rank.state.undo import Undo

# These give the notebook nothing of what the function returns.
_LAUNCHERS = ("notebook_launcher", "spawn", "start_processes")


class Entering:
    def __init__(self, position: Position, sources: Sources, tracker: Tracker) -> None:
        """Raises NoWay. It changes nothing."""
        self._position, self._sources, self._tracker = position, sources, tracker
        scripts = {frame.scope.file for frame in position.frames if is_a_script(frame)}
        carried = [carry_over(frame, sources, scripts) for frame in position.frames]
        self.remarks = [one.remark for one in carried if one.remark]
        self._ahead: list[tuple[Frame, Any]] = []
        for frame, anyway, _ in carried:
            ends_at = position.kind if frame is carried[-1].frame else ""
            self._ahead.append(
                (frame, Variant(frame, sources.callees_in(frame.scope.file), ends_at, anyway).tree)
            )
        self._frame: Frame | None = None  # that is being entered
        self._results: list[Any] = []  # of a comprehension, which it is yet to be given again
        self._script_variables: dict[str, Any] = {}
        # A `with` that is entered again must not count twice, as accelerate's accumulate() would.
        self._counters = Undo()
        self.first_statement = self._ahead[0][0].statement if self._ahead else None
        # Both are set by handlers.py. The code from `tree_for` calls the first.
        self.prepare: Callable[[], None] = lambda: None
        self.on_arrival: Callable[[], None] = lambda: None

    def go_back(self, order: GoOn, namespace: dict[str, Any]) -> None:
        position, undo = self._position, self._position.undo
        scripts = [
            f.globals for f in position.frames if is_a_script(f) and f.globals is not namespace
        ]
        for script in scripts:  # %run has made them variables, which the user may have changed
            script.update({n: namespace[n] for n in script if n in namespace and n[:2] != "__"})
        replaced = {id(one.since): one.now for one in undo.changed_by_the_user()}
        undo.adopt_the_users_changes()
        undo.apply()
        for cursor, count in undo.cursors:
            cursor.count = count
            cursor.replace_sources(replaced)
        if order.skip is not None:
            undo.cursors[order.skip[0]][0].skipped.add(order.skip[1])
        for cursor, _ in undo.cursors:
            if cursor.can_be_made_again and (
                not cursor.holds(cursor.count) or (order.reloads and not cursor.is_plain)
            ):
                cursor.make_again()
        if any(cursor.has_side_effects for cursor, _ in undo.cursors):
            undo.apply()
        undo.set_generators()
        for frame in position.frames:
            trainers.show_progress_anew(frame.locals.get("self"))
        self._script_variables = dict(scripts[0]) if scripts else {}
        self._counters = undo.scalars_as_they_are()

    # For the compiler

    def tree_for(self, tree: Any) -> Any:
        """What to compile in its place. Code above it does not run."""
        frame, variant = self._ahead[0]
        if _text(tree) != _text(frame.scope.node):
            nothing = ast.Constant(None) if isinstance(tree, ast.Expression) else [ast.Pass()]
            return ast.fix_missing_locations(_like(tree, nothing))
        del self._ahead[0]
        is_first, self._frame = self._frame is None, frame
        if is_first:
            [call] = parsed(f"{MARKS_NAME}.entering.prepare()").body
            return _like(tree, [placed(call, tree.body[0]), *variant.body])
        return _like(tree, variant.body)

    def code_for_a_script(self) -> types.CodeType:
        text = f"from {Marks.__module__} import MARKS as {MARKS_NAME}; "
        text += f"{MARKS_NAME}.entering.run_script()"
        return compile(text, __file__, "exec")

    # Called by variants

    @untraced
    def run_script(self) -> None:
        """With the globals that its functions have, which %run has just emptied."""
        self._frame, variant = self._ahead.pop(0)
        scope, namespace = self._frame.scope, self._frame.globals
        namespace.update(self._script_variables, **{MARKS_NAME: marks})
        namespace.setdefault("__file__", scope.file)
        code = compile(variant, scope.file, "exec", dont_inherit=True)
        self._script_variables = {}
        exec(self._sources.remember(code, scope), namespace)

    @untraced
    def enter(self, called: str) -> Any:
        if self._results:
            if len(self._results) == 1 and not self._ahead:  # it was between two of them
                self._arrive()
            return self._results.pop(0)
        function, arguments = self._next_function()
        made = arguments[:1] if function.__name__ == "__init__" != called else []
        try:
            result = _call(function, arguments)
        finally:
            if called == "notebook_launcher":  # as if its processes had ended
                for state in trainers.accelerates_states():
                    state.clear()
        return made[0] if made else None if called in _LAUNCHERS else result

    def _next_function(self) -> tuple[Any, list[Any]]:
        frame, variant = self._ahead.pop(0)
        self._frame, values = frame, frame.locals
        first = routes.parameters_of(frame.scope.node)[:1]
        cells = {"__class__": types.CellType(), **frame.cells}
        shared = [name for name in frame.cells if name not in (*first, "__class__")]
        given = [*first, *(n for n in values if n not in (*first, *cells) and n.isidentifier())]
        for name in cells.keys() & values.keys():
            cells[name].cell_contents = values[name]
        code = self._sources.remember(function_code(variant, frame, given, shared), frame.scope)
        frame.globals.setdefault(MARKS_NAME, marks)
        closure = tuple(cells[name] for name in code.co_freevars)
        function = types.FunctionType(code, frame.globals, code.co_name, None, closure)
        return function, [values.get(name) for name in given]

    @untraced
    def loop(self, about: tuple[Site, Any], is_last: bool) -> Loop:
        assert self._frame is not None
        loop = self._tracker.begin_loop(sys._getframe(1), *about, self._frame.loops[about[0]])
        if is_last:
            loop.is_entered = True
            self._arrive()
        else:
            loop.lends_an_item, loop.steps, loop.tops = True, -1, 1
        return loop

    @untraced
    def sweep(self, site: Site) -> Any:
        assert self._frame is not None
        items, results = self._frame.sweeps[site]
        self._results = list(results)
        return self._tracker.begin_sweep(sys._getframe(1), site, items)

    @untraced
    def bar(self, bar: Any) -> Any:
        show_again(bar, bar.n)
        return bar

    @untraced
    def arrive(self, site: Site) -> None:
        self._arrive()
        self._tracker.before_statement(sys._getframe(1), site)

    def _arrive(self) -> None:
        self._counters.apply()
        self._counters = Undo()
        randomness.go_back_to_defaults(self._position.random)
        self._tracker.arrived()
        marks.entering, self._frame = None, None
        del self._position  # or it would keep what the run lets go of
        self.on_arrival()


@untraced
def _call(function: Any, arguments: list[Any]) -> Any:
    return function(*(arguments.pop(0) for _ in range(len(arguments))))


def _text(tree: Any) -> list[str]:
    body = tree.body if type(tree.body) is list else [tree.body]
    return [ast.dump(getattr(one, "value", one) if type(one) is ast.Expr else one) for one in body]


def _like(tree: Any, body: Any) -> Any:
    other = copy.copy(tree)
    other.body = body
    return other
