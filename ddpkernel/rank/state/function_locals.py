"""The variables of the user's functions that are running, or that an error has ended."""

import types
from collections.abc import Iterable, Mapping
from typing import Any

from ddpkernel.rank import frames
from ddpkernel.rank.state.find import KEPT, all_variables, holds_training


def of_functions(stack: Iterable[types.FrameType]) -> dict[str, Any]:
    """`stack` begins with the outermost frame. A taken name gets its function's in front."""
    found: dict[str, Any] = {}
    for frame in stack:
        if frames.is_users(frame) and frame.f_locals is not frame.f_globals:
            for name, value in all_variables(frame.f_locals).items():
                taken = found.get(name, value) is not value
                if name.isidentifier():
                    found[f"{frame.f_code.co_name}_{name}" if taken else name] = value
    return found


def script_of(stack: Iterable[types.FrameType], namespace: Mapping[str, Any]) -> dict[str, Any]:
    """The globals of a script that %run is running, which become variables when it ends."""
    scripts = (f.f_globals for f in stack if f.f_globals.get("__name__") == "__main__")
    return next((one for one in scripts if one is not namespace), {})


def flattened(variables: Mapping[str, Any], running: Mapping[str, Any]) -> dict[str, Any]:
    """The variables, with each local as one of them, under a name such as `_kept.model`."""
    found = dict(variables)
    kept = vars(found.pop(KEPT)) if type(found.get(KEPT)) is types.SimpleNamespace else {}
    if running:
        gone = {n: v for n, v in kept.items() if v is not running.get(n) and holds_training(v)}
        kept = {f"earlier_{n}" if n in running else n: v for n, v in gone.items()} | dict(running)
    return found | {f"{KEPT}.{name}": value for name, value in kept.items()}


def assign(namespace: dict[str, Any], name: str, value: Any) -> None:
    if name.startswith(f"{KEPT}."):
        setattr(namespace.setdefault(KEPT, types.SimpleNamespace()), name.partition(".")[2], value)
    else:
        namespace[name] = value
