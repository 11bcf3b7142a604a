"""The way from a cell's statement down to one place in the code, as its syntax has it."""

import ast
import dis
import inspect
import itertools
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from ddpkernel.rank import frames
from ddpkernel.rank.loops import calls, libraries, repeats
from ddpkernel.rank.loops.calls import COMPREHENSIONS, LOOPS, Callees, name_of
from ddpkernel.rank.loops.marking import (
    MARKS_NAME,
    blocks_of,
    expressions_of,
    is_resumable,
    marked,
    site_of,
)
from ddpkernel.rank.loops.sources import Sources
from ddpkernel.rank.state.position import Scope, Site
from ddpkernel.rank.statements.uses import names_in

# These only pass a call on, even where they do so in a loop.
_PASSING = (
    "/ipykernel/zmqshell.py",
    "/launchers/",
    "/IPython/",
    "/decorator.py",  # around the magics of IPython 7
    "/decorator/",
    "/click/",
    "/fire/",
    "/hydra/",
    "/absl/",
    "/typer/",
    "/elastic/",
    "runpy",
)
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_LONGEST_QUOTE = 40
_READ_THE_VALUE = ("item", "detach", "data", "shape", "size", "argmax")


class NoWay(Exception):
    """The text says why a run can't go on from there."""


class Call(NamedTuple):
    """A frame, and the instruction at which it stands."""

    code: types.CodeType
    offset: int
    line: int
    loops: tuple[Site, ...]  # its marked ones that are running, and its comprehensions


class Leg(NamedTuple):
    """One of the user's frames."""

    at: int  # among the calls
    scope: Scope
    path: tuple[ast.stmt, ...]  # from its outermost statement to the one that runs
    call: ast.Call | None

    @property
    def loops(self) -> list[Any]:
        return [node for node in self.path if isinstance(node, LOOPS)]


class Route(NamedTuple):
    legs: tuple[Leg, ...]
    remarks: tuple[str, ...]  # on how going in again differs from the first time
    needs_graphs_of: frozenset[str]  # the variables that a backward in this iteration may reach


def is_function(code: types.CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_OPTIMIZED)


def is_comprehension(code: types.CodeType) -> bool:
    return code.co_name in _COMPREHENSIONS


def find(sources: Sources, stack: Sequence[Call], site: Site | None) -> Route:
    """`stack` begins with the outermost. With no `site`, its last user's frame says where it is."""
    own = [at for at, call in enumerate(stack) if sources.knows(call.code)]
    own = [at for at in own if not is_comprehension(stack[at].code)]
    remarks = []
    for at, call in enumerate(stack):
        file, name = call.code.co_filename, call.code.co_name
        if at in own or is_comprehension(call.code) or any(part in file for part in _PASSING):
            continue
        if _is_in_a_loop(call) or (name == "_call_impl" and at < own[-1]):
            raise NoWay(f"its loop is inside {_library_of(file)}'s {name}()")
        remarks += [f"it goes on without {_library_of(file)}'s {name}()"] * (at < own[-1])
    legs = [
        _leg(sources, stack, at, None if at == own[-1] else following, site)
        for at, following in zip(own, [*own[1:], 0], strict=True)
    ]
    for leg in (one for one in legs if not libraries.is_on_the_way(one.scope.file)):
        if again := _computed_again(leg, stack[leg.at].loops, sources.callees, site):
            remarks.append(f"`{ast.unparse(again):.{_LONGEST_QUOTE}}` is computed again")
    return Route(tuple(legs), tuple(remarks), _with_graphs(sources, legs))


def _computed_again(
    leg: Leg, running: Collection[Site], callees: Callees, site: Site | None
) -> ast.AST | None:
    """The first such part of the statement that it enters. Raises NoWay if one may train."""
    if site and not leg.call:
        return None
    statement = leg.path[-1] if leg.path else leg.scope.node
    sweeps = (one for one in expressions_of(statement) if isinstance(one, COMPREHENSIONS))
    sweep = next((one for one in sweeps if site_of(one) in running), None)
    if not (part := sweep or leg.call):
        return None
    found = list(repeats.computed_before(statement, part, callees))
    others = repeats.trainings_in(sweep, callees)[1:] if sweep else []
    if others or any(map(callees.may_train, found)):
        raise NoWay(f"line {part.lineno} has more than one call that may train")
    found += repeats.computed_for_each(sweep, callees) if sweep else ()
    return found[0] if found else None


