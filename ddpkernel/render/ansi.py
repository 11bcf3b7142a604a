"""Terminal escape codes in users' text."""

import html
import re

ANSI = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)")


def as_html(text: str) -> str:
    """The text as HTML, where such codes would show as noise."""
    return html.escape(ANSI.sub("", text).replace("\x1b", ""))
