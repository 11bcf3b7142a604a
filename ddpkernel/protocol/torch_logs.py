"""Finds the warnings in what torch writes straight to file descriptor 2."""

import re

from ddpkernel.protocol.events import Warned

_RANK = rb"(?:\[rank\d+\]: ?)?"
_HEAD = _RANK + rb"\[W(?:\d{2,4} +[\d:.]+)? +(?P<location>[\w.+-]+:\d+)\] "
# TORCH_WARN: may span lines, and ends with the name of its function.
_SIGNED = rb"Warning: (?P<signed>(?:(?!\[[VIWEF]\d* ).)*?) \(function [^\n]*\)\n"
_WARNING = re.compile(_HEAD + rb"(?:" + _SIGNED + rb"|(?:Warning: )?(?P<line>[^\n]*)\n)", re.DOTALL)
# Python's logging, as torch formats it. The rank, time and pid would keep equal lines apart.
_LOG_STAMP = re.compile(rb"^" + _RANK + rb"W\d{4} [\d:.]+ \d+ (?=\S+:\d+\] )", re.MULTILINE)
# A GPU prints this once for each of its threads.
_DEVICE_ASSERT = re.compile(
    rb"^\S*?(?P<location>[\w.+-]+:\d+): [^\n]*block: \[[\d,]+\], thread: \[[\d,]+\] "
    rb"(?P<line>Assertion [^\n]*)\n",
    re.MULTILINE,
)
# It meets the error of a GPU that has failed, which the cell's own error tells of.
_WATCHDOG = re.compile(
    _RANK + rb"\[E[^\n]*watchdog thread terminated with exception: (?:CUDA|HIP) error:"
    rb"(?:[^\n]*\n){1,16}?(?:frame #\d+: [^\n]*\n)+\n?"
)
# Torch marks a communicator that it aborts with this error, which has no cause of NCCL's own.
_ABORTED = re.compile(
    _RANK + rb"\[E[^\n]*raised the following async exception: NCCL error: unhandled system error"
    rb"[^\n]*\n[^\n]*\nLast error:\n\n[^\n]*\n(?:frame #\d+: [^\n]*\n)*\n?"
)


def extract_warnings(stderr: bytes) -> tuple[bytes, list[Warned]]:
    """The text without its C++ warnings, and those warnings."""
    if b"] " not in stderr:
        return stderr, []
    warnings = []

    def take(match: re.Match[bytes]) -> bytes:
        message = (match["signed"] or match["line"] or b"").decode(errors="replace").strip()
        warnings.append(Warned("UserWarning", message, match["location"].decode(), native=True))
        return b""

    def take_assert(match: re.Match[bytes]) -> bytes:
        message = f"On the GPU: {match['line'].decode(errors='replace')}"
        warning = Warned("UserWarning", message, match["location"].decode(), native=True)
        warnings.extend([warning] * (warning not in warnings))
        return b""

    stderr = _DEVICE_ASSERT.sub(take_assert, _WATCHDOG.sub(b"", _ABORTED.sub(b"", stderr)))
    return _LOG_STAMP.sub(b"W ", _WARNING.sub(take, stderr)), warnings