def _leg(
    sources: Sources, stack: Sequence[Call], at: int, following: int | None, site: Site | None
) -> Leg:
    call = stack[at]
    name = f"{call.code.co_name}()" if is_function(call.code) else "its code"
    if call.code.co_flags & _SUSPENDS:
        raise NoWay(f"{name} is a generator or a coroutine")
    if (scope := sources.scope_of(call.code)) is None:
        raise NoWay(f"the source of {name} can't be found")
    callee = "" if following is None else stack[following].code.co_name
    place = site if following is None and site else _place_of(call, scope.node, callee)
    path = path_to(scope.node, place)
    if not (path or isinstance(scope.node, ast.Expression | ast.Lambda)):
        raise NoWay(f"the source of {name} has changed")
    for node, inner in itertools.pairwise(path):
        is_in_body = any(inner is one for one in getattr(node, "body", ()))
        is_in_else = any(inner is one for one in getattr(node, "orelse", ()))
        if not (is_in_body or (is_in_else and not isinstance(node, LOOPS))):
            raise NoWay(f"line {inner.lineno} is in an `except`, `finally`, `else` or `case` block")
        if isinstance(node, LOOPS) and site_of(node) not in call.loops:
            raise NoWay(f"the loop at line {node.lineno} was not known to train when it began")
    if following is None or not is_function(stack[following].code):
        return Leg(at, scope, path, None)
    statement = path[-1] if path else scope.node
    made = _call_in(statement, call, callee)
    for sweep in (one for one in expressions_of(statement) if isinstance(one, COMPREHENSIONS)):
        if any(made is one for one in ast.walk(sweep)) and site_of(sweep) not in call.loops:
            raise NoWay(
                f"the comprehension at line {sweep.lineno} can't go through its items again, "
                "as a `for` loop could"
            )
    if isinstance(statement, LOOPS):
        raise NoWay(f"it trains in the head of the loop at line {statement.lineno}")
    return Leg(at, scope, path, made)


