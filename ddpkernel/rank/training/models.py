"""The second phase of a repair: each model, by the handler for its kind.

Models are the user's objects, so any call on one may raise or hang. Each call is made on its own,
with a deadline, and a failure costs that model alone.
"""

import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import FrameType
from typing import Any, Protocol, TypeVar

from msgspec.structs import replace

from ddpkernel.boundary import contained
from ddpkernel.protocol.training import GetTrainingState, ModelError, ModelState, ResetModels
from ddpkernel.rank.state.find import module_names

T = TypeVar("T")

MODEL_SECONDS = 30.0


class Handler(Protocol):
    """Knows one kind of model. No method may communicate."""

    kind: str
    spans_cells: bool  # whether a step can begin in one cell and end in the next

    def models(self) -> list[Any]:
        """Those that are alive on this rank."""

    def key(self, model: Any) -> str:
        """The same on every rank that has a part of it."""

    def begin_cell(self, model: Any) -> None:
        """Notes how it stands, so that `state` can tell what the cell changed."""

    def note_failure(self, passed: Sequence[FrameType]) -> None:
        """Sees the frames that the cell's error passed, and then those of its causes."""

    def state(self, model: Any, request: GetTrainingState, in_cell: bool) -> ModelState:
        """`in_cell` is false on a rank that sat the cell out."""

    def reset(self, model: Any, out_of_phase: bool) -> None:
        """Discards the step under way. `out_of_phase` if its `phase` differs between ranks."""


class Models:
    def __init__(
        self,
        handlers: Sequence[Handler],
        namespace: Mapping[str, Any],
        run_with_deadline: Callable[[Callable[[], Any], float], Any],
    ) -> None:
        self._handlers, self._namespace, self._run = handlers, namespace, run_with_deadline
        self._told: weakref.WeakSet[Any] = weakref.WeakSet()

    def begin_cell(self) -> None:
        for handler, model in _models_of([h for h in self._handlers if h.spans_cells], []):
            with contained:  # a repair will name it
                handler.begin_cell(model)

    def note_failure(self, passed: Sequence[FrameType]) -> None:
        for handler in self._handlers:
            with contained:
                handler.note_failure(passed)

    def states(
        self, request: GetTrainingState, in_cell: bool
    ) -> tuple[list[ModelState], list[ModelError]]:
        def state(handler: Handler, model: Any, name: str) -> ModelState:
            return replace(handler.state(model, request, in_cell), name=name)

        return self._each(state)

    def reset(self, request: ResetModels) -> list[ModelError]:
        def reset(handler: Handler, model: Any, name: str) -> None:
            if (key := handler.key(model)) in request.keys:
                handler.reset(model, key in request.out_of_phase)

        return self._each(reset)[1]

    def _each(self, work: Callable[[Handler, Any, str], T]) -> tuple[list[T], list[ModelError]]:
        results: list[T] = []
        errors: list[ModelError] = []
        found = list(_models_of(self._handlers, errors))
        names = module_names(self._namespace, (model for _, model in found))
        for handler, model in found:
            name = names.get(id(model), "")
            try:
                results.append(self._run(partial(work, handler, model, name), MODEL_SECONDS))
            except Exception as error:
                # One with no name may be garbage that lingers, and is not worth telling again.
                if name or model not in self._told:
                    errors.append(ModelError(name, handler.kind, _describe(error)))
                    self._told.add(model)
        return results, errors


def _models_of(
    handlers: Sequence[Handler], errors: list[ModelError]
) -> Iterator[tuple[Handler, Any]]:
    for handler in handlers:
        try:
            models = handler.models()
        except Exception as error:
            errors.append(ModelError("", handler.kind, _describe(error)))
        else:
            yield from ((handler, model) for model in models)


def _describe(error: Exception) -> str:
    return traceback.format_exception_only(error)[-1].strip().partition("\n")[0][:300]
