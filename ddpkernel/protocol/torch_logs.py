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


def extract_warnings(stderr: bytes) -> tuple[bytes, list[Warned]]:
    """The text without its C++ warnings, and those warnings."""
    if b"] " not in stderr:
        return stderr, []
    warnings = []

    def take(match: re.Match[bytes]) -> bytes:
        message = (match["signed"] or match["line"] or b"").decode(errors="replace").strip()
        warnings.append(Warned("UserWarning", message, match["location"].decode(), native=True))
        return b""

    return _LOG_STAMP.sub(b"W ", _WARNING.sub(take, stderr)), warnings
