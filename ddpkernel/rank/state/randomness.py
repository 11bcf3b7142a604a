"""Reads and sets the states of random generators."""

import contextlib
import ctypes
import functools
import pickle
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import torch

from ddpkernel.protocol.journal import RandomStates

_GENERATORS = (torch.Generator, random.Random, numpy.random.RandomState, numpy.random.Generator)
_TWISTER_BYTES = 625 * 4  # its key and its place
_defaults: dict[str, Any] = {}  # this rank's


def is_generator(value: Any, is_kind: bool = False) -> bool:
    kind = value if is_kind else type(value)
    return issubclass(kind, _GENERATORS) and not issubclass(kind, random.SystemRandom)


def state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, numpy.random.Generator):
        return pickle.dumps(_as_lists(generator.bit_generator.state))
    if hasattr(generator, "getstate"):
        return pickle.dumps(generator.getstate())
    return pickle.dumps(_as_lists(generator.get_state(legacy=False)))


def _as_lists(state: Any) -> Any:
    # So that it loads with any version of NumPy.
    if isinstance(state, dict):
        return {name: _as_lists(part) for name, part in state.items()}
    return state.tolist() if isinstance(state, numpy.ndarray) else state


def set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    elif hasattr(generator, "setstate"):
        generator.setstate(pickle.loads(state))
    else:
        generator.set_state(pickle.loads(state))


def _default_generators(device: torch.device) -> dict[str, Any]:
    generators = {"python": random, "numpy": numpy.random, "torch": torch.default_generator}
    on_devices = getattr(torch.get_device_module(device.type), "default_generators", ())
    return generators | ({device.type: on_devices[device.index]} if on_devices else {})


def default_states(device: torch.device) -> RandomStates:
    states = {}
    for name, generator in _default_generators(device).items():
        with contextlib.suppress(RuntimeError):  # a CUDA graph is being captured
            states[name] = state_of(generator)
    return states


def set_default_states(device: torch.device, states: Mapping[str, bytes]) -> None:
    for name, generator in _default_generators(device).items():
        if name in states:
            set_state(generator, states[name])


# For notes, which are taken at each step. These states are quicker to read, and can be compared.


class _Cached:
    """Asking a twister takes 70 µs, so a default one is asked only if its memory has changed."""

    def __init__(self, ask: Callable[[], Any], *memory: ctypes.Array[ctypes.c_char]) -> None:
        self._ask, self._memory = ask, memory
        self._seen, self._state = b"", None

    def state(self) -> Any:
        if (memory := b"".join(self._memory)) != self._seen:
            self._state = self._ask()
            self._seen = memory
        return self._state


def _fields_of(instance: Any, kind: type) -> ctypes.Array[ctypes.c_char]:
    header = object.__basicsize__
    return (ctypes.c_char * (kind.__basicsize__ - header)).from_address(id(instance) + header)


_PYTHONS: Any = random.seed.__self__  # type: ignore[attr-defined]
_NUMPYS: Any = numpy.random.mtrand._rand
_pythons = _Cached(random.getstate, _fields_of(_PYTHONS, random.Random.__mro__[1]))


@functools.lru_cache(maxsize=1)  # which keeps the bits, and so their memory
def _numpys(bits: Any) -> Callable[[], Any]:
    if type(bits) is not numpy.random.MT19937:
        return lambda: state_of(numpy.random)
    key = (ctypes.c_char * _TWISTER_BYTES).from_address(bits.ctypes.state_address)
    spare_normal = _fields_of(_NUMPYS, type(_NUMPYS))
    return _Cached(lambda: _look_at_numpys(_NUMPYS), key, spare_normal).state


def look_at(generator: Any) -> Any:
    if generator is random:
        return (*_pythons.state()[:2], _PYTHONS.gauss_next)
    if generator is numpy.random:
        return _numpys(_NUMPYS._bit_generator)()
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, numpy.random.Generator):
        return state_of(generator)
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return _look_at_numpys(generator)


def _look_at_numpys(generator: Any) -> Any:
    state = generator.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return state_of(generator)
    twister = state["state"]
    return twister["key"].tobytes(), twister["pos"], state["has_gauss"], state["gauss"]


def go_back(generator: Any, state: Any) -> None:
    if type(state) is bytes:
        set_state(generator, state)
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(("MT19937", numpy.frombuffer(state[0], numpy.uint32), *state[1:]))


def use_device(device: torch.device) -> None:
    _defaults.update(_default_generators(device))


def look_at_defaults() -> dict[str, Any]:
    return {name: look_at(generator) for name, generator in _defaults.items()}


def go_back_to_defaults(states: Mapping[str, Any]) -> None:
    for name in _defaults.keys() & states.keys():
        go_back(_defaults[name], states[name])


def look_at_all(generators: Sequence[Any]) -> tuple[dict[str, Any], list[Any]]:
    return look_at_defaults(), [*map(look_at, generators)]


def go_back_all(generators: Sequence[Any], states: tuple[dict[str, Any], list[Any]]) -> None:
    go_back_to_defaults(states[0])
    for generator, state in zip(generators, states[1], strict=False):
        go_back(generator, state)
