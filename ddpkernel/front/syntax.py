"""Reads %ddp, %%rank and %rank out of a cell, leaving every line where it was typed."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ddpkernel.protocol.errors import UsageError, suggest
from ddpkernel.protocol.ranksets import Ranks, name_ranks, parse_ranks

# What word processors and chat programs make of spaces and hyphens.
# As in a shell, a # inside a word belongs to it.
_QUOTED_OR_COMMENT = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#|#(?!\S)""")
_PASTED = str.maketrans(
    {"\u00a0": " ", "\u202f": " ", "\u3000": " ", "\u2013": "-", "\u2014": "--", "\u2212": "-"}
    | {"\u200b": None, "\ufeff": None, "\uff0c": ",", "\t": " "}
)
_OURS = re.compile(r"(%%?rank|%%?ddp)(?![\w?.])\s*(.*)", re.DOTALL)
_ITEM = r"[-:0-9]+"
LINE_SPEC = re.compile(rf"(\[[^\]]*\]|all\b|{_ITEM}(?: *, *{_ITEM})*)(?:\s+|$)", re.IGNORECASE)
HEADER_FLAGS = ("--keep-going", "--gdb", "--hits")
LOOKING = (
    "status",
    "output",
    "runs",
    "stacks",
    "warnings",
    "help",
)  # commands that work beside a cell
_LOOKS = re.compile(rf"%ddp(\s+({'|'.join(LOOKING)})\b.*|\s*(#.*)?)")
_PYTHON_BODIED = ("%%time", "%%timeit", "%%capture", "%%prun")
_CHANGES_MACHINE = re.compile(r"!|%(pip|conda|mamba|micromamba|uv|shell)\b")
# With these options a script sets variables, which every rank needs.
_WRITES_OR_RUNS = re.compile(
    r"%%(writefile|file|bash|sh|shell|script|python[23]?|pypy|perl|ruby)\b(?!.*--(out|err|proc))"
)
_SETS_ENVIRONMENT = re.compile(r"\benviron\b|dotenv\(|^\s*%(set_)?env\b")
_IMPORTS_TORCH = re.compile(r"^\s*(import|from)\s[^#]*\btorch\b")
_CONTINUES_BLOCK = re.compile(r"(else|elif|except|finally)\b")
_ESCAPED = re.compile(r"\s*(?:[\w.,\[\] ]+=\s*)?[%!]")
_TOKEN = re.compile(
    r"""#[^\n]*|'''(?:\\.|[^\\])*?(?:'''|\Z)|\"\"\"(?:\\.|[^\\])*?(?:\"\"\"|\Z)"""
    r"""|'(?:\\.|[^\\'\n])*'|"(?:\\.|[^\\"\n])*"|\\\n|[][(){}\n]""",
    re.DOTALL,
)


class Command(NamedTuple):
    name: str
    words: list[str]
    text: str = ""  # in place of words, for a command that takes Python


class Code(NamedTuple):
    start: int
    stop: int
    once_per_host: bool = False


class _RankLine(NamedTuple):
    start: int
    stop: int
    spec: str
    indent: str
    statement: str


@dataclass
class Cell:
    lines: list[str]  # with our own magics blanked or commented out
    steps: list[Command | Code] = field(default_factory=list)
    spec: str | None = None  # None without %%rank
    keep_going: bool = False
    profile: bool = False
    changes_the_machine: bool = False  # it is a %%writefile or a script
    gdb_symbol: str = ""
    gdb_hits: int = 3
    rank_lines: list[_RankLine] = field(default_factory=list)

    def selected(self, world_size: int) -> Ranks:
        # Also checks the SPEC of every %rank line.
        selected = parse_ranks("all" if self.spec is None else self.spec, world_size)
        for line in self.rank_lines:
            if set(selected).isdisjoint(parse_ranks(line.spec, world_size)):
                raise UsageError(
                    f"%rank {line.spec} on line {line.start + 1} would run nowhere, since the cell "
                    f"runs only on {name_ranks(selected)}."
                )
        if self.gdb_symbol and len(selected) > 1:
            raise UsageError("--gdb takes one rank, as in %%rank 1 --gdb SYMBOL.")
        return selected

    def source(self, rank: int, world_size: int) -> str:
        """The cell as this rank runs it."""
        lines = list(self.lines)
        for line in self.rank_lines:
            if rank in parse_ranks(line.spec, world_size):
                lines[line.start] = line.indent + line.statement
            else:
                lines[line.start : line.stop] = [""] * (line.stop - line.start)
                lines[line.start] = line.indent + "pass"
        return "\n".join(lines)


