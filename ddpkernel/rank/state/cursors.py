"""An iterator that knows its place, and can go back to an earlier one or into a save.

It keeps the call that made it, a note of the arguments as they were then, and the random states at
those draws that matter. To go back, it hands out again the few items that it has kept. Where those
won't do, it makes the call again and draws up to its place.
"""

import contextlib
import copy
import dis
import gc
import inspect
import itertools
import time
import types
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils.data import IterableDataset

from ddpkernel.boundary import contained
from ddpkernel.rank.compat import loaders, modules
from ddpkernel.rank.state import randomness
from ddpkernel.rank.state.changes import undo_to
from ddpkernel.rank.state.find import attributes, is_a, is_among, is_scalar
from ddpkernel.rank.state.notes import Counted, Note
from ddpkernel.rank.state.undo import Undo

_MOST_KEPT, _MOST_KEPT_BYTES = 64, 256e6
_MOST_STATES = 1000
_PLAIN = (range, list, tuple, dict, set, frozenset, torch.Tensor, numpy.ndarray)
_VIEWS = tuple(map(type, ({}.keys(), {}.values(), {}.items())))
# They pass each item on as it is, and keep none.
_PASSING = (iter, enumerate, zip, itertools.islice, itertools.chain)
_RUN_NO_CODE = (*_PASSING, reversed, itertools.count, itertools.cycle, itertools.product)
_SIDE_EFFECTS = ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "append", "pop", "popleft", "add")


class _Kept(NamedTuple):
    item: Any  # or StopIteration
    versions: list[tuple[Any, int]]
    states: Any  # after it was drawn
    flags: list[Any]  # see loaders.flags_of


