"""Compares a cell's outputs with its baseline, rank by rank. No I/O."""

import difflib
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ddpkernel.protocol.errors import ADVICE, UsageError
from ddpkernel.protocol.events import IS_THE_PANEL, STANDS_FOR_STREAM, SUMMARY_STREAM
from ddpkernel.protocol.ranksets import Ranks, name_ranks, parse_ranks
from ddpkernel.render.ansi import ANSI
from ddpkernel.render.labels import alike, at_most

_LABEL = re.compile(r"\[ranks? ([0-9,-]+)\](?: (.*)|$)")
_WARNING = re.compile(r"\w*Warning\w*: ")
_NUMBER = re.compile(r"(?<![\w.])(-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(?![\w.]\w|\w)")
_PROGRESS = re.compile(
    r"\d%\|[^|]*\| *[\d.]+\w*/|\[\d\d:\d\d[^]]*\d ?(\w+/s|s/\w+)"  # tqdm, with a total or none
    r"|[━╸╺]{5} *\d+(%|/\d)|\d/\d+ +[━╸╺]{5}|<progress"
    r"|^(CPU times|Wall time):| per loop \(mean"
)
_UNIT = r"(?:ns|[\u00b5\u03bcu]s|ms|s|secs?|seconds?|min|minutes?)\b"
# In `mean 0.5 min 0.1`, what looks like a unit is the next number's label.
_LABELS_NEXT = rf"(?:/\w+)? *[=:]? *-?\.?\d(?![\d.]* ?{_UNIT})|="
_VOLATILE = re.compile(
    r"0x[0-9a-fA-F]{6,}"
    r"|(\d{4}-\d\d-\d\d[ T])?\b\d\d?:\d\d:\d\d([.,]\d+)?"
    rf"|(?<![\w.])\d[\d.]*(?:{_UNIT}| {_UNIT}(?!{_LABELS_NEXT})| ?[A-Za-z]+/s\b)"
    r"|(?:(?<=_runtime': )|(?<=_per_second': ))'?[\d.e+-]+'?"
    r"|\bT_[0-9a-f]{5}"  # the id of a styled table
)
# Where no rank is the odd one, a baseline of `%ddp compare` from 0.2.0 leaves some out of its
# headline. The table below that says who differs from whom, and is compared as it is.
_WHO_DIFFERS = re.compile(r"(?<= differs on ranks )[\d,-]*\d")
_ALL_DIFFER = re.compile(r"(?<= differs on ranks )0-\d+(?![\d,]*\d)")


class Tolerance(NamedTuple):
    rtol: float = 1e-5
    atol: float = 1e-8
    last_digit: bool = False  # may be off by one, as where two close numbers round apart


class _Line(NamedTuple):
    ranks: Ranks | None  # None for every rank of the cell
    text: str
    warning: bool = False


def differences(
    saved: Sequence[Any], fresh: Sequence[Any], ranks: Ranks, tolerance: Tolerance
) -> list[str]:
    """Ranks are compared one by one, since lines within tolerance may merge on one run only."""
    before, after = list(_lines(saved)), list(_lines(fresh))
    named = {rank for line in (*before, *after) for rank in line.ranks or ()}
    found = {}
    for rank in named.union(ranks):
        old, new = (
            [x for x in lines if x.ranks is None or rank in x.ranks] for lines in (before, after)
        )
        known = [line.text for line in old if line.warning]
        report = [
            f"+ new warning: {line.text}"
            for line in new
            if line.warning
            and not line.text.startswith(ADVICE)
            and not any(_close(text, line.text, tolerance) for text in known)
        ]
        was, now = ([x.text for x in lines if not x.warning] for lines in (old, new))
        report += _diff(was, now, tolerance)
        if report:
            found[rank] = "\n".join(at_most(report, 40))
    return at_most([f"on {name_ranks(group)}:\n{text}" for group, text in alike(found)], 8)


def printed_differences(
    one: Sequence[Any], other: Sequence[Any], tolerance: Tolerance
) -> list[str]:
    # In what all ranks, or rank 0, printed or returned.

    def printed(outputs: Sequence[Any]) -> list[str]:
        kept = [
            o for o in outputs if o.get("name") == "stdout" or o["output_type"] == "execute_result"
        ]
        return [line.text for line in _lines(kept) if line.ranks is None or 0 in line.ranks]

    return at_most(_diff(printed(one), printed(other), tolerance._replace(last_digit=True)), 10)


def _diff(old: list[str], new: list[str], tolerance: Tolerance) -> list[str]:
    # Aligned by their words, so that numbers which only drifted still face each other.
    shapes = [[_NUMBER.sub("#", line).replace(" ", "") for line in lines] for lines in (old, new)]
    aligned = [("equal", 0, len(old), 0, len(new))]
    if shapes[0] != shapes[1]:
        aligned = list(difflib.SequenceMatcher(None, shapes[0], shapes[1]).get_opcodes())
    report = []
    for _, i, i_end, j, j_end in aligned:
        if i_end - i != j_end - j:
            report += [f"- {line}" for line in old[i:i_end]] + [
                f"+ {line}" for line in new[j:j_end]
            ]
            continue
        for was, now in zip(old[i:i_end], new[j:j_end], strict=True):
            report += [] if _close(was, now, tolerance) else [f"- {was}", f"+ {now}"]
    return [line[:500] for line in report]


def _close(old: str, new: str, tolerance: Tolerance) -> bool:
    if old == new or _WHO_DIFFERS.sub("", old) == _ALL_DIFFER.sub("", new):
        return True
    was, now = _NUMBER.split(old), _NUMBER.split(new)
    # Tables and tensors pad their numbers, so spaces don't count.
    if [words.split() for words in was[::2]] != [words.split() for words in now[::2]]:
        return False
    return all(_near(a, b, tolerance) for a, b in zip(was[1::2], now[1::2], strict=True))


def _near(old: str, new: str, tolerance: Tolerance) -> bool:
    if old.lstrip("-").isdigit() and new.lstrip("-").isdigit():
        return old == new  # a count that is off by one is wrong, however large
    was, now = float(old), float(new)
    if tolerance.last_digit and re.fullmatch(r"-?\d*\.\d{2,}", old):
        tolerance = tolerance._replace(atol=tolerance.atol + 10.0 ** -len(old.partition(".")[2]))
    return was == now or (
        math.isfinite(was) and abs(now - was) <= tolerance.atol + tolerance.rtol * abs(was)
    )


def _lines(outputs: Sequence[Any]) -> Iterator[_Line]:
    heading: Ranks | None = None  # a label on a line of its own belongs to the next display
    for name, text in _texts(outputs):
        lines = [_labelled(line) for line in ANSI.sub("", text).removesuffix("\n").split("\n")]
        if name not in ("stdout", "stderr"):
            lines = [line._replace(ranks=line.ranks or heading) for line in lines]
        heading = (
            lines.pop().ranks
            if name == "stdout" and text.endswith("]\n") and not lines[-1].text
            else None
        )
        for line in _mark_warnings(lines) if name == "stderr" else lines:
            if line.text.strip() and not _PROGRESS.search(line.text):
                yield line._replace(text=_VOLATILE.sub("<ignored>", line.text).rstrip())


def _labelled(line: str) -> _Line:
    if match := _LABEL.match(line):
        try:
            return _Line(parse_ranks(match[1], 1 << 16), match[2] or "")
        except UsageError:
            pass  # the user's own text
    return _Line(None, line)


def _mark_warnings(lines: list[_Line]) -> Iterator[_Line]:
    """Each becomes one line, without its location, which moves when code is edited."""
    at = 0
    while at < len(lines):
        line, end = lines[at], at + 1
        if line.ranks and _WARNING.match(line.text):
            while (
                end < len(lines)
                and lines[end].ranks == line.ranks
                and not _WARNING.match(lines[end].text)
            ):
                end += 1
            located = [i for i in range(at + 1, end) if lines[i].text.startswith("  at ")]
            text = " ".join(part.text for part in lines[at : located[0] if located else at + 1])
            line, end = _Line(line.ranks, text, warning=True), (located[0] if located else at) + 1
        yield line
        at = end


def _texts(outputs: Sequence[Any]) -> list[tuple[str, str]]:
    texts: list[tuple[str, str]] = []
    for output in map(_as_stream, outputs):
        if output.get("name") == SUMMARY_STREAM or output.get("data") == {}:
            continue
        if IS_THE_PANEL in output.get("metadata", {}):
            continue
        if output["output_type"] == "stream":
            joins = bool(texts) and texts[-1][0] == output["name"]
            texts.append((output["name"], (texts.pop()[1] if joins else "") + output["text"]))
        elif output["output_type"] == "error":
            texts.append(("error", f"{output['ename']}: {output['evalue']}"))
        else:
            texts.append(("display", _display_text(output["data"])))
    return texts


def _as_stream(output: Any) -> Any:
    """A notebook from JupyterLab has text in displays, which could be updated in place."""
    if name := output.get("metadata", {}).get(STANDS_FOR_STREAM):
        return {"output_type": "stream", "name": name, "text": output["data"].get("text/plain", "")}
    return output


def _display_text(data: dict[str, Any]) -> str:
    if any("widget" in mime for mime in data):
        return ""
    plain = str(data.get("text/plain", ""))
    images = [f"<{mime}>" for mime in sorted(data) if mime.startswith("image/")]
    if images or not re.fullmatch(r"<[^\n]*>|", plain):
        return "\n".join([plain, *images])
    # The plain text says nothing, as in <IPython.core.display.HTML object>.
    return "\n".join(
        v if isinstance(v, str) else json.dumps(v, sort_keys=True) for _, v in sorted(data.items())
    )
