"""Turns one cell into plain Python, or says why it can't. No I/O."""

import ast
import contextlib
import io
import re
import shlex
import textwrap
import tokenize
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise, takewhile

from ddpkernel.front.syntax import Code, Command, load_in_a_block, normalise, parse_cell, statements
from ddpkernel.protocol.errors import UsageError
from ddpkernel.protocol.ranksets import condition_for

WAIT = "wait_for_all_ranks()"
_MAGIC = re.compile(r"(\s*)(%%?\w+|!)\s*(.*)", re.DOTALL)
_LOAD = re.compile(r"(\s*)%ddp\s+(load\b.*)")
_ONLY_BRANCHES = ", unless it names its variables and a save that this notebook makes"
_SAVES = re.compile("--save[-_]every")
_HELP = re.compile(r"\s*(\?\??\s*[%\w.*]+|[%\w.*]+\?\??)\s*$")
# They show something, or set up the notebook, and compute nothing.
_DROPPED = frozenset({
    "%matplotlib", "%config", "%autoreload", "%aimport", "%who", "%whos", "%who_ls", "%pwd", "%ls",
    "%history", "%lsmagic", "%xmode", "%pdb", "%debug", "%tb", "%pinfo", "%precision", "%%time",
})  # fmt: skip


def named_loads(source: str) -> Iterator[list[str]]:
    """Each `%ddp load` that names variables, as its save and those."""
    lines = normalise(source).split("\n")
    for start, _ in statements("\n".join(lines)):
        if (found := _LOAD.match(lines[start])) and not re.search("[{$]", found[2]):
            with contextlib.suppress(UsageError):
                yield load_in_a_block(found[2])


def _branching(source: str, branches: Mapping[str, Collection[str]]) -> str:
    """With a save that is loaded by its variables, and each such load, as a call."""
    lines = source.split("\n")
    for start, _ in statements(source):
        line = lines[start]
        for name, *variables in named_loads(line):
            if name in branches:
                indent = line[: len(line) - len(line.lstrip())]
                lines[start] = f"{indent}load_variables({', '.join(map(repr, (name, *variables)))})"
        if (name := saved_by(line)) in branches:
            lines[start] = f"save_variables({', '.join(map(repr, (name, *branches[name])))})"
    return "\n".join(lines)


def saved_by(line: str) -> str:
    with contextlib.suppress(UsageError):
        for step in parse_cell(line).steps if line.startswith("%ddp") else ():
            if isinstance(step, Command) and step.name == "save":
                return " ".join(step.words)
    return ""


def translate(source: str, is_first: bool, branches: Mapping[str, Collection[str]] = {}) -> str:
    """`branches` are the saves that the script keeps in memory, with their variables."""
    cell = parse_cell(_branching(normalise(source), branches))
    for at, step in enumerate(cell.steps):
        loses_state = isinstance(step, Command) and step.name == "restart" and (at or not is_first)
        only_shows = isinstance(step, Command) and {"--list", "--dry-run"} & set(step.words)
        moves_state = isinstance(step, Command) and step.name in (
            "copy",
            "load",
            "resume",
            "continue",
        )
        if isinstance(step, Command) and (loses_state or (moves_state and not only_shows)):
            unless = _ONLY_BRANCHES * (step.name == "load")
            raise UsageError(f"%ddp {step.name} has no counterpart under torchrun{unless}")
    chosen = {line.start: line for line in cell.rank_lines}
    # Ranks meet at a %ddp line in the middle of a cell.
    meetings = {
        after.start
        for at, (before, after) in enumerate(pairwise(cell.steps))
        if isinstance(before, Command) and isinstance(after, Code) and cell.spec is None
        if any(isinstance(step, Code) for step in cell.steps[:at])
    }
    lines: list[str] = []
    for start, stop in statements("\n".join(cell.lines)):
        text = "\n".join(cell.lines[start:stop])
        lines += [WAIT] * (start in meetings)
        if line := chosen.get(start):
            body = _statement("\n".join([line.statement, *cell.lines[start + 1 : stop]]), each=True)
            lines.append(_under(line.spec, body or "pass", line.indent))
        elif not re.match(r"# %%?(ddp|rank)\b", text):
            lines.append(_statement(text, each=cell.spec is not None))
    code = "\n".join(lines).strip("\n")
    code = textwrap.dedent(code) if code[:1].isspace() else code
    has_statements = _check(code)
    return _under(cell.spec, code, "") if cell.spec is not None and has_statements else code


