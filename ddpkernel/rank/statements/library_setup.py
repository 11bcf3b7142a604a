"""Tells the statements that import or set up a library. A resume runs these again."""

import ast
import re
from collections.abc import Callable

from ddpkernel.rank.statements.uses import names_in, root_of

_MAGICS = ("matplotlib", "pylab", "load_ext", "reload_ext", "autoreload", "aimport", "config")
# Any other call may do work, or harm, so it never runs again just in case.
_SETS_UP = re.compile(
    r"(set|use|enable|disable|register|install|reset)([_A-Z]\w*)?|\w*(_seed|seed_\w+)|seed|seterr"
    r"|filterwarnings|simplefilter|basicConfig|captureWarnings|rc|update|apply|pandas|ion|ioff"
    r"|init_process_group|switch_backend|add_safe_globals"
)


def sets_up_a_library(
    node: ast.stmt, is_library: Callable[[str], bool], is_data: Callable[[str], bool]
) -> bool:
    """The two functions judge a variable by its name."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        return True
    if isinstance(node, ast.If | ast.Try):
        handled = (one for handler in getattr(node, "handlers", ()) for one in handler.body)
        parts = [*node.body, *node.orelse, *handled, *getattr(node, "finalbody", ())]
        active = [part for part in parts if not _is_inert(part)]
        return bool(active) and all(sets_up_a_library(p, is_library, is_data) for p in active)
    if isinstance(node, ast.Assign):
        return all(not isinstance(t, ast.Name) and is_library(root_of(t)) for t in node.targets)
    if not (isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call)):
        return False
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    if name == "run_line_magic" and root_of(call) == "get_ipython":
        return getattr(call.args[0], "value", None) in _MAGICS
    fits = _SETS_UP.fullmatch(name) and is_library(root_of(call))
    return bool(fits) and not any(map(is_data, names_in(call, ast.Load)))


def _is_inert(node: ast.stmt) -> bool:
    is_constant = isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
    flags = is_constant and all(isinstance(t, ast.Name) for t in getattr(node, "targets", ()))
    return flags or isinstance(node, ast.Pass)
