"""Puts back what has changed since a note (changes.py), but for what the user has changed since.

An `Undo` goes into saves, so its classes and their fields are part of their format.
"""

import contextlib
import io
import types
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy
import torch

from ddpkernel.rank.state import randomness
from ddpkernel.rank.state.find import attributes, is_a, is_scalar


class Unbound:
    """The value of a name that has none."""


class Binding(NamedTuple):
    name: str  # of the variable that leads to it
    holder: Any  # a dictionary, an object, a class, a module or a closure's cell
    key: Any
    then: Any
    since: Any  # as the accident left it. Any other value is the user's doing
    forced: bool = False

    @property
    def now(self) -> Any:
        return read(self.holder, self.key)


class Items(NamedTuple):
    holder: Any  # a list, a set or a deque
    then: list[Any] | int  # or just its length, if it has only grown
    length_since: int


class Data(NamedTuple):
    target: Any  # a tensor or an array
    then: Any
    since: Any  # None if it goes back whatever it holds


class Gradients(NamedTuple):
    parameters: list[Any]
    then: list[Any] | None  # None if they were spent, so that zeros will do

    @property
    def are_absent(self) -> bool:
        """As they were then."""
        now = [parameter.grad for parameter in self.parameters]
        return self.then is not None and all(one is None for one in (*self.then, *now))


@dataclass
class Undo:
    bindings: list[Binding] = field(default_factory=list)
    items: list[Items] = field(default_factory=list)
    data: list[Data] = field(default_factory=list)
    gradients: list[Gradients] = field(default_factory=list)
    generators: list[tuple[Any, Any]] = field(default_factory=list)
    cursors: list[tuple[Any, int]] = field(default_factory=list)
    files: list[tuple[Any, str, str, str | None]] = field(default_factory=list)
    lacks: list[str] = field(default_factory=list)  # the variables that it can't put back

    def changed_by_the_user(self) -> Iterator[Binding]:
        # One that is as it was then may have been put back by a continue that never arrived.
        changed = (b for b in self.bindings if not (b.forced or same(b.now, b.since)))
        return (b for b in changed if not same(b.now, b.then))

    def adopt_the_users_changes(self) -> None:
        """So that a later change is seen as one from those."""
        changed = set(map(id, self.changed_by_the_user()))
        self.bindings = [
            b._replace(then=b.now, since=b.now) if id(b) in changed else b for b in self.bindings
        ]

    def for_a_save(self) -> "Undo":
        """Without what has not changed, which may not pickle. `after` makes up for that."""
        return replace(
            self,
            bindings=[b for b in self.bindings if not same(b.then, b.now) or (b.forced and b.name)],
            data=[one for one in self.data if one.since is not None or not equal(*one[:2])],
            gradients=[one for one in self.gradients if not one.are_absent],
        )

    def after(self, earlier: "Undo") -> None:
        """Takes on what that puts back and this leaves alone."""
        own = {(id(one.holder), one.key) for one in self.bindings}
        self.bindings += (one for one in earlier.bindings if (id(one.holder), one.key) not in own)
        self.data[:0] = earlier.data
        self.gradients[:0] = earlier.gradients

    def scalars_as_they_are(self) -> "Undo":
        """Of the objects' attributes that it knows."""
        inner = (b for b in self.bindings if b.key != b.name and is_scalar(b.now))
        return Undo([b._replace(then=b.now, forced=True) for b in inner])

    def apply(self) -> None:
        for binding in self.bindings:
            if binding.forced or same(binding.now, binding.since):
                _write(binding.holder, binding.key, binding.then)
        for holder, then, length in self.items:
            if len(holder) == length:
                _refill(holder, then)
        for target, then, since in self.data:
            is_there = is_a(target, numpy.ndarray) or has_values(target)
            if is_there and target.shape == then.shape and (since is None or equal(target, since)):
                _copy_into(target, then)
        for parameters, gradients in self.gradients:
            _set_gradients(parameters, gradients)
        for how in self.files:
            _open_again(*how)
        self.set_generators()

    def set_generators(self) -> None:
        for generator, state in self.generators:
            randomness.go_back(generator, state)


def same(one: Any, other: Any) -> bool:
    """Numbers and texts don't keep their identity in a save."""
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) is tuple:
        return len(one) == len(other) and all(map(same, one, other))
    return is_scalar(one) and bool(one == other or (one != one and other != other))


def equal(one: Any, other: Any) -> bool:
    if is_a(one, numpy.ndarray):
        return bool(one.tobytes() == other.tobytes())
    return bool(((one == other) | ((one != one) & (other != other))).all())


def has_values(tensor: Any) -> bool:
    """To read one whose memory FSDP has freed would crash the process."""
    is_odd = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    if tensor.layout is not torch.strided or is_odd:
        return False
    return bool(tensor.untyped_storage().nbytes())


def mapping_of(holder: Any) -> Any:
    if is_a(holder, dict):
        return holder
    return vars(holder) if is_a(holder, type | types.ModuleType) else attributes(holder)


def read(holder: Any, key: Any) -> Any:
    with contextlib.suppress(ValueError, AttributeError):  # it is empty
        if type(holder) is types.CellType:
            return holder.cell_contents
        if type(key) is Slot:
            return object.__getattribute__(holder, key)
        return mapping_of(holder).get(key, Unbound)
    return Unbound


class Slot(str):
    """The name of an attribute that is in no dictionary."""


def _write(holder: Any, key: Any, value: Any) -> None:
    if read(holder, key) is value:
        return
    if type(holder) is types.CellType:
        holder, key = holder, Slot("cell_contents")
    if type(key) is Slot or is_a(holder, type):
        kind = type if is_a(holder, type) else object
        if value is Unbound:
            kind.__delattr__(holder, key)
        else:
            kind.__setattr__(holder, key, value)
    elif value is Unbound:
        del mapping_of(holder)[key]
    else:
        mapping_of(holder)[key] = value


def _refill(holder: Any, then: list[Any] | int) -> None:
    if isinstance(then, int):
        while len(holder) > then:
            holder.popitem() if is_a(holder, dict) else holder.pop()
    else:
        holder.clear()
        (holder.extend if is_a(holder, list | deque) else holder.update)(then)


def _copy_into(target: Any, values: Any) -> None:
    if is_a(target, numpy.ndarray):
        if not equal(target, values):
            target[...] = values
    elif not equal(target, values := values.to(target.device)):
        with torch.inference_mode(target.is_inference()):
            target.detach().copy_(values)


def _set_gradients(parameters: list[Any], gradients: list[Any] | None) -> None:
    for at, parameter in enumerate(parameters):
        if gradients is not None:
            then = gradients[at]
            parameter.grad = None if then is None else then.to(parameter.device, copy=True)
        elif parameter.grad is not None:
            parameter.grad.detach().zero_()


def _open_again(file: Any, path: str, mode: str, encoding: str | None) -> None:
    """In place, since a writer or a handler may hold it. The accident's unwinding closed it."""
    if file.closed:
        raw = io.FileIO(path, mode)
        if encoding is None:
            file.__init__(raw)
        else:
            buffered = io.BufferedReader if mode == "r" else io.BufferedWriter
            file.__init__(buffered(raw), encoding, line_buffering=file.line_buffering)
