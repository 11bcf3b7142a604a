"""The settings, where they come from, and which source wins."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from jupyter_core.paths import jupyter_config_path
from traitlets.config.loader import JSONFileConfigLoader, PyFileConfigLoader

from ddpkernel.model.errors import UsageError, suggest

PREFIX = "DDPKERNEL_"
SECTION = "DDPKernel"
_FORCE = "--force="
_FILES = ("jupyter_config", "ddpkernel_config")  # the later is the stronger


def _count(text: str) -> int | None:
    if text in ("auto", "none"):
        return None
    if not re.fullmatch(r"\+?[0-9]{1,9}", text) or int(text) < 1:
        raise ValueError("a whole number from 1 up, or auto")
    return int(text)


def _switch(text: str) -> bool:
    if text not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("1 or 0 (or true or false)")
    return text in ("1", "true", "yes", "on")


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9][0-9_]{0,12}(?:\.[0-9]+)?) ?([km]?)b?", text)
    size = match and float(match[1].replace("_", "")) * {"": 1, "k": 1e3, "m": 1e6}[match[2]]
    if not size or not 1e3 <= size <= 1e8:
        raise ValueError("a size from 1kB to 100MB, such as 500kB")
    return int(size)


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"{', '.join(choices[:-1])} or {choices[-1]}")
        return text

    return parse


def _setting(default: Any, parse: Callable[[str], Any], flags: str, about: str) -> Any:
    return field(default=default, metadata={"parse": parse, "flags": flags, "about": about})


@dataclass(frozen=True)
class Settings:
    ranks: int | None = _setting(
        None, _count, "-n --ranks", "How many ranks. By default one for each GPU, or 2 without any"
    )
    backend: str = _setting(
        "auto",
        _one_of("auto", "nccl", "gloo"),
        "--backend",
        "auto, nccl or gloo. auto takes nccl when each rank can have its own GPU",
    )
    start_method: str = _setting(
        "fork",
        _one_of("fork", "spawn"),
        "--start-method",
        "fork ranks from one process that has imported torch, or spawn each on its own",
    )
    check: bool = _setting(
        False, _switch, "--check", "Compare each collective across ranks before sending it"
    )
    keep_going: bool = _setting(
        False, _switch, "--keep-going", "When a rank fails, let the others run until they need it"
    )
    live: bool = _setting(
        True, _switch, "--live", "Show output while a cell runs. Off, it is sent once, at the end"
    )
    output_limit: int = _setting(
        1_000_000, _size, "--output-limit", "How much text a cell shows, 1MB by default"
    )


_FIELDS = {spec.name: spec for spec in fields(Settings)}
FLAGS = {flag: name for name, spec in _FIELDS.items() for flag in spec.metadata["flags"].split()}
ABOUT = {spec.metadata["flags"]: spec.metadata["about"] for spec in _FIELDS.values()}

# A setting's name -> its text, and where it was found.
Layer = dict[str, tuple[str, str]]


def resolve(*layers: Layer) -> Settings:
    """Strongest layer first. A bad value that a stronger one hides does no harm."""
    values = {}
    for name, spec in _FIELDS.items():
        text, origin = next((layer[name] for layer in layers if name in layer), (None, ""))
        if text is not None:
            try:
                values[name] = spec.metadata["parse"](text.strip().strip("'\"").lower())
            except ValueError as error:
                raise UsageError(f"{origin} is {text!r}, but it must be {error}.") from None
    return Settings(**values)


def flag_layer(words: Sequence[str], command: str, other_flags: Sequence[str] = ()) -> Layer:
    """Reads `-n 4`, `-n4`, `--ranks=4`, `--check` and `--no-check`."""
    layer: Layer = {}
    pending = list(words)
    while pending:
        word = pending.pop(0)
        flag, equals, value = re.sub(r"^-n(?=[0-9])", "-n=", word).partition("=")
        flag = flag.replace("_", "-")
        negated = flag.startswith("--no-")
        name = FLAGS.get("--" + flag[5:] if negated else flag)
        is_switch = name is not None and _FIELDS[name].metadata["parse"] is _switch
        if name is None or (negated and (equals or not is_switch)):
            hint = (
                f"Did you mean -n {word}?"
                if word.isdigit()
                else suggest(flag, [*FLAGS, *other_flags])
            )
            raise UsageError(f"{command} has no option {word!r}. {hint}")
        if is_switch and not equals:
            value = "0" if negated else "1"
        elif not equals:
            if not pending or pending[0].startswith("--"):
                raise UsageError(f"{flag} of {command} needs a value.")
            value = pending.pop(0)
        layer[name] = (value, f"{flag} of {command}")
    return layer


def parse_sizes(text: str | None, flag: str) -> list[int | None]:
    """Reads `1,2,4`. Without any, there is one run, at the notebook's own size."""
    parts = (text or "").replace(",", " ").split() or [text or "auto"]
    return list(dict.fromkeys(resolve({"ranks": (part, flag)}).ranks for part in parts))


def environment_layer(environment: Mapping[str, str]) -> Layer:
    variables = {PREFIX + name.upper(): name for name in _FIELDS}
    layer: Layer = {}
    for variable, value in environment.items():
        if variable.startswith(PREFIX) and value.strip():
            if variable not in variables:
                raise UsageError(f"{variable} is not a setting. {suggest(variable, variables)}")
            layer[variables[variable]] = (value, variable)
    return layer


def file_layer() -> Layer:
    layer: Layer = {}
    for directory in reversed(jupyter_config_path()):
        for path in (os.path.join(directory, f + e) for f in _FILES for e in (".py", ".json")):
            for name, value in _read_section(path).items():
                if name not in _FIELDS:
                    hint = suggest(name, _FIELDS)
                    raise UsageError(f"{SECTION}.{name} in {path} is not a setting. {hint}")
                layer[name] = (str(value), f"{SECTION}.{name} in {path}")
    return layer


class _JsonLoader(JSONFileConfigLoader):
    def _read_file_as_dict(self) -> dict[str, Any]:
        with open(self.full_filename, "rb") as file:  # json detects a BOM, and UTF-16, in bytes
            return dict(json.load(file))


def _read_section(path: str) -> Mapping[str, Any]:
    if not os.path.isfile(path):
        return {}
    loader = _JsonLoader if path.endswith(".json") else PyFileConfigLoader
    try:
        return dict(loader(path).load_config().get(SECTION, {}))
    except Exception as error:
        raise UsageError(f"{path} can't be read: {type(error).__name__}: {error}") from None


def forced_layer(kernel_flags: Sequence[str]) -> Layer:
    """What `ddpkernel run` was told, which is stronger than the notebook."""
    forced = [flag.removeprefix(_FORCE) for flag in kernel_flags if flag.startswith(_FORCE)]
    return flag_layer(forced, "ddpkernel run")


def ambient_layers(kernel_flags: Sequence[str]) -> list[Layer]:
    """Everything that is weaker than the notebook, strongest first."""
    # Runners add flags that are meant for IPython, such as --HistoryManager.hist_file=...
    kernelspec_flags = [f for f in kernel_flags if not re.match(rf"{_FORCE}|--[A-Z]\w+\.\w+=", f)]
    return [
        environment_layer(os.environ),
        flag_layer(kernelspec_flags, "the kernelspec"),
        file_layer(),
    ]