def remarks_on(source: str, branches: Collection[str]) -> list[str]:
    # On the commands that are left out, though they do more than show something.
    remarks = []
    for step in parse_cell(normalise(source)).steps:
        if isinstance(step, Command) and step.name == "compare" and "--assert" in step.text:
            remarks.append(
                f"`%ddp compare {step.text.strip()}` is left out, so nothing checks that."
            )
        elif isinstance(step, Command) and step.name == "runs":
            remarks.append("`%ddp runs` is left out. The script keeps no record of its losses.")
        elif isinstance(step, Command) and step.name == "save" and " ".join(step.words) in branches:
            remarks.append(
                "The script keeps only what is loaded from this save, and only in memory. Of "
                "libraries' objects it rewinds torch's and NumPy's, so not a Trainer."
            )
        elif isinstance(step, Command) and (
            step.name == "save" or any(map(_SAVES.match, step.words))
        ):
            remarks.append("The script makes no saves. Call torch.distributed.checkpoint for that.")
        if isinstance(step, Command) and any(word.startswith("--env") for word in step.words):
            remarks.append("--env is left out. Set those variables where you run torchrun.")
    return remarks


def _run(arguments: str) -> str:
    try:
        words = shlex.split(arguments)
    except ValueError as error:
        raise UsageError(f"`%run {arguments}` can't be read: {error}") from None
    flags = list(takewhile(lambda word: word.startswith("-"), words))
    argv = words[len(flags) :]
    if not argv or set(flags) - {"-i", "-m"} or argv[0].endswith((".ipynb", ".ipy")):
        raise UsageError(f"`%run {arguments}` needs IPython")
    options = ", module=True" * ("-m" in flags) + ", shared=True" * ("-i" in flags)
    return f"run_script({argv!r}{options})"


def _statement(text: str, each: bool) -> str:
    indent = text[: len(text) - len(text.lstrip())]
    dropped = f"{indent}pass" if indent else ""
    if _HELP.match(text):
        return dropped
    if not (match := _MAGIC.match(text)):
        return text
    name, rest = match[2], match[3].strip()
    runs_code = name == "%debug" and rest
    if (name in _DROPPED and not runs_code) or (
        name in ("%load_ext", "%reload_ext") and rest in ("autoreload", "ddpkernel")
    ):
        return dropped
    if _LOAD.match(text):
        raise UsageError(f"%ddp load has no counterpart under torchrun{_ONLY_BRANCHES}")
    if name == "%time" and not rest.startswith("-"):
        return indent + rest
    if re.search(r"[{$]", rest):
        raise UsageError(f"`{text.strip()}` may use Python variables, which only IPython expands")
    if name == "%env" and (setting := re.fullmatch(r"(\w+)(?:\s*=\s*|\s+)(.*)", rest)):
        return f"{indent}os.environ[{setting[1]!r}] = {setting[2]!r}"
    if name == "%run":
        return indent + _run(rest)
    if name == "%cd" and rest and not rest.startswith("-"):
        return f"{indent}os.chdir(os.path.expanduser({rest.strip(chr(34) + chr(39))!r}))"
    if name == "!" and not rest.startswith("!") and (each or not indent):
        return f"{indent}run_in_shell({rest!r})" if each else f"run_once_per_host({rest!r})"
    raise UsageError(f"`{text.strip().splitlines()[0]}` needs IPython")


def _check(code: str) -> bool:
    """Whether it has any statement."""
    try:
        compile(code, "cell", "exec", dont_inherit=True)
    except SyntaxError as error:
        line = "".join(code.split("\n")[(error.lineno or 1) - 1 :][:1]).strip()
        raise UsageError(f"`{line}` is not plain Python: {error.msg}") from None
    tree = ast.parse(code)
    if any(isinstance(node, ast.Name) and node.id == "get_ipython" for node in ast.walk(tree)):
        raise UsageError("get_ipython() needs IPython")
    return bool(tree.body)


def _under(spec: str, code: str, indent: str) -> str:
    condition = condition_for(spec)
    if condition is None:
        return _indented(code, indent)
    return f"{indent}if {condition}:\n{_indented(code, indent + '    ')}"


def _indented(code: str, indent: str) -> str:
    """Leaves the insides of strings alone."""
    inside: set[int] = set()
    opened: list[int] = []
    for token in tokenize.generate_tokens(io.StringIO(code).readline):
        kind = tokenize.tok_name[token.type]
        if kind == "STRING" or kind.endswith("STRING_START"):
            opened.append(token.start[0])
        if kind == "STRING" or kind.endswith("STRING_END"):
            inside.update(range(opened.pop(), token.end[0]))
    lines = enumerate(code.split("\n"))
    return "\n".join(line if at in inside or not line else indent + line for at, line in lines)