def normalise(typed: str) -> str:
    return typed.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def uses_our_magics(typed: str) -> bool:
    return any(_OURS.match(line.strip()) for line in typed.splitlines())


def _uncommented(typed: str) -> list[str]:
    lines = (line.translate(_PASTED).strip() for line in typed.splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def only_looks(typed: str) -> bool:
    lines = _uncommented(typed)
    return bool(lines) and all(map(_LOOKS.fullmatch, lines))


def lone_magic(typed: str) -> str:
    """The name of the line magic that is all of the cell, such as `%debug`, or else nothing."""
    found = re.fullmatch(r"(%\w+)\s*(#.*)?", "\n".join(_uncommented(typed)))
    return found[1] if found else ""


def load_words(words: list[str]) -> list[str]:
    """The save's name, which may be empty, and then the variables."""
    for word in (word for word in words if word.startswith("-")):
        raise UsageError(f"%ddp load has no option {word!r} here. {suggest(word, ['--list'])}")
    variables = " ".join(words[1:]).replace(",", " ").split()
    for word in (word for word in variables if not word.isidentifier()):
        raise UsageError(
            f"%ddp load takes a save and then whole variables, and {word!r} is none. Put the "
            "save's name in quotes if it has spaces."
        )
    return ["".join(words[:1]), *dict.fromkeys(variables)]


def load_in_a_block(text: str) -> list[str]:
    """Likewise, from all that follows `%ddp`."""
    name, *variables = load_words(_words("%ddp", text, 0)[1:])
    if not variables:
        raise UsageError(
            "Inside a block, %ddp load needs a save and its variables, as in `%ddp load base model "
            "opt`. Loading all would rewind the loop itself."
        )
    return [name, *variables]


def parse_cell(text: str, before_torch: bool = False) -> Cell:
    """`before_torch` is imported, a part ends after any statements that set the environment."""
    return _Parser(text, before_torch).parse()


class _Parser:
    def __init__(self, text: str, before_torch: bool) -> None:
        self._before_torch, self._sets_environment = before_torch, False
        self._text = text
        self._cell = Cell(text.split("\n"))
        self._code_from = 0
        self._has_code = self._had_code = self._in_block = False
        self._once = self._block_has_command = False
        self._base_indent: str | None = None
        self._cell_magic, self._decorated = "", False

    def parse(self) -> Cell:
        for start, stop in statements(self._text):
            line = self._cell.lines[start].translate(_PASTED).strip()
            if not line or line.startswith("#"):
                continue
            # In the extension's host it runs once, outside the ranks. This is the nearest here.
            line = "%%rank 0" if line == "%%local" else line
            if ours := _OURS.match(line):
                self._read_ours(ours[1], ours[2], start, stop)
            elif line.startswith("%%") and not self._has_code:
                self._code_from, self._has_code, self._cell_magic = start, True, line.split()[0]
                self._once = self._runs_once(line)
                if self._cell_magic not in _PYTHON_BODIED:
                    break
            elif self._cell_magic and line.startswith("%%"):  # inside one that runs a whole cell
                wrapper = self._cell.lines[self._code_from].split()
                sets_nothing = wrapper[0] in ("%%time", "%%capture") and all(
                    w[0] == "-" for w in wrapper[1:]
                )
                self._once = sets_nothing and self._runs_once(line)
                if line.split()[0] not in _PYTHON_BODIED:
                    break
            else:
                self._part_after_environment(start, stop)
                self._part_around_commands(line, start)
                self._note_code(start, stop)
        self._end_code(len(self._cell.lines))
        return self._cell

    def _runs_once(self, line: str) -> bool:
        self._cell.changes_the_machine = bool(_WRITES_OR_RUNS.match(line))
        return self._cell.spec is None and self._cell.changes_the_machine

    def _nested(self, start: int) -> bool:
        indent = _indent(self._cell.lines[start])
        return self._in_block and len(indent) > len(self._base_indent or "")

    def _part_around_commands(self, line: str, start: int) -> None:
        """Ranks wait for each other between parts, so none runs ahead of a shell command."""
        if self._cell.spec is not None or self._cell_magic:
            return
        command = bool(_CHANGES_MACHINE.match(line))
        if self._nested(start) or _CONTINUES_BLOCK.match(line):
            self._block_has_command |= command
        elif command != self._once or self._block_has_command:
            self._end_code(start)
            self._code_from, self._once = start, command

    def _part_after_environment(self, start: int, stop: int) -> None:
        if not self._before_torch or self._cell.spec is not None or self._cell_magic:
            return
        text = "\n".join(self._cell.lines[start:stop])
        sets, imports = bool(_SETS_ENVIRONMENT.search(text)), bool(_IMPORTS_TORCH.search(text))
        inside = self._nested(start) or _CONTINUES_BLOCK.match(text.strip()) or self._decorated
        if self._sets_environment and not (inside or sets):
            self._end_code(start)
            self._code_from, self._sets_environment = start, False
        self._sets_environment |= sets
        self._decorated = text.lstrip().startswith("@")
        self._before_torch = bool(inside) or not imports

    def _note_code(self, start: int, stop: int) -> None:
        indent = _indent(self._cell.lines[start])
        self._base_indent = indent if self._base_indent is None else self._base_indent
        opens = _opens_block(self._cell.lines[start:stop])
        self._in_block = opens or len(indent) > len(self._base_indent)
        self._has_code = True

    def _end_code(self, stop: int) -> None:
        if self._has_code:
            self._cell.steps.append(Code(self._code_from, stop, self._once))
            self._had_code = True
        self._once = self._block_has_command = False
        self._code_from, self._has_code = stop + 1, False

    def _read_ours(self, magic: str, rest: str, start: int, stop: int) -> None:
        indent = _indent(self._cell.lines[start])
        nested = self._nested(start)
        if magic == "%rank":
            self._part_around_commands("", start)
            self._read_rank_line(start, stop, indent if nested else self._base_indent or "")
            return
        text = " ".join([rest, *self._cell.lines[start + 1 : stop]])
        name, _, expression = text.partition(" ")
        takes_python = (magic, name) == ("%ddp", "compare")
        words = [name] if takes_python else _words(magic, text, start)
        if magic == "%%ddp":
            if words != ["profile"] or self._has_code or self._had_code:
                raise UsageError(
                    f"%%ddp on line {start + 1} must be `%%ddp profile`, before the cell's code. "
                    "The other commands have one %."
                )
            self._cell.profile = True
        elif magic == "%%rank":
            if self._has_code or self._had_code or self._cell.spec is not None:
                raise UsageError(
                    f"%%rank on line {start + 1} must come once, before the cell's code and any "
                    "other cell magic. For a single statement, write %rank SPEC statement."
                )
            self._read_header(words)
        elif (nested or self._cell_magic) and words[:1] == ["load"]:
            if not re.search("[{$]", text):  # the ranks fill in variables, and run it
                load_in_a_block(text)
            self._note_code(start, stop)
            return
        elif nested or self._cell_magic:
            raise UsageError(
                f"%ddp on line {start + 1} can't be inside {self._cell_magic or 'a block'}: "
                "it acts on the whole kernel, so it needs a line of its own at the top level."
            )
        self._end_code(start)
        if magic == "%ddp":
            self._cell.steps.append(
                Command(words[0] if words else "status", words[1:], expression * takes_python)
            )
        self._cell.lines[start:stop] = [
            f"# {line.strip()}" for line in self._cell.lines[start:stop]
        ]
        self._code_from = stop

    def _read_header(self, words: list[str]) -> None:
        cell, spec, pending = self._cell, [], list(words)
        while pending:
            word = pending.pop(0)
            flag, equals, value = word.partition("=")
            if not re.match(r"--|-[A-Za-z]", word):
                spec.append(word)
            elif word.replace("_", "-") == "--keep-going":
                cell.keep_going = True
            elif flag not in HEADER_FLAGS[1:]:
                raise UsageError(f"%%rank has no option {word!r}. {suggest(flag, HEADER_FLAGS)}")
            elif not (value := value if equals else "".join(pending[:1])) or value.startswith("--"):
                raise UsageError(f"{flag} of %%rank needs a value.")
            else:
                del pending[: not equals]
                if flag == "--gdb":
                    cell.gdb_symbol = value
                elif re.fullmatch(r"[1-9][0-9]?|100", value):
                    cell.gdb_hits = int(value)
                else:
                    raise UsageError(f"--hits is {value!r}, but it must be from 1 to 100.")
        cell.spec = " ".join(spec)

    def _read_rank_line(self, start: int, stop: int, indent: str) -> None:
        # The statement keeps its own characters: a dash in a string is not a pasted hyphen.
        typed = self._cell.lines[start].partition("%rank")[2].lstrip()
        plain = "".join(c.translate(_PASTED)[:1] or " " for c in typed)
        match = LINE_SPEC.match(plain)
        if not match:
            parse_ranks("".join(plain.split()[:1]), 1)  # says what is wrong with it
        statement = typed[match.end() :] if match else ""
        if not match or not statement or statement.startswith("#"):
            raise UsageError(
                f"%rank on line {start + 1} needs ranks and then a statement, as in "
                "%rank 0 print(loss). For the whole cell, write %%rank."
            )
        if _opens_block([statement, *self._cell.lines[start + 1 : stop]]):
            raise UsageError(
                f"%rank on line {start + 1} takes one statement, not a block. "
                "Use `if rank == ...:`, or %%rank for the whole cell."
            )
        self._cell.rank_lines.append(_RankLine(start, stop, match[1], indent, statement))
        self._base_indent = indent if self._base_indent is None else self._base_indent
        self._in_block, self._has_code = len(indent) > len(self._base_indent), True


def _opens_block(statement: list[str]) -> bool:
    bare = _TOKEN.sub(lambda token: "" if token[0][0] == "#" else token[0], "\n".join(statement))
    return bare.rstrip().endswith(":") and not _ESCAPED.match(bare)


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def _words(magic: str, text: str, index: int) -> list[str]:
    text = text.translate(_PASTED).replace("\\ ", " ")
    comments = (piece for piece in _QUOTED_OR_COMMENT.finditer(text) if piece[0] == "#")
    try:
        return shlex.split(text[: next((comment.start() for comment in comments), None)])
    except ValueError as error:
        raise UsageError(f"{magic} on line {index + 1} can't be read: {error}.") from None


def statements(text: str) -> Iterator[tuple[int, int]]:
    """The lines of each statement. Python's tokenizer stumbles on shell commands and typos."""
    position = line = 0
    while position <= len(text):
        end = _end_of_statement(text, position)
        stop = line + text.count("\n", position, end) + 1
        yield line, stop
        position, line = end + 1, stop


def _end_of_statement(text: str, position: int) -> int:
    end = text.find("\n", position) % (len(text) + 1)
    first = text[position:end]
    if rank_line := re.match(r"\s*%rank\s+(?:\[[^\]]*\]|[-:,\w ]*?[:\w])\s+(?=[^,\s])", first):
        position, first = position + rank_line.end(), first[rank_line.end() :]
    if _ESCAPED.match(first):
        while text[end - 1 : end] == "\\" and end < len(text):
            end = text.find("\n", end + 1) % (len(text) + 1)
        return end
    depth = 0
    for token in _TOKEN.finditer(text, position):
        if token[0] == "\n" and depth <= 0:
            return token.start()
        depth += (token[0] in "([{") - (token[0] in ")]}")
    return len(text)
