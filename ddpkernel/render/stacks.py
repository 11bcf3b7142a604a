"""Merges the ranks' stacks into one tree."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from ddpkernel.protocol.ranksets import Ranks
from ddpkernel.protocol.snapshots import Site
from ddpkernel.protocol.stacks import Frame, Thread
from ddpkernel.render.labels import alike, label
from ddpkernel.render.sources import Sources

_OURS = re.compile(r"/ddpkernel/rank/|/debugpy/|pydevd")
_SERVICE_FILES = re.compile(r"/(ipykernel|ipyparallel|zmq|debugpy|ddpkernel/rank)/|/core/history")
_SERVICE_NAMES = re.compile(r"ZMQbg|ddpkernel-|pydevd")
_INTERPRETER = re.compile(r"(lib)?python[\d.]*")
_PLUMBING = re.compile(r"c10::impl::|pybind11::|std::_Function_handler|\?\?|<unknown|Py_")
_LONGEST_SYMBOL = 110


def lines_of(thread: Thread, sources: Sources) -> list[str]:
    # From the cell's first frame inwards, without the kernel's or the interpreter's own.
    frames = list(thread.frames)
    if first := next((at for at, frame in enumerate(frames, 1) if frame.file in sources), 0):
        frames = frames[first - 1 :]
    elif thread.main:
        return ["not running a cell"]
    # What the interpreter does matters only where nothing else follows, as in a regex or sleep.
    last = max((at for at, frame in enumerate(frames) if not _is_system(frame)), default=-1)
    shown = [
        _line(frame, sources)
        for at, frame in enumerate(frames)
        if not (at < last and _is_system(frame))
        and not (_PLUMBING.match(_symbol(frame)) if frame.native else _OURS.search(frame.file))
    ]
    return [line for at, line in enumerate(shown) if not at or line != shown[at - 1]]


def _is_system(frame: Frame) -> bool:
    interpreter = _INTERPRETER.match(frame.file) or frame.file.endswith((".c", ".h"))
    return frame.native and bool(interpreter or frame.file.startswith("libc.so"))


def _symbol(frame: Frame) -> str:
    # Without its template arguments, parameters and return type.
    name = frame.function.replace("(anonymous namespace)::", "").replace("operator()", "operator{}")
    count = 1
    while count:
        name, count = re.subn(r"<[^<>]*>|\([^()]*\)", "", name)
    name = re.sub(r" const\b| \[clone.*| \(?inlined\)?", "", name).strip().rpartition(" ")[2]
    return name.replace("operator{}", "operator()")[:_LONGEST_SYMBOL] or "??"


def _line(frame: Frame, sources: Sources) -> str:
    if frame.native:
        place = f"{frame.file}:{frame.line}" if frame.line else frame.file
        return f"C++ {_symbol(frame)} ({place})"
    if frame.file in sources:
        return sources.describe(Site(frame.file, frame.line))
    file = re.sub(r".*/(site-packages|dist-packages|lib/python[\d.]+)/", "", frame.file)
    return f"{frame.function} ({file}:{frame.line})"


def stack_tree(threads: Mapping[int, Sequence[Thread]], all_threads: bool, sources: Sources) -> str:
    sections: dict[str, dict[int, list[str]]] = {"": {}}
    for rank, its_threads in threads.items():
        others = []
        for thread in its_threads:
            if thread.main:
                sections[""][rank] = lines_of(thread, sources)
            elif all_threads and not _is_service(thread, sources):
                others.append((thread.name, lines_of(thread, sources)))
        for name, lines in sorted(others):
            while rank in sections.setdefault(name, {}):  # a pool's threads share a name
                name += "'"
            sections[name][rank] = lines or ["no frames"]
    return "\n\n".join(
        "\n".join([*([f"Thread {name}"] if name else []), *_branches(stacks, 0, "")])
        for name, stacks in sections.items()
        if stacks
    )


def _is_service(thread: Thread, sources: Sources) -> bool:
    files = [frame.file for frame in thread.frames]
    ours = _SERVICE_NAMES.match(thread.name) or any(map(_SERVICE_FILES.search, files))
    return bool(ours) and not any(file in sources for file in files)


def _branches(stacks: Mapping[int, list[str]], depth: int, indent: str) -> Iterator[str]:
    """A label for each set of ranks that part ways here, and under it what they share."""

    def line_at(at: int) -> Callable[[list[str]], str]:
        return lambda stack: stack[at] if at < len(stack) else ""

    groups: list[tuple[Ranks, list[str]]] = alike(stacks, line_at(depth))
    for ranks, stack in sorted(groups, key=lambda group: -len(group[0])):
        own, end = {rank: stacks[rank] for rank in ranks}, depth
        while end < len(stack) and len(set(map(line_at(end), own.values()))) == 1:
            end += 1
        yield indent + label(ranks) + ("" if end > depth else " no deeper")
        yield from (f"{indent}  {line}" for line in stack[depth:end])
        if any(len(other) > end for other in own.values()):
            yield from _branches(own, end, indent + "  ")
