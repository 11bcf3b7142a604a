"""Reads saves of format 1, which hold only the values that training changed, each by its path.

Resuming one runs its set-up again, and then loads it.
"""

import contextlib
import functools
import io
import operator
import pickle
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy
import torch

from ddpkernel.protocol.saves import Restored
from ddpkernel.rank.saves.loading import Load
from ddpkernel.rank.state.find import is_a, variables
from ddpkernel.rank.state.shards import Weights

Path = tuple[Any, ...]  # a variable's name, then attributes as text and items as tuples of one key
_BY_PATH = ("models", "optimizers", "schedules", "generators")


class Format1:
    def __init__(
        self, namespace: dict[str, Any], own: dict[str, Any], device: torch.device
    ) -> None:
        self._namespace, self._saved, self._device = namespace, own, device

    def own(self) -> dict[str, Any]:
        """The rank's file as format 2 has it."""
        return in_format_2(self._saved)

    def set_values(self) -> list[str]:
        """Those that training changed. Returns the ones that could not be set."""
        missing = []
        for path, (in_place, _) in sorted(
            self._saved["changes"].items(), key=lambda one: len(one[0])
        ):
            try:
                if path in self._saved["values"]:
                    self._restore(path, self._unpack(self._saved["values"][path]), in_place)
            except Exception:  # its class or its holder is gone
                missing.append(_text(path))
        return missing

    def prepare(self, load: Load, weights: Weights, results: set[str]) -> None:
        """`results` are the variables that training has bound since, which go back too."""
        saved, objects = self._saved, {}
        for path in (*saved["loose"], *(path for part in _BY_PATH for path in saved[part])):
            with contextlib.suppress(LookupError, AttributeError, TypeError):
                objects[_text(path)] = self._resolve(path)
        details = {_text(p): self._unpack(state) for p, state in saved["schedules"].items()}
        for path, model in saved["models"].items():
            details[_text(path)] = {
                "extra": {k: self._unpack(v) for k, v in model["extra"].items()}
            }
        for path, optimizer in saved["optimizers"].items():
            details[_text(path)] = {"groups": self._unpack(optimizer["groups"])}
        for path in saved["values"]:
            if len(path) == 1 and path[0] in results:
                saved["changes"].setdefault(path, (False, True))
        load.prepare(objects, details.__getitem__, weights)
        self._load = load

    def commit(self, replayed: bool) -> Restored:
        self._load.commit()
        missing = [*self._load.missing, *self.set_values(), *self._load.manifest.left_out]
        absent = (
            set(self._saved["variables"]) - variables(self._namespace).keys() if replayed else ()
        )
        # What a statement that failed or only read has bound, is not worth naming.
        unbuilt = (name for name in absent if self._saved["changes"].get((name,), (0, True))[1])
        return Restored(dict.fromkeys([*missing, *sorted(unbuilt)], ""))

    def _unpack(self, packed: tuple[bytes, list[torch.Tensor]]) -> Any:
        (data, tensors), device = packed, self._device

        class Unpacker(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                if module.startswith("ddpkernel.") and name == "_tensor":
                    return lambda number, moved: tensors[number].to(device if moved else "cpu")
                return super().find_class(module, name)

        return Unpacker(io.BytesIO(data)).load()

    def _resolve(self, path: Path) -> Any:
        def step(value: Any, part: Any) -> Any:
            return (operator.getitem if type(part) is tuple else getattr)(value, _key(part))

        return functools.reduce(step, path[1:], self._namespace[path[0]])

    def _restore(self, path: Path, value: Any, in_place: bool) -> None:
        # In place only if it was changed so: a batch that was bound may be a view of the data.
        with contextlib.suppress(LookupError, AttributeError):
            if in_place and _refill(self._resolve(path), value):
                return
        if len(path) == 1:
            self._namespace[path[0]] = value
        else:
            assign: Any = operator.setitem if type(path[-1]) is tuple else setattr
            assign(self._resolve(path[:-1]), _key(path[-1]), value)


def in_format_2(own: Mapping[str, Any]) -> dict[str, Any]:
    found = {part: {_text(path): one for path, one in own[part].items()} for part in _BY_PATH}
    found["schedules"] = dict.fromkeys(found["schedules"], "")
    return {**own, **found, "loose": [*map(_text, own["loose"])], "gradients": [], "frozen": []}


def _key(part: Any) -> Any:
    return part[0] if type(part) is tuple else part


def _text(path: Path) -> str:
    return str(path[0]) + "".join(f"[{s[0]!r}]" if type(s) is tuple else f".{s}" for s in path[1:])


def _refill(existing: Any, value: Any) -> bool:
    if type(existing) is not type(value):
        return False
    if is_a(value, torch.Tensor | numpy.ndarray):
        fits: bool = (existing.shape, existing.dtype) == (value.shape, value.dtype)
        if fits:
            with torch.inference_mode(is_a(value, torch.Tensor) and existing.is_inference()):
                (existing.detach() if is_a(value, torch.Tensor) else existing)[...] = value
        return fits
    if is_container := is_a(value, list | dict | set | deque):
        existing.clear()
        (existing.update if is_a(value, dict | set) else existing.extend)(value)
    return is_container
