"""What the last error's frames hold on a GPU, and when that is let go.

The frames are whole for as long as only a debugger's cells run. When another cell begins, the
traceback gets stand-ins for them, with the same lines and all variables but those on the GPU.

A model that one of those functions was training would go too. So it is kept in the variable
`_kept` with their other locals, on a GPU until that function runs again and needs the room.
"""

import gc
import re
import sys
import traceback
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ddpkernel.boundary import contained
from ddpkernel.protocol.execute import Execute
from ddpkernel.rank import frames, profile_function
from ddpkernel.rank.compat import cuda
from ddpkernel.rank.compat.c10d import untraced
from ddpkernel.rank.ipython import tracebacks
from ddpkernel.rank.state import function_locals
from ddpkernel.rank.state.find import KEPT, everything, gpu_tensors_in, identities, is_a, variables
from ddpkernel.rank.training.optimizers import steps_of

_DEBUGS = re.compile(r"%(debug|tb|pdb)\b|\.pm\(|post_mortem|sys\.last_")


class Freed:
    """Shows in a debugger where a value was."""

    def __init__(self, value: Any) -> None:
        shape = f" {list(value.shape)}" if is_a(value, torch.Tensor) else ""
        self._text = f"<{type(value).__name__}{shape}, freed when the next cell began>"

    def __repr__(self) -> str:
        return self._text


class _Maker(NamedTuple):
    """Where the kept objects came from."""

    function: str = ""
    cell: str = ""
    callers: frozenset[str] = frozenset()  # the functions on the way to the error


class LastError:
    def __init__(
        self,
        shell: Any,
        device: torch.device,
        warn: Callable[[str], None],
        release_position: Callable[[str], None],
    ) -> None:
        self._release_position = release_position
        self._shell, self._device, self._warn = shell, device, warn
        self._source = ""  # of the running cell
        self._unreleased = False
        self._maker = _Maker()

    def begin_cell(self, request: Execute) -> None:
        self._source = source = request.source
        if request.silent or request.hidden or request.comm or _DEBUGS.search(source):
            return
        error = getattr(sys, "last_value", None)
        unreleased, self._unreleased = self._unreleased, False
        if unreleased and error is not None:
            with contained:  # the frames stay whole, and the cell must run
                if self._replace_frames(error):
                    self._collect()
        words = set(re.findall(r"\w+", source))
        may_call = source == self._maker.cell or not words.isdisjoint(self._maker.callers)
        may_call &= self._device.type != "cpu" and not request.go_on
        if request.go_on:  # the function has them again
            self._shell.user_ns.pop(KEPT, None)
        if may_call and KEPT in self._shell.user_ns and KEPT not in words and not sys.getprofile():
            profile_function.install(self._free_at_the_call)

    def end_cell(self) -> None:
        if sys.getprofile() == self._free_at_the_call:
            profile_function.remove()

    @untraced
    def _free_at_the_call(self, frame: types.FrameType, event: str, _: Any) -> None:
        # Not sooner, or a typo in the call would cost the model.
        if event == "call" and frame.f_code.co_name == self._maker.function:
            profile_function.remove()
            if self._shell.user_ns.pop(KEPT, None):
                self._warn(f"`{KEPT}` was freed, since {self._maker.function}() runs again.")
                self._release_position(f"{self._maker.function}() has run again since")
                self._collect()

    def _collect(self) -> None:
        gc.collect()  # frames and models are in cycles
        cuda.free_cache(self._device)  # or a smaller batch would split its large blocks

    def note(self, error: BaseException) -> tuple[str, ...]:
        """Returns the names under which `_kept` now holds a function's training."""
        self._unreleased = self._device.type != "cpu"
        functions = list(_users_functions(error))
        with contained:  # then nothing is claimed to be kept
            if found := self._training_in(functions):
                self._keep(found, functions)
                kept = set(map(id, found.values()))
                names = [frame.f_code.co_name for frame in functions]
                owner = next(
                    f for f in functions if kept.intersection(map(id, f.f_locals.values()))
                )
                self._maker = _Maker(owner.f_code.co_name, self._source, frozenset(names))
                return tuple(found)
        return ()

    def _keep(self, training: dict[str, Any], functions: list[types.FrameType]) -> None:
        others = function_locals.of_functions(functions).items()
        kept = {name: one for name, one in others if _without_gpu_memory(one) is one} | training
        earlier = identities(self._shell.user_ns.get(KEPT)) - identities(kept)
        if earlier.difference(*map(identities, variables(self._shell.user_ns).values())):
            self._warn(f"`{KEPT}` now has this function's locals, and its earlier model is gone.")
        self._shell.user_ns[KEPT] = types.SimpleNamespace(**kept)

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
            is_alias = any(value is other for other in found.values())
            if (own - known or is_alias) and name not in found:
                found[name], known = value, known | own
        return found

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
        if frames.is_users(frame) and frame.f_locals is not frame.f_globals:
            yield frame


def _without_gpu_memory(value: Any) -> Any:
    if is_a(value, (torch.nn.Module, torch.optim.Optimizer)):
        return weakref.proxy(value)  # it can be looked at for as long as a variable has it
    with contained:
        if next(gpu_tensors_in(value), None) is None:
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


def _raising(code: types.CodeType, *namespaces: dict[str, Any]) -> Iterator[types.TracebackType]:
    """A generator, since the frame of a function would hold on to its callers' variables."""
    try:
        exec(code, *namespaces)
    except ZeroDivisionError as raised:
        yield raised.__traceback__.tb_next  # type: ignore[union-attr,misc]
