"""What the last error's frames hold on a GPU, and when that is let go.

The frames are whole for as long as only a debugger's cells run. When another cell begins, the
traceback gets stand-ins for them, with the same lines and all variables but those on the GPU.

A model that one of those functions was training would go too. So it is kept in the variable
`_kept`, until a cell runs that function again and needs the room.
"""

import ast
import contextlib
import gc
import re
import sys
import sysconfig
import traceback
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ddpkernel.protocol.execute import Execute
from ddpkernel.rank import frames
from ddpkernel.rank.compat import cuda
from ddpkernel.rank.ipython import tracebacks
from ddpkernel.rank.training.find_objects import everything, identities, is_a, variables
from ddpkernel.rank.training.gpu_memory import tensors_in
from ddpkernel.rank.training.optimizers import steps_of

KEPT = "_kept"
_DEBUGS = re.compile(r"%(debug|tb|pdb)\b|\.pm\(|post_mortem|sys\.last_")
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Freed:
    """Shows in a debugger where a value was."""

    def __init__(self, value: Any) -> None:
        shape = f" {list(value.shape)}" if is_a(value, torch.Tensor) else ""
        self._text = f"<{type(value).__name__}{shape}, freed when the next cell began>"

    def __repr__(self) -> str:
        return self._text


class LastError:
    def __init__(self, shell: Any, device: torch.device) -> None:
        self._shell, self._device, self._on_gpu = shell, device, device.type != "cpu"
        self._source = ""  # of the running cell
        self._unreleased = False
        self._kept_from: tuple[str, set[str]] = ("", set())  # a cell, and the functions

    def begin_cell(self, request: Execute) -> str:
        """Returns a notice, if it has let go of a trained model."""
        self._source = request.source
        if request.silent or request.hidden or request.comm or _DEBUGS.search(request.source):
            return ""
        error = getattr(sys, "last_value", None)
        held = self._unreleased and error is not None and self._replace_frames(error)
        self._unreleased, notice = False, ""
        if KEPT in self._shell.user_ns and self._runs_afresh(request.source):
            del self._shell.user_ns[KEPT]
            self._kept_from = ("", set())
            notice = f"`{KEPT}` was freed, since this cell runs the function again that made it."
        if held or notice:
            gc.collect()  # frames and models are in cycles
            cuda.free_cache(self._device)  # or a smaller batch would split its large blocks
        return notice

    def note(self, error: BaseException) -> tuple[str, ...]:
        """Returns the names under which `_kept` now holds a function's training."""
        self._unreleased = self._on_gpu
        functions = list(_users_functions(error)) if self._on_gpu else []
        with contextlib.suppress(Exception):  # then nothing is claimed to be kept
            if found := self._training_in(functions):
                self._shell.user_ns[KEPT] = types.SimpleNamespace(**found)
                self._kept_from = (self._source, {frame.f_code.co_name for frame in functions})
                return tuple(found)
        return ()

    def locals(self) -> dict[str, Any]:
        """Those of the user's functions, by how each is shown."""
        error = getattr(sys, "last_value", None) if self._unreleased else None
        return {
            f"`{name}` in {frame.f_code.co_name}()": value
            for frame in (_users_functions(error) if error else ())
            for name, value in frame.f_locals.items()
        }

    def _training_in(self, functions: list[types.FrameType]) -> dict[str, Any]:
        """What no variable holds, if that includes an optimizer that has taken a step."""
        values = [item for frame in functions for item in frame.f_locals.items()]
        held = [(name, value, dict(everything(value))) for name, value in values]
        trained = {
            id(part)
            for *_, parts in held
            for part in parts.values()
            if is_a(part, torch.optim.Optimizer) and steps_of(part)
        }
        if not trained:
            return {}
        known = set().union(*map(identities, variables(self._shell.user_ns).values()))
        if trained <= known:
            return {}
        found: dict[str, Any] = {}
        for name, value, parts in sorted(held, key=lambda one: -len(one[2])):
            own = set(map(id, parts.values()))
            if own - known and name not in found:
                found[name], known = value, known | own
        return found

    def _runs_afresh(self, source: str) -> bool:
        cell, functions = self._kept_from
        if not functions or KEPT in source:
            return False
        try:
            statements = ast.parse(
                self._shell.input_transformer_manager.transform_cell(source)
            ).body
        except SyntaxError:
            return False
        definitions = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
        nodes = (n for s in statements if not isinstance(s, definitions) for n in ast.walk(s))
        calls = [node for node in nodes if isinstance(node, ast.Call)]
        used = [one for call in calls for one in (call.func, *call.args)]
        names = {getattr(one, "id", None) or getattr(one, "attr", None) for one in used}
        return source == cell or not names.isdisjoint(functions - {"forward", "__call__", "step"})

    def _replace_frames(self, error: BaseException) -> bool:
        """Returns whether they held anything on the GPU."""
        chain, copies, held = list(frames.chain_of(error)), [], False
        for link in chain:
            copy = None
            for frame, line in reversed(list(traceback.walk_tb(link.__traceback__))):
                own = {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)
                kept = {name: _without_gpu_memory(value) for name, value in own.items()}
                held |= any(kept[name] is not own[name] for name in own)
                copy = _stand_in(frame, line, kept, copy)
            copies.append(copy)
        if held:
            tracebacks.clear_frames(chain)
            for link, copy in zip(chain, copies, strict=True):
                link.__traceback__ = copy
            sys.last_traceback = self._shell.InteractiveTB.tb = error.__traceback__
        return held


def _users_functions(error: BaseException) -> Iterator[types.FrameType]:
    for frame in frames.passed_by(error):
        in_library = frame.f_code.co_filename.startswith(_LIBRARIES) or frames.is_kernels(frame)
        if not (in_library or frame.f_locals is frame.f_globals):
            yield frame


def _without_gpu_memory(value: Any) -> Any:
    if is_a(value, (torch.nn.Module, torch.optim.Optimizer)):
        return weakref.proxy(value)  # it can be looked at for as long as a variable has it
    with contextlib.suppress(Exception):
        if next(tensors_in(value), None) is None:
            return value
    return Freed(value)


def _stand_in(
    frame: types.FrameType, line: int, own: dict[str, Any], below: types.TracebackType | None
) -> types.TracebackType:
    """An entry of a traceback, for a frame at the same place that has other variables."""
    code = compile("\n" * (max(line or 1, 1) - 1) + "1 / 0", frame.f_code.co_filename, "exec")
    code = code.replace(co_name=frame.f_code.co_name)
    shown = frame.f_globals if frame.f_locals is frame.f_globals else own
    [made] = _raising(code, frame.f_globals, shown)
    made.tb_next = below
    return made


def _raising(code: types.CodeType, *namespaces: dict[str, Any]) -> Iterator[Any]:
    """A generator, since the frame of a function would hold on to its callers' variables."""
    try:
        exec(code, *namespaces)
    except ZeroDivisionError as raised:
        yield raised.__traceback__.tb_next  # type: ignore[union-attr]
