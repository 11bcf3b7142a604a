"""The settings, each with how its text is read."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from ddpkernel.protocol.hostlists import MAX_HOSTS, Slots, parse_hosts
from ddpkernel.protocol.launches import LAUNCHERS

# What joins a list that was given in several words. A variable's value may hold a comma.
ITEMS = {"hosts": ",", "env": "\0"}


def _count(text: str) -> int | None:
    if text in ("auto", "none"):
        return None
    if not re.fullmatch(r"\+?[0-9]{1,9}", text) or int(text) < 1:
        raise ValueError("a whole number from 1 up, or auto")
    return int(text)


def _retries(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise ValueError("a whole number from 0 up")
    return int(text)


def switch(text: str) -> bool:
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


def _nodes(text: str) -> int | None:
    if not re.fullmatch("auto|[0-9]{1,9}", text) or not 0 < (_count(text) or 1) <= MAX_HOSTS:
        raise ValueError(f"a whole number from 1 to {MAX_HOSTS}")
    return _count(text)


def _seconds(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?s?", text)
    if not match or not 2 <= float(match[1]) <= 3600:
        raise ValueError("a number of seconds from 2 to 3600")
    return float(match[1])


class Interval(NamedTuple):
    text: str
    steps: int  # or else 0
    seconds: float

    @property
    def is_default(self) -> bool:
        """Only long training is then saved, and at little cost: see front/saves/automatic.py."""
        return self.text == "auto"


def _interval(text: str) -> Interval | None:
    if text in ("off", "none", "0"):
        return None
    if text == "auto":
        return Interval(text, 0, 0.0)
    if match := re.fullmatch(r"([1-9][0-9_,]{0,11}) ?(steps?)?", text):
        return Interval(text, int(re.sub("[_,]", "", match[1])), 0.0)
    match = re.fullmatch(
        r"([0-9]{1,9}(?:\.[0-9]+)?) ?(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?|rs?)?)", text
    )
    if not match or not float(match[1]):
        raise ValueError("a number of steps such as 500, a time such as 10m, auto or off")
    return Interval(text, 0, float(match[1]) * {"s": 1, "m": 60, "h": 3600}[match[2][0]])


def _line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("one line of text")
    return text


def _variables_in(item: str) -> list[str]:
    # A value may hold commas, so after one only NAME= or PREFIX* starts the next.
    parts: list[str] = []
    for part in filter(None, item.split(",")):
        if not parts or "=" not in parts[-1] or re.match(r"\s*[A-Za-z_]\w*(=|\*\s*$)", part):
            parts.append(part.strip())
        elif part.strip() in os.environ or re.fullmatch(r"\s*[A-Z]+_[A-Z0-9_]+", part):
            raise ValueError(f"names first, since {part.strip()} could be part of a value here")
        else:
            parts[-1] += "," + part
    return parts


def _variables(text: str) -> tuple[str, ...]:
    parts = [part for item in text.split(ITEMS["env"]) for part in _variables_in(item)]
    if not all(re.fullmatch(r"[A-Za-z_]\w*(\*|=[^\0]*)?", part) for part in parts):
        raise ValueError("names, such as HF_TOKEN,WANDB_*,SEED=1")
    return tuple(parts)


def _setting(
    default: Any, parse: Callable[[str], Any], flags: str, about: str, only: str = ""
) -> Any:
    """`only` lists the launchers that use it. Such a setting may name things, so keeps its case."""
    metadata = {"parse": parse, "flags": flags, "about": about, "only": only.split()}
    return field(default=default, metadata=metadata)


_REMOTE = " ".join(LAUNCHERS[1:])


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
        False, switch, "--check", "Compare each collective across ranks before sending it"
    )
    keep_going: bool = _setting(
        False, switch, "--keep-going", "When a rank fails, let the others run until they need it"
    )
    watch: bool = _setting(
        True, switch, "--watch", "Warn of mistakes in training that raise no error"
    )
    panel: bool = _setting(
        True, switch, "--panel", "Draw the loss and the ranks' pace in a cell that trains for long"
    )
    live: bool = _setting(
        True, switch, "--live", "Show output while a cell runs. Off, it is sent once, at the end"
    )
    output_limit: int = _setting(
        1_000_000, _size, "--output-limit", "How much text a cell shows, 1MB by default"
    )
    save_every: Interval | None = _setting(  # noqa: RUF009
        _interval("auto"),
        _interval,
        "--save-every",
        "Save during training: every 500 (steps), 10m, or off. auto saves long training",
    )
    retries: int = _setting(
        0,
        _retries,
        "--retries",
        "How often a cell goes on by itself after a rank or a host is lost",
    )
    save_dir: str = _setting(
        "ddp-saves",
        _line,
        "--save-dir",
        "Where saves go, by default in ddp-saves beside the notebook",
        " ".join(LAUNCHERS),
    )
    launcher: str = _setting(
        "auto",
        _one_of("auto", *LAUNCHERS),
        "--launcher",
        f"What starts the hosts: {', '.join(LAUNCHERS)}. By default ssh if there are hosts",
    )
    hosts: tuple[Slots, ...] = _setting(
        (), parse_hosts, "--hosts", "Hosts and their ranks, as in a:4,b:4", "ssh"
    )
    hostfile: str = _setting("", _line, "--hostfile", "A file of `name slots=4` lines", "ssh")
    nodes: int | None = _setting(None, _nodes, "--nodes", "How many nodes", "slurm mpi pbs lsf")
    gpus_per_node: str = _setting("", _line, "--gpus-per-node", "As for sbatch", "slurm")
    partition: str = _setting("", _line, "--partition", "As for sbatch", "slurm")
    time: str = _setting("", _line, "--time", "As for sbatch", "slurm")
    account: str = _setting("", _line, "--account", "As for sbatch", "slurm")
    python: str = _setting(
        "", _line, "--python", "The hosts' interpreter, if not at the kernel's path", _REMOTE
    )
    env: tuple[str, ...] = _setting(
        (),
        _variables,
        "--env",
        "Variables for the ranks, as in SEED=1,HF_TOKEN,WANDB_*",
        " ".join(LAUNCHERS),
    )
    address: str = _setting(
        "", _line, "--address", "Where hosts reach the kernel. By default they try each", _REMOTE
    )
    host_timeout: float = _setting(
        30.0, _seconds, "--host-timeout", "Seconds in which a silent host is given up", _REMOTE
    )


FIELDS = {spec.name: spec.metadata for spec in fields(Settings)}
FLAGS = {flag: name for name, spec in FIELDS.items() for flag in spec["flags"].split()}
ABOUT = {spec["flags"]: spec["about"] for spec in FIELDS.values()}
