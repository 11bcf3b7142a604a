"""Names what loading in place has left different. It looks at everything, and skips by name."""

import pickle
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddpkernel.boundary import contained
from ddpkernel.rank.copy.in_place import WeightsOnly, is_kept
from ddpkernel.rank.state import definitions
from ddpkernel.rank.state.find import attributes, is_a, is_parameter

_DEEPEST = 6
_MISSING = object()
_STRUCTURE = ("_modules", "_parameters", "_buffers")


class Differences:
    def __init__(self, own: Mapping[int, Any]) -> None:
        """`own` has what stands on this rank for each of the copy's objects, by the copy's id."""
        self._own = own
        self._seen: dict[tuple[int, int], object] = {}

    def left_in(self, existing: Any, copy: Any, path: str) -> Iterator[str]:
        if is_a(copy, torch.nn.Module):
            ours = dict(existing.named_modules())
            for name, module in copy.named_modules():
                yield from self._in_module(ours[name], module, f"{path}.{name}" if name else path)
        elif not is_parameter(copy):
            yield from _in_class(existing, copy, path)
            kept = ({k: v for k, v in vars(o).items() if is_kept(o, k)} for o in (existing, copy))
            yield from self._in_attributes(*kept, path=path, depth=_DEEPEST)

    def _in_module(self, ours: Any, theirs: Any, path: str) -> Iterator[str]:
        compiled = type(theirs).__module__.startswith("torch._dynamo")
        if compiled or is_a(theirs, DistributedDataParallel | WeightsOnly):
            return  # a wrapper's own attributes follow its last call, and this rank's device
        yield from _in_class(ours, theirs, path)
        yield from self._in_attributes(_state(ours), _state(theirs), path=path, depth=_DEEPEST)
        own = dict(ours.named_parameters(recurse=False))
        for name, parameter in theirs.named_parameters(recurse=False):
            if name in own and own[name].requires_grad != parameter.requires_grad:
                yield f"{path}.{name}.requires_grad"

    def _in_attributes(
        self, *both: Mapping[str, Any], path: str, depth: int, form: str = ".{}"
    ) -> Iterator[str]:
        for key in {**both[1], **both[0]}:
            ours, theirs = (side.get(key, _MISSING) for side in both)
            if "hook" in str(key) and is_a(ours, dict) and is_a(theirs, dict):
                ours, theirs = [*ours.values()], [*theirs.values()]  # keyed by a running count
            yield from self._between(ours, theirs, path + form.format(key), depth - 1)

    def _between(self, ours: Any, theirs: Any, path: str, depth: int) -> Iterator[str]:
        pair = id(ours), id(theirs)
        if self._own.get(id(theirs), theirs) is ours or pair in self._seen:
            return
        if attributes(theirs) or is_a(theirs, dict | list):  # which may hold itself
            self._seen[pair] = ours, theirs
        same_kind = type(ours).__qualname__ == type(theirs).__qualname__
        if not same_kind or not depth or is_a(theirs, torch.Tensor | type | types.FunctionType):
            yield from () if same_kind and _equal(ours, theirs) else (path,)
        elif is_a(theirs, dict) and all(type(key) in (str, int) for key in theirs):
            yield from self._in_attributes(ours, theirs, path=path, depth=depth, form="[{!r}]")
        elif is_a(theirs, list | tuple | dict):
            items = [[*side.items()] if is_a(side, dict) else side for side in (ours, theirs)]
            pairs = zip(*items, strict=False)
            unequal = any(any(self._between(a, b, path, depth - 1)) for a, b in pairs)
            yield from (path,) if unequal or len(ours) != len(theirs) else ()
        elif is_a(theirs, types.MethodType):
            yield from self._between(ours.__func__, theirs.__func__, path, depth - 1)
        elif attributes(theirs):
            yield from _in_class(ours, theirs, path)
            yield from self._in_attributes(_state(ours), _state(theirs), path=path, depth=depth)
        elif not _equal(ours, theirs):
            yield path


def _in_class(ours: Any, theirs: Any, path: str) -> Iterator[str]:
    if not definitions.alike(type(ours), type(theirs)):
        yield f"the class of {path}"


def _state(value: Any) -> Mapping[str, Any]:
    """Its attributes as a pickle would hold them, since the copy has only those."""
    state = attributes(value)
    with contained:
        state = dict(value.__getstate__())
    if is_a(value, torch.nn.Module):
        rest = {name: item for name, item in state.items() if name not in _STRUCTURE}
        return {**rest, **dict(value.named_buffers(recurse=False))}
    return state


def _equal(ours: Any, theirs: Any) -> bool:
    if is_a(theirs, type | types.FunctionType):
        return definitions.alike(ours, theirs)
    if is_a(theirs, set | frozenset):
        return sorted(map(repr, ours)) == sorted(map(repr, theirs))
    try:
        if is_a(theirs, torch.Tensor):
            torch.testing.assert_close(
                ours, theirs, rtol=0, atol=0, equal_nan=True, check_device=False
            )
            return True
        return is_a(theirs, torch.device) or pickle.dumps(ours) == pickle.dumps(theirs)
    except AssertionError:
        return False
    except Exception:
        return definitions.without_addresses(ours) == definitions.without_addresses(theirs)