class Cursor(Counted):
    seconds_loading = 0.0  # that all of them have taken
    steps_taken = 0  # by any optimizer
    _trains = False  # as it draws, so that drawing again would repeat steps

    def __init__(self, make: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.count = 0  # of the draws that the user's code has made
        self.skipped: set[int] = set()
        self.failed_at: int | None = None
        self.is_named = False  # a variable has it, and not just a loop
        self._call: tuple[Any, Any, Any] = make, args, kwargs
        self._items: Any = None
        self._drawn = 0
        self._saved_length: int | None = None
        self._kept: dict[int, _Kept] = {}
        self._room = 0.0  # bytes, for those
        self._before: dict[int, Any] = {}  # random states, by the draw that followed
        self._recent: dict[int, Any] = {}
        self._lacks_states = self._is_broken = False
        self._frozen: tuple[Undo, Note] | None = None
        self._look_at_sources()
        self._inner_counts = [one.count for one in self._inner]
        self._had_workers = [loaders.has_started_workers(one) for one in self._loaders]
        self._epochs = [*map(loaders.epoch_of, self._loaders)]
        self._note_birth()
        self._first = self._states()

    @staticmethod
    def around(make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Makes the call. If it gives an iterator, returns a cursor in its place."""
        cursor = Cursor(make, args, kwargs)
        result = make(*args, **kwargs)
        if not hasattr(type(result), "__next__") or is_a(result, Cursor):
            return result
        cursor._items = result
        return cursor

    def _look_at_sources(self) -> None:
        make, args, kwargs = self._call
        found = [
            *args,
            *kwargs.values(),
            *([make.__self__] if is_a(make, types.MethodType) else []),
        ]
        self._bars = [one for one in found if is_among(type(one), "tqdm.tqdm")]
        found += (bar.iterable for bar in self._bars)
        self._sources = [one for one in found if not any(one is bar for bar in self._bars)]
        self._inner = [one for one in self._sources if is_a(one, Cursor)]
        self._loaders = [one for one in self._sources if loaders.is_loader(one)]
        others = [one for one in self._sources if not _is_plain(one)]
        self.is_plain = not others and any(make is one for one in _RUN_NO_CODE)
        # Then a batch depends on no earlier one, so those before the place need not be loaded.
        self._is_indexed = any(make is one for one in _PASSING) and all(
            one._is_indexed if is_a(one, Cursor) else loaders.is_indexed(one) for one in others
        )
        self._owned = [one for one in others if hasattr(type(one), "__iter__")]
        self._owned = [one for one in self._owned if not is_a(one, torch.nn.Module)]
        self.has_side_effects = _has_side_effects(make)

    def _note_birth(self) -> None:
        self._birth: Note | None = None if self.is_plain else self._note()
        self._generators = [one for one, _ in self._birth.generators] if self._birth else []
        self._generators += (one for inner in self._inner for one in inner._generators)

    def _note(self) -> Note:
        note = Note(of_data=True)
        for source in (*self._sources, self._call[0]):
            note.add("", source)
        return note.finish()

    def _states(self) -> Any:
        return None if self.is_plain else randomness.look_at_all(self._generators)

    # As an iterator

    def __iter__(self) -> "Cursor":
        return self

    def __next__(self) -> Any:
        while self.count in self.skipped:
            self._take()
        return self._take()

    def __len__(self) -> int:
        return len(self._started())

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return repr(self._items) if self._items is not None else f"<iterator at item {self.count}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_items" not in vars(self):
            raise AttributeError(name)
        return getattr(self._started(), name)

    def _started(self) -> Any:
        if self._items is None:
            self.make_again()
        return self._items

    def _take(self) -> Any:
        if self._items is None or (self.count < self._drawn and self.count not in self._kept):
            self.make_again()
        at = self.count
        self.count += 1
        if at < self._drawn:
            return self._take_kept(self._kept[at])
        if self.is_plain:
            self._drawn += 1
            return next(self._items)
        before = self._recent[at] = self._states()
        self._recent.pop(at - _MOST_KEPT - 2, None)
        began, loaded = time.perf_counter(), Cursor.seconds_loading  # which an inner one adds to
        steps = Cursor.steps_taken
        try:
            item = self._draw()
        except StopIteration:
            self._keep(at, StopIteration, before)
            raise
        except BaseException:
            self.failed_at, self._is_broken = at, True
            raise
        finally:
            self._trains |= Cursor.steps_taken != steps
        Cursor.seconds_loading = loaded + time.perf_counter() - began
        self._keep(at, item, before)
        return item

    def _draw(self) -> Any:
        self._drawn += 1
        if self.skipped and not self.skipped.isdisjoint((self._drawn - 1, self._drawn)):
            with loaders.passing_over(lambda: False, lambda: True):
                return next(self._items)
        return next(self._items)

    def _keep(self, at: int, item: Any, before: Any) -> None:
        after = self._states()
        if after != before and (at == 0 or not self._is_indexed):
            if len(self._before) < _MOST_STATES:
                self._before[at] = before
            else:
                self._lacks_states = True
        if self._room > 0 and len(self._kept) < _MOST_KEPT:
            tensors: list[Any] = []
            with contextlib.suppress(TypeError):  # a change to it would not show
                kept = _copy(item, tensors)
                versions = [(one, modules.version(one)) for one in tensors]
                flags = [*map(loaders.flags_of, self._loaders)]
                self._kept[at] = _Kept(kept, versions, after, flags)
                self._room -= sum(one.numel() * one.element_size() for one in tensors)

    def _take_kept(self, kept: _Kept) -> Any:
        randomness.go_back_all(self._generators, kept.states)
        for loader, flags in zip(self._loaders, kept.flags, strict=True):
            loaders.set_flags(loader, flags)
        if kept.item is StopIteration:
            raise StopIteration
        return _copy(kept.item, [])

    # Going back

    def noted(self) -> Iterable[Any]:
        if self._kept:
            self._kept = {at: one for at, one in self._kept.items() if at >= self.count}
        self._room, self._frozen = _MOST_KEPT_BYTES, None
        return self._owned

    def let_go(self) -> None:
        """Of the items that it has handed out, and keeps no more."""
        self.noted()
        self._room = 0

    def drop(self) -> None:
        """Frees the iterator. Going back makes it again."""
        if self.can_be_made_again:
            self._items, self._kept = None, {}
            for inner in (one for one in self._inner if not one.is_named):
                inner.drop()

    def freeze(self, only_if_thawed: bool = False) -> None:
        """From now on, a change to its sources is the user's doing."""
        if self._birth and not (only_if_thawed and self._frozen):
            self._frozen = undo_to(self._birth), self._note()
        for inner in self._inner:
            inner.freeze(only_if_thawed)

    @property
    def can_be_made_again(self) -> bool:
        one_shot = (o for o in self._sources if hasattr(type(o), "__next__") and not attributes(o))
        if self._trains or any(True for _ in one_shot):
            return False
        return all(inner.can_be_made_again for inner in self._inner)

    def doubt(self) -> str:
        """Why its items may be others once it is made again."""
        if any(self._had_workers):
            return "the loader's persistent workers start again, with other random numbers"
        if self._lacks_states:
            return "the data's own random numbers may be others"
        return next(filter(None, (inner.doubt() for inner in self._inner)), "")

    def holds(self, count: int) -> bool:
        """Whether it can go on from there as it is."""
        if self._items is None or self._is_broken or self._sources_have_changed():
            return False
        if count < self._drawn and self.has_side_effects and self.can_be_made_again:
            return False
        kept = [self._kept.get(at) for at in range(count, self._drawn)]
        return all(one and all(modules.version(t) == v for t, v in one.versions) for one in kept)

    def _sources_have_changed(self) -> bool:
        if not self._frozen:
            return False
        changes = undo_to(self._frozen[1])
        bindings = (one for one in changes.bindings if one.then is not one.since)
        return bool(any(bindings) or changes.items or changes.data or changes.lacks)

    def replace_sources(self, new: Mapping[int, Any]) -> None:
        """With what the user has bound in their place, by the old ones' ids."""
        make, args, kwargs = self._call
        for inner in self._inner:
            inner.replace_sources(new)
        if any(id(one) in new for one in (*self._sources, make)):
            length = self.length()
            sizes = [*map(loaders.batch_size, self._loaders)]
            for bar in self._bars:
                bar.iterable = new.get(id(bar.iterable), bar.iterable)
            self._call = (
                new.get(id(make), make),
                tuple(new.get(id(one), one) for one in args),
                {name: new.get(id(one), one) for name, one in kwargs.items()},
            )
            self._look_at_sources()
            self._had_workers, self._items = [False] * len(self._loaders), None
            if [*map(loaders.batch_size, self._loaders)] != sizes:
                self._saved_length = length
                self.count = self.rescaled(self.count)
        elif any(inner._items is None for inner in self._inner):
            self._items = None

    def begins_like(self, other: "Cursor") -> bool:
        pairs = zip(self._sources, other._sources, strict=False)
        return all(one == two for one, two in pairs if type(one) is type(two) is range)

    def length(self) -> int | None:
        """Of its first loader."""
        if self._loaders and (length := _length_of(self._loaders[0])) is not None:
            return length
        return next((inner.length() for inner in self._inner), None)

    def rescaled(self, count: int) -> int:
        """The place as far through its data, now that it has another number of batches."""
        was, now = self._saved_length, self.length()
        if not (was and now) or was == now:
            return count
        self._recent, self.skipped = {}, set()
        return count * now // was

    def _ends(self) -> Iterator[tuple["Cursor", int]]:
        """The lengths at which it would end, each with the cursor that counts towards it."""
        if any(self._call[0] is one for one in (iter, enumerate, zip)):
            for source in self._sources:
                if is_a(source, Cursor):
                    yield from source._ends()
                elif (length := _length_of(source)) is not None:
                    yield self, length

    @property
    def total(self) -> int | None:
        return min((length for _, length in self._ends()), default=None)

    def is_at_its_end(self) -> bool:
        # A length that it has gone past was only a guess.
        return any(cursor.count == length for cursor, length in self._ends())

    @property
    def is_empty(self) -> bool:
        return self.is_plain and all(type(one) is tuple and not one for one in self._sources)

    @property
    def failed_batch(self) -> int:
        if self.failed_at is None:
            return self.count - 1
        return self.failed_at + (self.lookahead if self.failed_at else 0)

    @property
    def lookahead(self) -> int:
        """How many batches its loader loads before they are asked for."""
        ahead = [*map(loaders.lookahead, self._loaders), *(i.lookahead for i in self._inner)]
        return max(ahead, default=0)

    def make_again(self) -> None:
        if not self.can_be_made_again:
            raise RuntimeError("This iterator can't go back to where it was. Make it again.")
        outside, now = self._states(), self._note()
        self._undo_to_birth().apply()
        back = undo_to(now)
        back.bindings = [b for b in back.bindings if not any(b.holder is o for o in self._owned)]
        back.generators, self._frozen = [], None
        try:
            self._start()
            self._draw_up_to(self.count)
        except BaseException:
            self._items = None
            raise
        finally:
            back.apply()
            if outside is not None:
                randomness.go_back_all([], outside)

    def _undo_to_birth(self) -> Undo:
        if self._frozen:
            return self._frozen[0]
        return undo_to(self._birth) if self._birth else Undo()

    def _start(self) -> None:
        make, args, kwargs = self._call
        self._items, self._drawn, self._kept = None, 0, {}
        self.failed_at, self._is_broken = None, False
        for inner, count in zip(self._inner, self._inner_counts, strict=True):
            inner.count = count
            inner.make_again()
        for bar in self._bars:
            show_again(bar)
        for loader, had_workers in zip(self._loaders, self._had_workers, strict=True):
            loaders.start_over(loader, had_workers)
        for loader, epoch in zip(self._loaders, self._epochs, strict=False):
            loaders.set_epoch(loader, epoch)
        if not self.is_plain:
            self._birth = self._note()
            randomness.go_back_all(self._generators, self._first)
        self._items = make(*args, **kwargs)

    def _draw_up_to(self, count: int) -> None:
        def is_needless() -> bool:
            return self._is_indexed and self._drawn < count - 1

        def may_fail() -> bool:
            return not self.skipped.isdisjoint((self._drawn, self._drawn + 1))

        with loaders.passing_over(is_needless, may_fail):
            while self._drawn < count:
                if states := self._before.get(self._drawn) or self._recent.get(self._drawn):
                    randomness.go_back_all(self._generators, states)
                next(self._items, None)
                self._drawn += 1

    def __getstate__(self) -> dict[str, Any]:
        if self._trains:
            raise TypeError("this iterator trains as it goes, so it can't be made again")
        make, args, kwargs = self._call
        return {
            # Another process would take a set in another order.
            "call": (make, [list(a) if is_a(a, set | frozenset) else a for a in args], kwargs),
            "birth": self._undo_to_birth().for_a_save(),
            "length": self.length(),
            **{name: vars(self)[name] for name in _SAVED},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in _SAVED})
        self._call, self._items, self._drawn, self._kept = state["call"], None, 0, {}
        self._room, self._is_broken, self._birth = 0, False, None
        self._look_at_sources()
        self._saved_length = state["length"]
        self._frozen = state["birth"], Note()


_SAVED = (
    "count", "skipped", "failed_at", "_before", "_recent", "_lacks_states", "_first",
    "_generators", "_inner_counts", "_had_workers", "is_named", "_epochs",
)  # fmt: skip


def _length_of(source: Any) -> int | None:
    with contained:  # a dataset's `__len__` may raise anything
        return len(source)
    return None


def _is_plain(value: Any) -> bool:
    return (
        value.is_plain if is_a(value, Cursor) else is_scalar(value) or is_a(value, _PLAIN + _VIEWS)
    )


def repeats_its_items(items: Any) -> bool:
    """Whether going through it runs no code, and so gives the same items whenever that is done."""
    if is_among(type(items), "tqdm.tqdm"):
        return _is_plain(items.iterable)
    if not hasattr(type(items), "__next__") or is_a(items, Cursor):
        return _is_plain(items)
    is_builtin = type(items).__module__ in ("builtins", "itertools")
    held = [p for one in gc.get_referents(items) for p in (one if type(one) is tuple else [one])]
    runs_code = is_a(items, types.GeneratorType | map | filter) or not is_builtin
    return not runs_code and all(repeats_its_items(p) for p in held if hasattr(type(p), "__next__"))


def _has_side_effects(function: Any) -> bool:
    """Whether a draw from this generator does more than a kept item would repeat."""
    if not inspect.isgeneratorfunction(function) or not hasattr(function, "__code__"):
        return False
    code = function.__code__
    done = {*code.co_names, *(one.opname for one in dis.get_instructions(code))}
    return not done.isdisjoint(_SIDE_EFFECTS)


def _copy(item: Any, tensors: list[Any]) -> Any:
    """Of its containers, since a loop may pop the labels from its batch."""
    kind = type(item)
    if issubclass(kind, torch.Tensor):
        tensors.append(item)
    elif kind in (list, tuple):
        return kind([_copy(part, tensors) for part in item])
    elif issubclass(kind, tuple) and hasattr(kind, "_make"):
        return kind._make(_copy(part, tensors) for part in item)
    elif issubclass(kind, dict | UserDict):
        copied = copy.copy(item)
        copied.update({key: _copy(part, tensors) for key, part in item.items()})
        return copied
    elif kind is numpy.ndarray:
        return item.copy()
    elif not (is_scalar(item) or item is StopIteration):
        raise TypeError
    return item


def show_again(bar: Any, done: int = 0) -> None:
    """In place, since the loop may call it. One that the user had turned off stays so."""
    if "desc" in vars(bar):
        options = {name: vars(bar).get(name) for name in ("desc", "total", "leave", "unit")}
        bar.get_lock()  # which a new process has yet to make
        bar.close()
        bar.__init__(bar.iterable, initial=done, **options)


def is_of_data(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether the call would give an iterator over batches. Others are left as they are."""
    if inspect.isgeneratorfunction(function):
        return True
    sources = [one.iterable if is_among(type(one), "tqdm.tqdm") else one for one in args]
    firsts = [one[0] for one in sources if type(one) in (list, tuple) and one]
    firsts += [one[0] for one in firsts if type(one) in (list, tuple) and one]
    is_own = (type(one).__module__ == "__main__" for one in sources)
    return any(is_own) or any(
        loaders.is_loader(one) or is_a(one, Cursor | torch.Tensor | IterableDataset)
        for one in (*sources, *firsts)
    )
