"""Pickles the variables one by one, so that one which fails, now or on loading, costs no other.

An object that an earlier variable holds is referred to by that variable and its number in that
pickle's memo, so aliases survive. Variables that refer to something rebuilt come last, so that all
others can be loaded before any statement runs again.
"""

import array
import contextvars
import io
import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ddpkernel.rank.state import digest
from ddpkernel.rank.state.find import attributes, holds_training, is_a, outermost
from ddpkernel.rank.state.library_reducers import VariablePickler
from ddpkernel.rank.state.memory import Blob, Layout, Pieces, Stretch
from ddpkernel.rank.state.own_modules import is_in_a_module
from ddpkernel.rank.state.reducers import ITERATORS, SECRET, RefersToRebuilt, Shared
from ddpkernel.rank.state.refill import identity_of

DICTIONARIES = "<dictionaries>"  # the entry that ties instances to dictionaries that have a name
_SHORT = 256  # a shorter string or tuple is just pickled again
_IMMUTABLE = (str, bytes, tuple, frozenset)
_MOST_IDS = 2000
_CONTAINERS = ("builtins", "collections", "types", "argparse", "functools", "logging", "__main__")


@dataclass
class Entry:
    data: Any
    stretches: list[Stretch]
    needs: list[str]
    late: bool
    has_shards: bool
    ids: bytes  # of its objects, by which a load in this process knows them again

    def seal(self, layout: Layout, pieces: Pieces) -> None:
        self.layout, self.stretches = layout, []
        self.blobs = {"data": pieces.blob(self.data), "small": pieces.blob(layout.small)}
        self.blobs["ids"] = pieces.blob(self.ids)

    def digest(self) -> str:
        """Of all but what is in the checkpoint."""
        regions = (r.source for r in self.layout.regions if not (r.key or type(r.source) is int))
        names = [_names(blob) for blob in (self.blobs["data"], self.blobs["small"], *regions)]  # type: ignore[arg-type]
        return digest.of_bytes(repr(names).encode())

    def stored(self, pieces: Pieces) -> dict[str, Any]:
        blobs = self.blobs | {"table": pieces.blob(self.layout.table())}
        about = {"needs": self.needs, "late": self.late, "digest": self.digest()}
        return about | {name: _names(blob) for name, blob in blobs.items()}


def _names(blob: Blob) -> bytes | list[str]:
    return blob if isinstance(blob, bytes) else [piece.name for piece in blob]


class Dump:
    def __init__(self, shared: Shared, is_own_class: Callable[[type], bool]) -> None:
        self._shared, self._is_own_class = shared, is_own_class
        self.entries: dict[str, Entry] = {}
        self.left_out: dict[str, str] = {}  # each with the reason
        self.not_whole: dict[str, str] = {}
        self.unpicklable: list[str] = []  # those left out that a statement could make anew
        self.broken: set[str] = set()  # they lack a part that is no secret and no iterator
        self.files: set[str] = set()
        self.modules: set[str] = set()
        self._alive: list[Any] = []  # so that no id comes round again
        self._instances: list[Any] = []

    def add_all(self, values: Mapping[str, Any]) -> None:
        self._dictionaries = {id(value) for value in values.values() if type(value) is dict}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            late = [name for name, value in values.items() if not self._add(name, value, False)]
            for name in late:
                self._add(name, values[name], True)
            if self._instances:
                self._add(DICTIONARIES, [(one, attributes(one)) for one in self._instances], False)

    def seal(self, pieces: Pieces) -> None:
        layouts = pieces.lay_out({name: entry.stretches for name, entry in self.entries.items()})
        for name, entry in self.entries.items():
            entry.seal(layouts[name], pieces)
        self._alive.clear()
        self._instances.clear()
        self._shared.references.clear()

    def _add(self, name: str, value: Any, late: bool) -> bool:
        """Returns False if it has to wait until the others are done."""
        try:
            data, pickler = self._pickle(value, late, scrubbing=False)
            if any(
                secret.encode(errors="surrogatepass") in data for secret in self._shared.secrets
            ):
                data, pickler = self._pickle(value, late, scrubbing=True)
        except RefersToRebuilt:
            return False
        except Exception as error:  # pickling runs the objects' own code
            self._leave_out(name, value, f"it can't be pickled ({type(error).__name__}: {error})")
            return True
        if pickler.holes.keys() - {SECRET, *ITERATORS}:
            self.broken.add(name)
        if holes := list(pickler.holes):
            reason = f"it {'is' if id(value) in pickler.left_out else 'holds'} {holes[0]}"
            if SECRET in holes and not holds_training(value):
                self.left_out[name] = f"it holds {SECRET}"
                return True
            # A library's object that lacks a part is of no use, and a module makes its own again.
            of_use = self._is_ours(value) or holds_training(value)
            if id(value) in pickler.left_out or is_in_a_module(name) or not of_use:
                self._leave_out(name, value, reason)
                return True
            places = outermost(value, lambda part: id(part) in pickler.left_out)
            where = "".join(f", at `{name}{path}`," for path, _ in islice(places, 1))
            self.not_whole[name] = f"all but {' and '.join(holes[:3])}{where or ' in it'} is saved"
        if pickler.remarks:
            self.not_whole[name] = "; ".join(
                filter(None, [self.not_whole.get(name), *pickler.remarks])
            )
        self._keep(name, data, pickler, late)
        return True

    def _pickle(self, value: Any, late: bool, scrubbing: bool) -> tuple[bytes, VariablePickler]:
        pickler = VariablePickler(file := io.BytesIO(), self._shared, late, scrubbing)
        pickler.named_dictionaries = self._dictionaries
        pickler.dump(value)
        return file.getvalue(), pickler

    def _leave_out(self, name: str, value: Any, reason: str) -> None:
        self.broken.add(name)
        self.left_out[name] = reason.partition("\n")[0][:200]
        # A new iterator would be at its start, and a new model untrained.
        has_position = hasattr(type(value), "__next__") or is_a(value, io.IOBase)
        is_data = self._is_ours(value) or is_a(value, threading.local | contextvars.ContextVar)
        has_state = has_position or holds_training(value) or (is_in_a_module(name) and is_data)
        self.unpicklable += [name] * (not has_state)

    def _is_ours(self, value: Any) -> bool:
        return type(value).__module__ in _CONTAINERS or self._is_own_class(type(value))

    def _keep(self, name: str, data: bytes, pickler: VariablePickler, late: bool) -> None:
        memo, references = pickler.memo.copy(), self._shared.references
        private = pickler.by_name | pickler.left_out
        for identity, (number, part) in memo.items():
            if (type(part) not in _IMMUTABLE or len(part) > _SHORT) and identity not in private:
                references[identity] = ("entry", name, number)
        ids = array.array("Q", bytes(8 * len(memo) * (len(memo) < _MOST_IDS)))
        for number, part in memo.values() if ids else ():
            ids[number] = identity_of(part)
        self._alive.append(memo)
        self._instances += () if late else pickler.dictionaries
        self.files |= pickler.files
        self.modules |= pickler.modules
        self.entries[name] = Entry(
            data, pickler.stretches, [*pickler.needs], late, pickler.has_shards, ids.tobytes()
        )
