"""Finds the values that a statement changed, by fingerprints taken before and after it.

A fingerprint costs little however large the value is. So of a large array it sees a sample, and of
a long list its length and both ends.
"""

import contextlib
import datetime
import enum
import numbers
import pathlib
import weakref
import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy
import torch

from ddpkernel.rank.compat import c10d, modules
from ddpkernel.rank.saves import paths, randomness
from ddpkernel.rank.saves.paths import Path
from ddpkernel.rank.training.find_objects import attributes, is_a, is_schedule, parameter_groups

_ENDS, _DEEPEST, _SAMPLED, _WHOLE_ARRAY_BYTES, _WHOLE_LIST = 16, 3, 256, 1 << 22, 50_000
_IMMUTABLE = (numbers.Number, numpy.generic, pathlib.PurePath, datetime.date, enum.Enum, range)
_SEQUENCES = (list, tuple, deque, set, frozenset)
# A forward or eval() changes these, and a save holds them or doesn't need to.
_PASSING = ("training", "require_forward_param_sync")


class Change(NamedTuple):
    in_place: bool  # so whatever else holds the object has seen it too
    by_training: bool


class _Print(NamedTuple):
    identity: object
    contents: object
    is_data: bool  # so a save can stand in for the statement that changed it


Fingerprints = dict[Path, _Print]


def take(namespace: Mapping[str, Any], names: Iterable[str]) -> Fingerprints:
    prints = {}
    for name in (name for name in names if name in namespace):
        with contextlib.suppress(Exception):  # an object that can't be read counts as unchanged
            for path, value in paths.walk(name, namespace[name]):
                prints[path] = _fingerprint(value)
    return prints


def compare(before: Fingerprints, after: Fingerprints) -> tuple[dict[Path, bool], bool]:
    """Each changed path, with whether it changed in place; and whether all of those are data."""
    changed = {path: now for path, now in after.items() if before.get(path) != now}
    in_place = {
        path: path in before and now.identity is not None and before[path].identity == now.identity
        for path, now in changed.items()
    }
    removed = any(len(path) == 1 for path in before.keys() - after.keys())
    return in_place, not removed and all(now.is_data for now in changed.values())


class _Identity:
    """Equal to another only while both refer to one object. An id can be used again."""

    def __init__(self, value: Any) -> None:
        self._reference = weakref.ref(value)

    def __eq__(self, other: object) -> bool:
        value = self._reference()
        return isinstance(other, _Identity) and value is not None and value is other._reference()


def _fingerprint(value: Any) -> _Print:
    if type(value) in paths.SCALARS or is_a(value, _IMMUTABLE):
        return _Print(None, _contents(value, 0, []), True)
    identity = _Identity(value) if type(value).__weakrefoffset__ else id(value)
    if paths.is_stateful(value) and not modules.is_dtensor(value):
        return _Print(identity, _structure(value), False)
    if paths.is_entered_by_key(value):
        return _Print(identity, tuple(dict.keys(value)), True)
    objects: list[Any] = []
    return _Print(identity, _contents(value, _DEEPEST, objects), not objects)


def _contents(value: Any, depth: int, objects: list[Any]) -> object:
    """Adds to `objects` whatever in it is no plain data."""
    if type(value) in (str, bytes):
        return hash(value)
    if type(value) in paths.SCALARS or is_a(value, _IMMUTABLE):
        return type(value), value if value == value else "nan"
    if is_a(value, torch.Tensor):
        objects += [value] * paths.is_stateful(value)
        return _of_tensor(c10d.local_part(value))
    if is_a(value, numpy.ndarray):
        stride = 1 if value.nbytes <= _WHOLE_ARRAY_BYTES else value.size // _SAMPLED
        return value.shape, zlib.crc32(value.flat[::stride].tobytes())
    if randomness.is_generator(value):
        return zlib.crc32(randomness.state_of(value))
    if is_a(value, (dict, *_SEQUENCES)):
        items = dict.values(value) if is_a(value, dict) else value
        last = islice(items if is_a(value, set | frozenset) else reversed(items), _ENDS)
        ends = (*islice(items, _ENDS), *last) if depth else ()
        middle = (
            hash(tuple(map(id, items))) if depth == _DEEPEST and len(items) < _WHOLE_LIST else 0
        )
        return len(items), middle, [_contents(item, depth - 1, objects) for item in ends]
    objects.append(value)
    return value.shape if type(value).__name__ in ("DataFrame", "Series") else id(value)


def _of_tensor(tensor: torch.Tensor) -> object:
    # On a GPU it goes by the count of writes alone, since reading would wait for the device.
    sample = None
    with contextlib.suppress(RuntimeError, TypeError):
        if tensor.device.type == "cpu":
            flat = tensor.detach().view(-1)
            sample = repr(flat[:: len(flat) // _SAMPLED + 1].tolist())
    return id(tensor), tensor.shape, modules.version(tensor), hash(sample)


def _structure(value: Any) -> object:
    """All of a model or an optimizer that a load would not set."""
    if is_schedule(value) or is_a(value, torch.Tensor):
        return None
    if is_a(value, torch.optim.Optimizer):
        hooks = [len(part) for name, part in attributes(value).items() if name.endswith("_hooks")]
        return hooks, [len(group["params"]) for group in parameter_groups(value)]
    parts = (part for module in value.modules() for part in vars(module).items())
    layout = [
        len(part) if is_a(part, dict | list) else id(part)
        for name, part in parts
        if name not in _PASSING
    ]
    weights = [(id(p), p.dtype, p.device, modules.hook_count(p)) for p in value.parameters()]
    return hash((*layout, *weights, *map(id, value.modules())))
