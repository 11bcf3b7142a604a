"""Explains how a rank's process ended."""

import re
import signal

from ddpkernel.protocol.incidents import Death
from ddpkernel.protocol.ranksets import Ranks, name_ranks
from ddpkernel.protocol.snapshots import Site
from ddpkernel.render.labels import agree
from ddpkernel.render.sources import Sources

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_GLOO_SIZES = re.compile(r"op\.preamble\.length <= op\.nbytes")
_LAST_LINES = 8


def how(death: Death) -> str:
    """'was killed by SIGSEGV'."""
    status = death.exit.status
    if death.lost:
        return f"was lost with {death.lost.what}"
    if death.killed:
        return "would not stop, and was killed"
    if status >= 0:
        return f"exited with code {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    hint = " (often a sign that memory ran out)" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"


def summary(ranks: Ranks, death: Death, when: str = "") -> str:
    text = f"{name_ranks(ranks)} {how(death).replace('was ', agree(ranks, 'was ', 'were '))}{when}"
    return f"{text}: {death.lost.why}" if death.lost and death.lost.why else text


def killed_over_sizes(death: Death) -> bool:
    return bool(_GLOO_SIZES.search(death.last_words))


def details(death: Death, sources: Sources) -> list[str]:
    lines = []
    if stack := stack_lines(death.exit.stacks, sources):
        lines += ["  Its Python stack, most recent call last:", *(f"    {line}" for line in stack)]
    elif death.last_seen:
        lines.append(f"  It was last seen at {sources.describe(death.last_seen)}")
    if last_words := death.last_words.strip().splitlines()[-_LAST_LINES:]:
        lines += ["  Its last output:", *(f"    {line[-300:]}" for line in last_words)]
    return lines


def stack_lines(dump: str, sources: Sources) -> list[str]:
    # From faulthandler's dump: the thread in a cell's code, or else the one that crashed.
    threads = sorted(dump.split("\n\n"), key=lambda text: "Current thread" not in text)
    stacks = [_FRAME.findall(text)[::-1] for text in threads]
    for stack in stacks:
        # A forked worker's stack begins with that of the rank which forked it.
        forked = [at for at, (*_, name) in enumerate(stack) if name == "_worker_loop"]
        if forked:
            return _lines(stack[forked[-1] + 1 :], sources)
        if first := next((i for i, (file, *_) in enumerate(stack, 1) if file in sources), 0):
            return _lines(stack[first - 1 :], sources)
    crashed_in_thread = stacks and stacks[0] and stacks[0][0][2] == "_bootstrap"
    return _lines(stacks[0], sources) if crashed_in_thread else []


def _lines(stack: list[tuple[str, str, str]], sources: Sources) -> list[str]:
    return [
        sources.describe(Site(file, int(line))) + ("" if file in sources else f", in {function}")
        for file, line, function in stack[-20:]
        if not re.search(r"/(ddpkernel/rank|IPython)/", file)
    ]
