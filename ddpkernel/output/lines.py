"""Gathers one stream's writes into units of text."""

import re

from ddpkernel.output.units import Bar, Lines, Text, is_bar

# Longer text is cut, so that one endless line can be clipped like any other output.
LONGEST_UNIT = 1 << 16
_LONG_LINE = re.compile(rf"(?m)^[^\n]{{{LONGEST_UNIT}}}")


def overwrite(text: str) -> str:
    """Applies carriage returns, as a front end would. One at the end of a line is kept."""
    return "\n".join(_overwrite_line(line) for line in text.split("\n"))


def _overwrite_line(line: str) -> str:
    body = line.rstrip("\r")
    shown = ""
    for part in body.split("\r"):
        # Laying text over colour codes would leave half a code behind.
        shown = part if part and "\x1b" in shown else part + shown[len(part) :]
    return shown + ("\r" if body != line else "")


class Gatherer:
    def __init__(self, stream: str) -> None:
        self._stream = stream
        self.open = ""
        self.redrawn = False  # the open text is a progress bar

    @property
    def shown(self) -> str:
        return overwrite(self.open) if self.redrawn else self.open

    def write(self, text: str) -> list[Text]:
        # For Python's writes: a unit ends with the write that ends a line.
        self.open += text
        if "\r" in text:
            # What follows the last return may still grow, so it stays as written.
            before, _, after = self.open.rpartition("\r")
            self.open = overwrite(before + "\r") + after
            self.redrawn = True
        units = self._cut_long() if len(self.open) > LONGEST_UNIT else []
        if text.endswith("\n"):
            units += self.close()
        return units

    def write_lines(self, text: str) -> list[Text | Lines]:
        # For a descriptor: every line is a unit, wherever the reads happened to end.
        first, last = text.find("\n") + 1, text.rfind("\n") + 1  # the first may end an open line
        parts: list[Text | Lines] = [*self.write(text[:first])] if first else []
        if (whole := text[first:last]) and "\r" not in whole and not _LONG_LINE.search(whole):
            parts.append(Lines(self._stream, whole))
        else:
            parts += (unit for line in whole.split("\n")[:-1] for unit in self.write(line + "\n"))
        return [*parts, *self.write(text[last:])] if text[last:] else parts

    def close(self) -> list[Text]:
        text, redrawn, self.open, self.redrawn = self.shown, self.redrawn, "", False
        if not text or (redrawn and not text.strip(" \r")):  # a bar that has wiped itself
            return []
        return [Text(self._stream, Bar(text) if redrawn and is_bar(text) else text)]

    def _cut_long(self) -> list[Text]:
        units, start = [], 0
        while len(self.open) - start > LONGEST_UNIT:
            end = self.open.rfind("\n", start, start + LONGEST_UNIT) + 1 or start + LONGEST_UNIT
            units.append(Text(self._stream, self.open[start:end]))
            start = end
        self.open = self.open[start:]
        return units
