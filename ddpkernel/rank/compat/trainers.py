"""The private names of Trainer, accelerate and Lightning that the kernel uses."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ddpkernel.rank import patches

_PUT_OFF = "_ddpkernel_teardown"


def optimizer_and_step(holder: Any) -> tuple[Any, int] | None:
    own = getattr(holder, "__dict__", {})
    if "callback_handler" in own:
        return own["optimizer"], own["state"].global_step
    if "fit_loop" in own and len(holder.optimizers) == 1:
        return holder.optimizers[0], holder.global_step
    return None


def accelerates_states() -> list[dict[str, Any]]:
    """Which all its objects in a process share."""
    state = sys.modules["accelerate.state"]
    kinds = (state.PartialState, state.AcceleratorState, state.GradientState)
    return [kind._shared_state for kind in kinds]


def show_progress_anew(holder: Any) -> None:
    """Or Trainer would go on drawing in the cell that failed."""
    handler = getattr(holder, "__dict__", {}).get("callback_handler")
    for callback in getattr(handler, "callbacks", ()):
        if tracker := getattr(callback, "training_tracker", None):
            tracker.output = None


def follow_lightning(
    recorded: Callable[[Any], Any], can_go_on: Callable[[], bool], on_teardown: Callable[[], None]
) -> None:
    """After an error it stays set up, if it `can_go_on`, until its trainer is next used."""

    def with_cursors(real: Any) -> Any:
        def __iter__(self: Any) -> Any:
            iterables = self.iterables
            self.iterables = [*map(recorded, iterables)]
            try:
                return real(self)
            finally:
                self.iterables = iterables

        return __iter__

    def unless_it_can_go_on(real: Any) -> Any:
        @functools.wraps(real)
        def _teardown(self: Any) -> None:
            vars(self)[_PUT_OFF] = sys.exc_info()[1] is not None and can_go_on()
            if not vars(self)[_PUT_OFF]:
                real(self)

        return _teardown

    def after_teardown(real: Any) -> Any:
        def connect(self: Any, model: Any) -> None:
            trainer = getattr(self.lightning_module, "_trainer", None)
            if trainer is not None and vars(trainer).pop(_PUT_OFF, False):
                type(trainer)._teardown.__wrapped__(trainer)
                on_teardown()
            real(self, model)

        return connect

    wrappers = {
        "_ModeIterator.__iter__": with_cursors,
        "Trainer._teardown": unless_it_can_go_on,
        "Strategy.connect": after_teardown,
    }
    for target in patches.PATCHES:
        if wrapper := wrappers.get(target.partition(":")[2]):
            patches.wrap_on_import(target, wrapper)
