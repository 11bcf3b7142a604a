"""docs/reference.md lists what the code has and nothing else, and the manual's links resolve."""

import argparse
import re
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import pytest

from ddpkernel import cli
from ddpkernel.config.settings import FIELDS, Settings
from ddpkernel.config.sources import PREFIX, resolve
from ddpkernel.front.magics.commands import COMMANDS
from ddpkernel.front.syntax import HEADER_FLAGS
from ddpkernel.protocol import environment, errors
from ddpkernel.protocol.placement import Placement, RankSlot
from ddpkernel.runner import plugin

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SOURCE = "\n".join(path.read_text("utf-8") for path in (ROOT / "ddpkernel").rglob("*.py"))


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text("utf-8"))


def sections(page):
    """The text under each heading, up to the next heading of any level."""
    _, *parts = re.split(r"(?m)^#+ (.*)$", prose(page))
    return dict(zip(parts[::2], parts[1::2], strict=True))


REFERENCE = sections(ROOT / "docs/reference.md")


def rows(heading):
    """The cells of each table row that begins with code."""
    lines = (line for line in REFERENCE[heading].splitlines() if line.startswith("| `"))
    return [[cell.strip(" ") for cell in line.split("|")[1:-1]] for line in lines]


def first_column(heading):
    return [code for row in rows(heading) for code in re.findall("`([^`]+)`", row[0])]


def flags_in(*texts):
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", " ".join(texts)))


def test_magics():
    listed = first_column("Magics")
    assert {magic.split()[0] for magic in listed} == {"%%rank", "%rank", "%%ddp", "%ddp"}
    assert flags_in(*listed) == set(HEADER_FLAGS)


def test_commands_and_their_options():
    listed = {}
    for usage in first_column("Commands"):
        listed.setdefault(usage.split()[1], set()).update(flags_in(usage))
    assert listed == {name: flags_in(command.usage) for name, command in COMMANDS.items()}


def test_settings_with_their_flags_variables_and_defaults():
    listed = {row[1].strip("`"): row for row in rows("Settings")}
    assert set(listed) == {PREFIX + name.upper() for name in FIELDS}
    for name, spec in FIELDS.items():
        flags, variable, default, _ = listed[PREFIX + name.upper()]
        assert flags_in(flags) == set(spec["flags"].split())
        if default:
            assert resolve({name: (default.strip("`"), variable)}) == Settings(), name
        else:
            assert not getattr(Settings(), name), name


def test_variables_that_ranks_get():
    placement = Placement("gloo", (RankSlot("cpu"),))
    [own] = environment.rank_environments(placement, ("localhost", 1), "run", slurm=True)
    given = {*own, *environment.host_environment({})} - {environment.ADDED}
    assert set(first_column("Set for each rank")) == given


def command_line():
    [commands] = (a for a in cli._parser()._actions if isinstance(a, argparse._SubParsersAction))
    return commands.choices


def test_the_command_line_and_its_flags():
    listed = {
        heading.split()[1]: flags_in(*first_column(heading))
        for heading in REFERENCE
        if heading.startswith("ddpkernel ")
    }
    assert listed == {
        name: {flag for action in parser._actions for flag in action.option_strings}
        - {"-h", "--help"}
        for name, parser in command_line().items()
    }


def test_pytest_flags():
    added = set()
    group = SimpleNamespace(addoption=lambda flag, **options: added.add(flag))
    plugin.pytest_addoption(SimpleNamespace(getgroup=lambda name: group))
    assert flags_in(*first_column("pytest")) == added


def test_errors():
    defined = set(re.findall(r"(?m)^class ([A-Z]\w+)\(KernelError\)", SOURCE))
    assert set(first_column("Errors")) == defined - {"DapError"}  # which only a debugger gets


def test_warnings():
    given = {*re.findall(r'Warned\(\s*"(\w+)"', SOURCE), *errors.ADVICE}
    assert set(first_column("Warnings")) == given


def anchors(page):
    """As GitHub makes them from headings."""
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in sections(page)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?![a-z]+:)([^)\s]+)\)", re.sub("`[^`]*`", "", prose(page))):
        name, _, anchor = unquote(link).partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken
