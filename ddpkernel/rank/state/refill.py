"""Gives live objects the contents of those that were unpickled from a save, for `%ddp load`.

An object is filled in place only where it is known to stand for the saved one. Any other is
replaced, since it may be something else by now: the last batch is often a row of the data.
"""

import functools
import types
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch.nn.parallel import DistributedDataParallel

from ddpkernel.rank import frames
from ddpkernel.rank.compat import modules
from ddpkernel.rank.state import randomness
from ddpkernel.rank.state.constructors import NotSaved
from ddpkernel.rank.state.definitions import is_from_a_cell
from ddpkernel.rank.state.find import (
    class_data,
    fields,
    function_data,
    holds_training,
    is_a,
    parameter_groups,
    set_field,
)

_ATOMS = frozenset([type(None), bool, int, float, str, bytes])
_ABSENT = object()


def identity_of(value: Any) -> int:
    """A new view often gets the id of the last one, so where its data lies counts too."""
    if is_a(value, numpy.ndarray):
        return id(value) ^ int(value.__array_interface__["data"][0])
    is_plain = type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested
    return id(value) ^ (value.data_ptr() if is_plain else 0)


class Refill:
    def __init__(
        self, original_ids: Mapping[int, int], class_attributes: Mapping[type, dict[str, Any]]
    ) -> None:
        self._original_ids, self._class_attributes = original_ids, class_attributes
        self._own: dict[int, Any] = {}  # what stands for each saved object, by its id
        self._filled: dict[int, Any] = {}  # two that were saved apart may be one object by now
        self._spoken_for = set(original_ids.values())

    def tie(self, live: Any, saved: Any) -> None:
        """For models, optimizers and the like, which the checkpoint fills."""
        self._own[id(saved)] = live
        if is_a(live, torch.nn.Module):
            unfilled = {id(b) for m in live.modules() for b in modules.own_attributes(m).values()}
            for listing in ("named_modules", "named_parameters", "named_buffers"):
                ours, theirs = (dict(getattr(one, listing)()) for one in (live, saved))
                for name in theirs.keys() & ours.keys():
                    if listing != "named_buffers" or id(ours[name]) not in unfilled:
                        self._own[id(theirs[name])] = ours[name]
        elif is_a(live, torch.optim.Optimizer) and len(parameter_groups(live)) == len(
            parameter_groups(saved)
        ):
            groups = zip(saved.param_groups, live.param_groups, strict=True)
            self._own.update((id(theirs), ours) for theirs, ours in groups)
            self._own[id(saved.param_groups)] = live.param_groups

    def value(self, live: Any, saved: Any, is_the_same: bool = False) -> Any:
        """Returns what is to take the live one's place, which may be that one."""
        if type(saved) in _ATOMS:
            return saved
        if id(saved) in self._own:
            return self._own[id(saved)]
        if is_a(saved, NotSaved):
            return saved if live is _ABSENT else live
        if is_a(saved, type | types.FunctionType | types.MethodType) and type(live) is type(saved):
            return self._definition(live, saved)
        if type(live) is type(saved) is types.BuiltinMethodType and live.__name__ == saved.__name__:
            return live  # the saved one is bound to a copy
        if type(saved) is functools.partial:
            ours = _parts(live) if type(live) is functools.partial else _ABSENT
            function, arguments, keywords = self.value(ours, _parts(saved))
            made = self._own[id(saved)] = functools.partial(function, *arguments, **keywords)
            vars(made).update(vars(saved))
            return made
        is_known = (
            self._original_ids.get(id(saved)) == identity_of(live) and id(live) not in self._filled
        )
        is_free = id(live) not in self._filled and identity_of(live) not in self._spoken_for
        is_likely = is_free and (is_the_same or holds_training(live))
        if type(live) is type(saved) and (is_known or is_likely or is_a(saved, tuple)):
            self._filled[id(live)] = live
            return self._fill(live, saved)
        if is_a(saved, DistributedDataParallel):
            raise LookupError("there is no such model to fill")
        return self._fill(saved, saved)  # so that it holds our models, and not its own

    def _definition(self, live: Any, saved: Any) -> Any:
        """Code stays as it is now. Only its data goes back."""
        self._own[id(saved)] = live
        if is_a(live, type):
            self.attributes(live, class_data(self._class_attributes.get(live, {})))
        elif (
            is_a(live, types.FunctionType)
            and live is not saved
            and live.__code__ == saved.__code__
            and (is_from_a_cell(live) or frames.is_users_file(live.__code__.co_filename))
        ):
            for ours, theirs in zip(live.__closure__ or (), saved.__closure__ or (), strict=True):
                ours.cell_contents = self.value(ours.cell_contents, theirs.cell_contents)
            # A default that the user has edited since stays.
            self.value(live.__defaults__, saved.__defaults__)
            for name, part in (saved.__kwdefaults__ or {}).items():
                self.value((live.__kwdefaults__ or {}).get(name, _ABSENT), part)
            for name, part in function_data(saved).items():
                vars(live)[name] = self.value(vars(live).get(name, _ABSENT), part)
        return live

    def _fill(self, live: Any, saved: Any) -> Any:
        is_new = live is saved
        if is_a(saved, tuple):
            ours = live if not is_new and len(live) == len(saved) else [_ABSENT] * len(saved)
            parts = [*map(self.value, ours, saved)]
            if all(part is before for part, before in zip(parts, saved, strict=True)):
                return saved
            return tuple(parts) if type(saved) is tuple else tuple.__new__(type(saved), parts)
        if is_a(saved, torch.Tensor | numpy.ndarray):
            return self._own.setdefault(id(saved), saved if is_new else _copied(live, saved))
        is_container = is_a(saved, dict | list | deque | set)
        has_contents = is_container or fields(saved) or randomness.is_generator(saved)
        if not has_contents or is_a(saved, type | types.ModuleType):
            return saved
        self._own[id(saved)] = live
        if randomness.is_generator(saved):
            randomness.set_state(live, randomness.state_of(saved))
        elif is_container:
            self._items(live, saved)
        for name, part in list(fields(saved).items()):
            ours = _ABSENT if is_new else fields(live).get(name, _ABSENT)
            if (new := self.value(ours, part)) is not (part if is_new else ours):
                object.__setattr__(live, name, new)
        return live

    def _items(self, live: Any, saved: Any) -> None:
        own = {} if live is saved or is_a(live, set) else dict(_keyed(live))
        items = [
            (self.value(_ABSENT, k), self.value(own.get(k, _ABSENT), v)) for k, v in _keyed(saved)
        ]
        if live is saved and all(
            a is c and b is d
            for (a, b), (c, d) in zip(items, _keyed(saved), strict=True)
            if type(b) not in _ATOMS
        ):
            return
        live.clear()
        if is_a(live, dict):
            for key, item in items:
                live[key] = item
        else:
            (live.update if is_a(live, set) else live.extend)(item for _, item in items)

    def attributes(self, live: Any, saved: Mapping[str, Any]) -> None:
        for name, part in saved.items():
            if (new := self.value(ours := getattr(live, name, _ABSENT), part)) is not ours:
                setattr(live, name, new) if is_a(live, torch.nn.Module) else set_field(
                    live, name, new
                )


def _parts(partial: Any) -> tuple[Any, ...]:
    return partial.func, partial.args, partial.keywords


def _keyed(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if is_a(container, dict) else enumerate(container))


def _copied(live: Any, saved: Any) -> Any:
    if (live.shape, live.dtype) != (saved.shape, saved.dtype):
        return saved
    if is_a(live, numpy.ndarray):
        if not live.flags.writeable or is_a(live, numpy.memmap):
            return live  # a file's contents are not the save's to set
        live[...] = saved
    elif live.layout is torch.strided and 0 not in live.stride():
        with torch.inference_mode(live.is_inference()):
            live.detach().copy_(saved)
    else:
        return saved
    return live
