"""Reads a rank's stacks from outside, so it works on one that holds the GIL. Run by the agent."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from ddpkernel.compat.features import NATIVE_BREAKPOINTS, NATIVE_STACKS
from ddpkernel.protocol.stacks import Finding, Frame, Probe, Thread


def read_threads(pid: int, native: bool, stop: bool = True) -> dict[int, Thread]:
    # By thread id. Without `stop`, it needs no ptrace, and works while gdb has the rank.
    from pystack.engine import NativeReportingMode, get_process_threads

    mode = NativeReportingMode.ALL if native else NativeReportingMode.OFF
    return {
        thread.tid: Thread(thread.name or "thread", tuple(_frames(thread)), thread.tid == pid)
        for thread in get_process_threads(pid, stop_process=stop, native_mode=mode)
    }


def _frames(thread: Any) -> Iterator[Frame]:
    from pystack.types import NativeFrame, frame_type

    # Each run of the interpreter's loop serves an entry frame and the calls inlined after it.
    runs: list[list[Frame]] = []
    for frame in thread.all_frames:
        if frame.is_entry or not runs:
            runs.append([])
        if not frame.is_shim:
            runs[-1].append(
                Frame(frame.code.scope, frame.code.filename, frame.code.location.lineno)
            )
    kinds = [frame_type(frame, thread.python_version) for frame in thread.native_frames]
    # If the unwinder lost the outer loops, their Python frames still come first.
    while len(runs) > kinds.count(NativeFrame.FrameType.EVAL):
        yield from runs.pop(0)
    for frame, kind in zip(thread.native_frames, kinds, strict=True):
        if kind is NativeFrame.FrameType.EVAL and runs:
            yield from runs.pop(0)
        elif kind is NativeFrame.FrameType.OTHER:
            yield Frame(frame.symbol, os.path.basename(frame.library), native=True)


def _explain(error: Exception) -> str:
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    level = scope.read_text().strip() if scope.exists() else "unset"
    return (
        f"{str(error).strip().splitlines()[0]} This needs the right to ptrace, and no other "
        f"debugger attached. kernel.yama.ptrace_scope is {level}, and must be at most 1; "
        "in Docker, add --cap-add SYS_PTRACE"
    )


def _findings(pid: int, probe: Probe) -> Iterator[Finding]:
    for feature in (NATIVE_STACKS, NATIVE_BREAKPOINTS)[: 1 + bool(probe.symbol)]:
        if not feature.available():
            yield Finding(problem=feature.sentence.removesuffix("."))
            return
    try:
        if probe.symbol:
            from ddpkernel.host.gdb import watch_symbol

            yield from watch_symbol(pid, probe, lambda: read_threads(pid, native=False, stop=False))
        else:
            yield Finding(tuple(read_threads(pid, probe.native).values()))
    except Exception as error:
        yield Finding(problem=_explain(error))


def main() -> None:
    for finding in _findings(int(sys.argv[1]), msgspec.json.decode(sys.argv[2], type=Probe)):
        sys.stdout.buffer.write(msgspec.json.encode(finding) + b"\n")
        sys.stdout.flush()
