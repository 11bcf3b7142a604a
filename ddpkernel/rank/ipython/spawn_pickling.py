"""Sends what cells define to spawned processes, which have no file to import it from.

Those processes import this module, so it must stay free of torch.
"""

import io
import pickle
import sys
import types
from typing import Any

import cloudpickle

from ddpkernel.rank import patches

_has_the_cells = False  # true in a rank and its forks


def send_definitions_by_value() -> None:
    # Only from the first spawn on, since a fork needs just their names.
    global _has_the_cells
    _has_the_cells = True

    def by_value_first(real: Any) -> Any:
        def launch(self: Any, process: Any) -> None:
            patches.original("multiprocessing.reduction:ForkingPickler").reducer_override = _reduce
            real(self, process)

        return launch

    for module in ("popen_spawn_posix", "popen_forkserver"):
        patches.wrap(f"multiprocessing.{module}:Popen._launch", by_value_first)


def _is_from_a_cell(value: Any) -> bool:
    kind = issubclass(type(value), type | types.FunctionType)
    return kind and getattr(value, "__module__", None) == "__main__"


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    definitions: list[Any]

    def reducer_override(self, value: Any) -> Any:
        if _is_from_a_cell(value):
            self.definitions.append(value)
        return super().reducer_override(value)


def _reduce(_: Any, value: Any) -> Any:
    if not _is_from_a_cell(value):
        return NotImplemented
    data = io.BytesIO()
    pickler = _Pickler(data)
    pickler.definitions = []
    pickler.dump(value)
    pickler.dump(list(pickler.definitions))
    named = getattr(sys.modules["__main__"], value.__qualname__, None) is value
    return _define, (value.__qualname__ if named else "", data.getvalue())


def _define(name: str, data: bytes) -> Any:
    namespace = vars(sys.modules["__main__"])
    if _has_the_cells and name in namespace:
        return namespace[name]
    unpickler = pickle.Unpickler(io.BytesIO(data))
    value = unpickler.load()
    for definition in unpickler.load():
        namespace.setdefault(definition.__qualname__, definition)  # so instances can be sent back
    return value
