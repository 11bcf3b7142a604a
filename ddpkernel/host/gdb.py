"""Holds a breakpoint on a rank through gdb's machine interface, until our input closes."""

import contextlib
import difflib
import os
import re
import select
import shutil
import subprocess
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from pygdbmi.gdbmiparser import parse_response

from ddpkernel.boundary import contained
from ddpkernel.protocol.stacks import Finding, Frame, Probe, Thread

_SETTINGS = (
    "mi-async on",
    "confirm off",
    "pagination off",
    "breakpoint pending off",
    "print thread-events off",
    "auto-load off",
    "debuginfod enabled off",  # or it would go to the network
    "max-completions 200",
)
_DEEPEST = 60

Record = dict[str, Any]


class _Gdb:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            ["gdb", "--nx", "--quiet", "--interpreter=mi"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )
        self._partial = b""
        self._records: deque[Record] = deque()
        self._stops: deque[Record] = deque()

    def command(self, name: str, *arguments: str) -> Record:
        """Raises RuntimeError with gdb's own message."""
        quoted = ['"' + re.sub(r'(["\\])', r"\\\1", " ".join(a.split())) + '"' for a in arguments]
        assert self._process.stdin is not None
        self._process.stdin.write(" ".join([name, *quoted]).encode() + b"\n")
        while (record := self._next() or {}).get("type") != "result":
            pass
        if record["message"] == "error":
            raise RuntimeError(record["payload"]["msg"] + ".")
        return record["payload"] or {}

    def next_stop(self) -> Record | None:
        # None once our input has closed.
        while not self._stops:
            if self._next(until_input_closes=True) is None:
                return None
        return self._stops.popleft()

    def _next(self, until_input_closes: bool = False) -> Record | None:
        assert self._process.stdout is not None
        output = self._process.stdout.fileno()
        while not self._records:
            if until_input_closes and 0 in select.select([0, output], [], [])[0]:
                return None
            if not (data := os.read(output, 1 << 16)):
                raise RuntimeError("gdb ended.")
            *lines, self._partial = (self._partial + data).split(b"\n")
            self._records += (parse_response(line.decode(errors="replace")) for line in lines)
        record = self._records.popleft()
        if record["type"] == "notify" and record["message"] == "stopped":
            self._stops.append(record["payload"])
        return record

    def close(self) -> None:
        """Gdb takes its breakpoints out and detaches. Killing it would leave them in."""
        self._process.communicate(b"-gdb-exit\n")


def watch_symbol(
    pid: int, probe: Probe, python_threads: Callable[[], dict[int, Thread]]
) -> Iterator[Finding]:
    if not shutil.which("gdb"):
        yield Finding(problem="gdb is not installed. Install it, as with `apt-get install gdb`")
        return
    with contextlib.closing(_Gdb()) as gdb:
        for setting in _SETTINGS:
            with contextlib.suppress(RuntimeError):  # an older gdb lacks some
                gdb.command(f"-gdb-set {setting}")
        gdb.command(f"-target-attach {pid}")
        gdb.next_stop()
        for signals in ("all", "SIGINT"):  # they are the rank's business
            gdb.command("-interpreter-exec console", f"handle {signals} nostop noprint pass")
        try:
            breakpoint_ = gdb.command("-break-insert --function", probe.symbol)["bkpt"]
        except RuntimeError:
            yield Finding(problem=_near_matches(gdb, probe.symbol), unknown_symbol=True)
            return
        places = breakpoint_.get("locations", [])
        for stub in (place for place in places if "@plt" in place.get("at", "")):
            gdb.command(f"-break-disable {stub['number']}")  # or each call would hit twice
        gdb.command("-exec-continue")
        yield Finding()
        hits = 0
        while (
            hits < probe.hits
            and (stop := gdb.next_stop())
            and "exited" not in stop.get("reason", "")
        ):
            if stop.get("reason") == "breakpoint-hit":
                hits += 1
                yield Finding((_backtrace(gdb, stop["thread-id"], pid, python_threads),))
            if hits < probe.hits:
                gdb.command("-exec-continue")


def _backtrace(
    gdb: _Gdb, thread: str, pid: int, python_threads: Callable[[], dict[int, Thread]]
) -> Thread:
    native = []
    for frame in gdb.command(f"-stack-list-frames --thread {thread} 0 {_DEEPEST}")["stack"]:
        if "_PyEval_EvalFrame" in frame["func"]:
            break
        place = os.path.basename(frame.get("from") or frame.get("file", ""))
        native.append(Frame(frame["func"], place, int(frame.get("line", 0)), native=True))
    [info] = gdb.command(f"-thread-info {thread}")["threads"]
    tid = int((re.findall(r"LWP (\d+)", info["target-id"]) or [pid])[0])
    python: tuple[Frame, ...] = ()
    with contained:  # the C++ half is worth having alone
        threads = python_threads()
        # Autograd's threads have no Python of their own, and work for the main one.
        python = next(t.frames for t in (threads.get(tid), threads[pid]) if t and t.frames)
    return Thread(info.get("name", "thread"), (*python, *reversed(native)), tid == pid)


def _near_matches(gdb: _Gdb, symbol: str) -> str:
    found: list[str] = []
    for length in range(len(symbol), len(symbol) // 3, -1):
        with contextlib.suppress(RuntimeError):
            found = gdb.command("-complete", f"break {symbol[:length]}")["matches"]
        if found:
            break
    names = {match.removeprefix("break ").strip("'").partition("(")[0] for match in found}
    near = difflib.get_close_matches(symbol, sorted(names), n=5, cutoff=0.3)
    hint = (
        f"Near matches: {', '.join(near)}" if near else "Import what defines it in an earlier cell"
    )
    return f"No function {symbol} is loaded on that rank. {hint}"
