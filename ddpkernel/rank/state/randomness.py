"""Reads and sets the states of random generators."""

import contextlib
import ctypes
import pickle
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch

from ddpkernel.protocol.journal import RandomStates

_GENERATORS = (torch.Generator, random.Random, numpy.random.RandomState, numpy.random.Generator)
_TWISTER_BYTES = 625 * 4  # its key and its place
_numpys: tuple[bytes, Any] = b"", None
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


def look_at(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, numpy.random.Generator):
        return state_of(generator)
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return _look_at_numpys(generator)


def _look_at_numpys(generator: Any) -> Any:
    """Asking takes 70 µs, so the default one is asked only if its memory shows a move."""
    global _numpys
    bits = numpy.random.get_bit_generator() if generator is numpy.random else None
    is_usual = type(bits) is numpy.random.MT19937
    memory = ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES) if is_usual else b""  # type: ignore[union-attr]
    if memory and memory == _numpys[0]:
        return _numpys[1]
    state = generator.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return state_of(generator)
    found = (
        state["state"]["key"].tobytes(),
        state["state"]["pos"],
        state["has_gauss"],
        state["gauss"],
    )
    if memory:  # a spare normal number is handed out with no move
        _numpys = (b"" if state["has_gauss"] else memory), found
    return found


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
