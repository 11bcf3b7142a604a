"""Stacks, and the probes that read them from outside a rank."""

from msgspec import Struct


class Frame(Struct, frozen=True, array_like=True):
    function: str
    file: str  # for native code, the library
    line: int = 0
    native: bool = False


class Thread(Struct, frozen=True, array_like=True):
    name: str
    frames: tuple[Frame, ...]  # outermost first
    main: bool = False


class Probe(Struct, frozen=True):
    """Read a rank's stacks. With a symbol, do so at each call of it, under gdb."""

    native: bool = False
    symbol: str = ""
    hits: int = 0


class Finding(Struct, frozen=True, omit_defaults=True):
    """One line of a probe's output. One that is empty says that gdb's breakpoint is set."""

    threads: tuple[Thread, ...] = ()
    problem: str = ""
    unknown_symbol: bool = False
