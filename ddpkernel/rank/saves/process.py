"""What is in no variable: the process's directory and environment, and torch's switches."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ddpkernel.protocol.hosts import RankSpec
from ddpkernel.rank.compat import modules
from ddpkernel.rank.state.data_reducers import portable

_NAMES_A_SECRET = re.compile(
    r"(^|_)(TOKEN|SECRET|PASS(WORD|WD)?|(API)?KEY|CREDENTIALS?)(_|$)", re.I
)
_SHORTEST_TOKEN = 8

Switch = tuple[Callable[[], Any], Callable[[Any], object]]


def environment_name(variable: str) -> str:
    return f"os.environ[{variable!r}]"


def _attribute(owner: Any, name: str) -> Switch:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _switches(device: torch.device) -> dict[str, Switch]:
    """Those that change results. A function of the user's often sets them."""
    backends = torch.backends
    return {
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "device": (
            lambda: (chosen := modules.default_device()) and chosen.type,
            lambda kind: torch.set_default_device(device if kind == device.type else kind),
        ),
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
        "anomalies": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        "hook ids": _attribute(RemovableHandle, "next_id"),
        **{
            f"cudnn {name}": _attribute(backends.cudnn, name)
            for name in ("enabled", "benchmark", "deterministic", "allow_tf32")
        },
    }


class Process:
    def __init__(self, spec: RankSpec) -> None:
        self._spec, self.home = spec, os.getcwd()
        self._switches = _switches(torch.device(spec.device))
        self.passwords: set[str] = set()  # that getpass has returned
        self.note_start()

    def note_start(self) -> None:
        self._environment, self._path = dict(os.environ), list(sys.path)
        self._at_start = self._read_switches()

    def _read_switches(self) -> dict[str, Any]:
        found = {}
        for name, (get, _) in self._switches.items():
            with contextlib.suppress(RuntimeError):  # torch has two ways to set some, and no mixing
                found[name] = get()
        return found

    def secrets(self) -> list[str]:
        tokens = (
            value
            for name, value in os.environ.items()
            if _NAMES_A_SECRET.search(name)
            and len(value) >= _SHORTEST_TOKEN
            and not os.path.exists(value)
        )
        return [*filter(None, self.passwords), *tokens]

    def state(self) -> tuple[dict[str, Any], list[str]]:
        """What has changed since the rank started, and the variables left out as secret."""
        names = ({*os.environ, *self._environment}) - self._spec.environment.keys()
        changed = {
            n: os.environ.get(n) for n in names if os.environ.get(n) != self._environment.get(n)
        }
        secrets = self.secrets()
        secret = [n for n, value in changed.items() if value and value in secrets]
        first = next((at for at, entry in enumerate(sys.path) if entry in self._path), 0)
        added = [(str(p), at < first) for at, p in enumerate(sys.path) if p not in self._path]
        switches = self._read_switches().items()
        return {
            "directory": portable(os.getcwd(), self.home),
            "environment": {name: value for name, value in changed.items() if name not in secret},
            "path": [
                (portable(p, self.home) if os.path.isabs(p) else "", p, first) for p, first in added
            ],
            "switches": {
                name: value for name, value in switches if value != self._at_start.get(name)
            },
        }, secret

    def restore(self, state: Mapping[str, Any]) -> None:
        with contextlib.suppress(OSError):  # whatever needs it will be named
            os.chdir(os.path.join(self.home, state["directory"]))
        for name, value in state["environment"].items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        for moved, entry, is_first in reversed(state["path"]):
            entry = os.path.normpath(os.path.join(self.home, moved)) if moved else entry
            if entry not in sys.path:
                sys.path.insert(0 if is_first else len(self._path), entry)
        now = self._read_switches()
        for name, value in state["switches"].items():
            if value != now.get(name) and not (name == "hook ids" and value < now[name]):
                self._switches[name][1](value)