def _span(call: Call) -> tuple[Any, ...]:
    """Its first and last line, and their columns. Python 3.10 knows only the line."""
    positions: Any = getattr(call.code, "co_positions", tuple)()
    span = next(itertools.islice(positions, max(call.offset, 0) // 2, None), (None,))
    return (call.line, call.line, None, None) if None in span else span


def _place_of(call: Call, scope: ast.AST, callee: str) -> tuple[int, int | None]:
    line, _, column, _ = _span(call)
    if column is None and callee:
        simple = [one for one in _statements_on(scope, line) if not any(blocks_of(one))]
        if len(simple) > 1:
            naming = [one for one in simple if callee in map(name_of, expressions_of(one))]
            if len(naming) != 1:
                raise NoWay(f"line {line} has no single call that leads to {callee}()")
            return site_of(naming[0])
    return line, column


def _statements_on(scope: ast.AST, line: int) -> list[ast.stmt]:
    """Of a compound statement, only its first line counts."""
    return [
        node
        for node in ast.walk(scope)
        if isinstance(node, ast.stmt)
        and node.lineno <= line <= (node.lineno if any(blocks_of(node)) else node.end_lineno or 0)
    ]


def path_to(scope: ast.AST, place: tuple[int, int | None]) -> tuple[ast.stmt, ...]:
    line, column = place
    for node in (node for block in blocks_of(scope) for node in block):
        end = (node.end_lineno or 0, node.end_col_offset or 0)
        if (node.lineno <= line <= end[0]) if column is None else site_of(node) <= place < end:
            is_whole = isinstance(node, ast.FunctionDef | ast.ClassDef) or site_of(node) == place
            return (node, *(() if is_whole else path_to(node, place)))
    return ()


def end_of(call: Any) -> Site:
    return call.end_lineno, call.end_col_offset


def _call_in(statement: ast.AST, call: Call, callee: str) -> ast.Call:
    found = [one for one in expressions_of(statement) if isinstance(one, ast.Call)]
    _, line, _, column = _span(call)
    passes_it = [one for one in found if callee in map(name_of, one.args)]
    choices = [one for one in found if end_of(one) == (line, column)]
    named = [one for one in found if name_of(one) == callee]
    for candidates in (choices, named, passes_it, found):
        if len(candidates) == 1:
            return candidates[0]
    raise NoWay(f"line {call.line} has no single call that leads to {callee}()")


def _is_in_a_loop(call: Call) -> bool:
    jumps = (
        one for one in dis.get_instructions(call.code) if one.opcode in dis.hasjrel + dis.hasjabs
    )
    # From Python 3.12, a handler lies at the code's end and jumps back too.
    back = (one for one in jumps if not one.opname.endswith("NO_INTERRUPT"))
    return any(one.argval <= call.offset <= one.offset and _is_loop(call, one) for one in back)


def _is_loop(call: Call, jump: dis.Instruction) -> bool:
    between = (i for i in dis.get_instructions(call.code) if call.offset < i.offset < jump.offset)
    names = [one.opname for one in between]
    return "PUSH_EXC_INFO" not in names or not any(n.startswith("RETURN") for n in names)


def _library_of(file: str) -> str:
    return file.rpartition("-packages/")[2].partition("/")[0] or "a library"


def remaining(leg: Leg, whole: bool = False) -> Iterator[ast.stmt]:
    """From the statement that runs to the end of the iteration, or of the `whole` frame."""
    holders = [leg.scope.node, *leg.path[:-1]]
    for holder, node in reversed(list(zip(holders, leg.path, strict=False))):
        block = next(one for one in blocks_of(holder) if any(node is other for other in one))
        at = next(at for at, other in enumerate(block) if other is node)
        yield from block[at + (node is not leg.path[-1] or leg.call is not None) :]
        if isinstance(holder, LOOPS) and not whole:
            return


def read_later(leg: Leg) -> set[str]:
    """The names that the rest of the frame may read, in any later iteration too."""
    heads = [one for one in leg.path if isinstance(one, ast.With | ast.Try)]
    nodes = [*leg.loops[:1], *leg.path[-1:], *remaining(leg, whole=True), *heads]
    found = {
        n.id for node in nodes or [leg.scope.node] for n in ast.walk(node) if type(n) is ast.Name
    }
    return found | set(parameters_of(leg.scope.node)[:1]) | {"__class__"}


def parameters_of(scope: Any) -> list[str]:
    arguments = getattr(scope, "args", None)
    return [one.arg for one in (*arguments.posonlyargs, *arguments.args)] if arguments else []


def _with_graphs(sources: Sources, legs: Sequence[Leg]) -> frozenset[str]:
    if libraries.is_on_the_way(legs[-1].scope.file):
        return frozenset()
    rest: list[ast.stmt] = []
    for leg in reversed(legs):
        rest += remaining(leg)
        if any(isinstance(node, LOOPS) for node in leg.path[:-1]):
            break
    works = [n for n in rest if calls.has_backward(n) or sources.callees.may_train(n)]
    if all(calls.is_light(node) for node in works):
        return frozenset()
    read, bound = set[str](), set[str]()
    for node in rest:
        read |= set(_read_with_its_graph(node)) - bound
        bound.update(names_in(node, ast.Store) if isinstance(node, ast.Assign) else ())
    return frozenset(read)


def _read_with_its_graph(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        yield node.id
    elif getattr(node, "attr", "") not in _READ_THE_VALUE and type(node) is not ast.FormattedValue:
        for child in ast.iter_child_nodes(node):
            yield from _read_with_its_graph(child)


def can_go_on_as_it_is(sources: Sources, leg: Leg, call: Call) -> bool:
    """Whether the statement that runs lies between two steps, and is light or has yet to begin."""
    if not leg.path:
        return False
    site = site_of(leg.path[-1])
    if type(leg.path[-1]) not in LOOPS and site not in call.loops and _is_at_note(call, site):
        return True
    if _span(call)[2] is None and len(_statements_on(leg.scope.node, call.line)) > 1:
        return False
    tree = marked(leg.scope.node, sources.callees_in(leg.scope.file), call.loops)
    statements = (one for one in ast.walk(tree) if isinstance(one, ast.stmt))
    return any(site_of(one) == site and is_resumable(one) for one in statements)


def half_done(sources: Sources, stack: Sequence[tuple[types.FrameType, int, int]]) -> str:
    """Names the first of the user's functions there that may have changed something."""
    for frame, offset, line in stack:
        if frames.is_users(frame) and (scope := sources.scope_of(code := frame.f_code)):
            call = Call(code, offset, line, ())
            path = path_to(scope.node, _place_of(call, scope.node, ""))
            shares_its_line = _span(call)[2] is None and len(_statements_on(scope.node, line)) > 1
            if shares_its_line or repeats.may_have_changed_something(scope.node, path):
                return f"{scope.qualified_name}()"
    return ""


def _is_at_note(call: Call, site: Site) -> bool:
    """Whether the frame is in the mark before that statement."""
    begins, arguments = 0, list[Any]()
    for one in dis.get_instructions(call.code):
        if one.opname == "EXTENDED_ARG":
            continue
        if one.argval == MARKS_NAME:
            begins, arguments = one.offset, []
        arguments.append(one.argval)
        if one.opname == "POP_TOP" and one.offset >= call.offset:
            return begins <= call.offset and arguments[:3] == [MARKS_NAME, "note", site]
        if one.opname == "POP_TOP":
            arguments = []
    return False


def is_kernels(code: types.CodeType) -> bool:
    return code.co_filename.startswith(frames.KERNEL_DIRECTORY)
