"""Compares a note (notes.py) with how things are now, and makes the undo that leads back to it."""

import io
import os
import sys
from collections.abc import Collection, Iterator
from operator import length_hint
from typing import Any

from ddpkernel.rank.compat import modules
from ddpkernel.rank.state.digest import sample
from ddpkernel.rank.state.find import attributes, is_a
from ddpkernel.rank.state.notes import ENDS, Note, ends, held
from ddpkernel.rank.state.undo import (
    Binding,
    Data,
    Items,
    Slot,
    Unbound,
    Undo,
    equal,
    has_values,
    mapping_of,
    read,
    same,
)


def undo_to(note: Note, forced: Collection[str] = ()) -> Undo:
    """`forced` are the variables that go back even if the user binds them again."""
    undo = Undo(generators=note.generators)
    undo.cursors = [one for one in note.cursors if id(one[0]) not in note.owned]
    for namespace, noted in note.globals.values():
        holder = module_of(namespace) or namespace
        for name, value in noted.items():
            now = namespace.get(name, Unbound)
            if value is not Unbound and (then := held(value)) is not Unbound:
                undo.bindings.append(Binding(name, holder, name, then, now, name in forced))
    for name, holder, copy, is_whole in note.mappings:
        if id(holder) not in note.owned:
            _undo_mapping(undo, name, holder, copy, is_whole)
    for name, holder, length, items in note.sequences:
        _undo_sequence(undo, name, holder, length, items)
    _undo_data(undo, note)
    for parts, training, modes in note.modes:
        flags = [(m, {"training": on}) for m, on in zip(parts.modules, training, strict=True)]
        for module, values in (*flags, *zip(parts.wrappers, modes, strict=True)):
            undo.bindings += (Binding("", module, k, v, v, True) for k, v in values.items())
    for weights, were in note.trainable:
        toggled = ((w, on) for w, on in zip(weights, were, strict=True) if w.requires_grad != on)
        undo.bindings += (Binding("", w, Slot("requires_grad"), on, not on) for w, on in toggled)
    undo.files = [_how_to_open(file) for file in note.files if file.closed]
    undo.lacks += _changed_out_of_reach(note)
    return undo


def _undo_mapping(undo: Undo, name: str, holder: Any, copy: dict[Any, Any], is_whole: bool) -> None:
    keys = [*copy, *(key for key in mapping_of(holder) if key not in copy)] if is_whole else copy
    for key in keys:
        then, now = held(was := copy.get(key, Unbound)), read(holder, key)
        if then is Unbound and was is not Unbound:
            undo.lacks.append(name)
        elif not same(then, now):
            undo.bindings.append(Binding(name, holder, key, then, now))


def _undo_data(undo: Undo, note: Note) -> None:
    buffers = {
        id(buffer)
        for parts, *_ in note.modes
        for module in parts.with_buffers
        for buffer in modules.buffers_of(module).values()
    }
    for tensor, copy in zip(note.tensors, note.copies, strict=True):
        if not has_values(tensor):
            continue
        if id(tensor) in buffers:  # a forward moves them, and looking must cost nothing
            undo.data.append(Data(tensor, copy, None))
        elif tensor.shape == copy.shape and not equal(tensor, copy):
            undo.data.append(Data(tensor, copy, tensor.detach().clone()))
    undo.data += (Data(a, copy, a.copy()) for a, copy in note.arrays if not equal(a, copy))


def _changed_out_of_reach(note: Note) -> Iterator[str]:
    for name, reference, version in note.versions:
        if (tensor := reference()) is not None and modules.version(tensor) != version:
            yield name
    for name, reference, values in note.samples:
        is_there = (tensor := reference()) is not None and has_values(tensor)
        if is_there and not equal(sample(tensor, ENDS), values):
            yield name
    for name, iterator, left in note.items_left:
        if id(iterator) not in note.owned and length_hint(iterator, -1) != left:
            yield name
    for name, value, copy in note.opaque:
        now = attributes(value)
        if id(value) not in note.owned and not all(same(v, now.get(k)) for k, v in copy.items()):
            yield name


def _undo_sequence(undo: Undo, name: str, holder: Any, length: int, items: list[Any]) -> None:
    if len(items) == length:
        if len(holder) != length or not all(map(same, holder, items)):
            undo.items.append(Items(holder, items, len(holder)))
        return
    has_grown = len(holder) >= length and (
        all(map(same, ends(holder, length), items)) if items else is_a(holder, dict)
    )
    if has_grown:
        undo.items += [Items(holder, length, len(holder))] * (len(holder) > length)
    elif items or len(holder) != length or getattr(holder, "maxlen", None) == length:
        undo.lacks.append(name)


def _how_to_open(file: Any) -> tuple[Any, str, str, str | None]:
    mode = "r" if is_a(getattr(file, "buffer", file), io.BufferedReader) else "a"
    return file, os.path.abspath(file.name), mode, getattr(file, "encoding", None)


def module_of(namespace: dict[str, Any]) -> Any:
    module = sys.modules.get(name := namespace.get("__name__", ""))
    return module if name != "__main__" and getattr(module, "__dict__", 0) is namespace else None
