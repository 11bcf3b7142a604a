"""Where settings come from, and which source wins."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jupyter_core.paths import jupyter_config_path
from traitlets.config.loader import Config, JSONFileConfigLoader, PyFileConfigLoader

from ddpkernel.config.settings import FIELDS, FLAGS, ITEMS, Settings, switch
from ddpkernel.protocol.errors import UsageError, suggest

PREFIX = "DDPKERNEL_"
SECTION = "DDPKernel"
_FORCE = "--force="
_FILES = ("jupyter_config", "ddpkernel_config")  # the later is the stronger


# A setting's name -> its text, and where it was found.
Layer = dict[str, tuple[str, str]]
_UNSET = ("", "")


def resolve(*layers: Layer) -> Settings:
    """Strongest layer first. A bad value that a stronger one hides does no harm."""
    values = {}
    for name, spec in FIELDS.items():
        text, origin = next((layer[name] for layer in layers if name in layer), (None, ""))
        if text is not None and origin:
            value = text.strip().strip("'\"")
            try:
                values[name] = spec["parse"](value if spec["only"] else value.lower())
            except ValueError as error:
                text = text.replace(ITEMS["env"], " ")
                raise UsageError(f"{origin} is {text!r}, but it must be {error}.") from None
    return Settings(**values)


def _one_host_list(layer: Layer) -> Layer:
    """Either way of naming hosts hides the other in weaker layers."""
    given = [layer[name][1] for name in ("hosts", "hostfile") if name in layer]
    if len(given) > 1:
        raise UsageError(f"{given[0]} and {given[1]} both name hosts. Keep one.")
    return {"hosts": _UNSET, "hostfile": _UNSET, **layer} if given else layer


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
        is_switch = name is not None and FIELDS[name]["parse"] is switch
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
        while name in ITEMS and pending and not pending[0].startswith("-"):
            value += ITEMS[name] + pending.pop(0)  # a list with spaces in it
        if name == "env" and name in layer:
            value = layer[name][0] + ITEMS[name] + value
        layer[name] = (value, f"{flag} of {command}")
    return _one_host_list(layer)


def parse_sizes(text: str | None, flag: str) -> list[int | None]:
    """Reads `1,2,4`. Without any, there is one run, at the notebook's own size."""
    parts = (text or "").replace(",", " ").split() or [text or "auto"]
    return list(dict.fromkeys(resolve({"ranks": (part, flag)}).ranks for part in parts))


def environment_layer(environment: Mapping[str, str]) -> Layer:
    variables = {PREFIX + name.upper(): name for name in FIELDS}
    layer: Layer = {}
    for variable, value in environment.items():
        if variable.startswith(PREFIX) and value.strip():
            if variable not in variables:
                raise UsageError(f"{variable} is not a setting. {suggest(variable, variables)}")
            layer[variables[variable]] = (value, variable)
    return _one_host_list(layer)


def file_layer() -> Layer:
    layer: Layer = {}
    for path, config in config_files():
        found: Layer = {}
        for name, value in config.get(SECTION, {}).items():
            if name not in FIELDS:
                hint = suggest(name, FIELDS)
                raise UsageError(f"{SECTION}.{name} in {path} is not a setting. {hint}")
            items = value if isinstance(value, list | tuple) else [value]
            text = ITEMS.get(name, ",").join(map(str, items))
            found[name] = (text, f"{SECTION}.{name} in {path}")
        layer.update(_one_host_list(found))
    return layer


def config_files() -> Iterator[tuple[str, Config]]:
    """Weakest first."""
    for directory in reversed(jupyter_config_path()):
        for path in (os.path.join(directory, f + e) for f in _FILES for e in (".py", ".json")):
            if os.path.isfile(path):
                yield path, _read(path)


class _JsonLoader(JSONFileConfigLoader):
    def _read_file_as_dict(self) -> dict[str, Any]:
        with open(self.full_filename, "rb") as file:  # json detects a BOM, and UTF-16, in bytes
            return dict(json.load(file))


def _read(path: str) -> Config:
    loader = _JsonLoader if path.endswith(".json") else PyFileConfigLoader
    try:
        return loader(path).load_config()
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
