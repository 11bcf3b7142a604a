"""The `%ddp` commands. Each is checked before anything in its cell runs."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from ddpkernel import config
from ddpkernel.front.context import Context, Run, switches
from ddpkernel.front.magics.compare import prepare_compare
from ddpkernel.front.magics.continuing import prepare_continue
from ddpkernel.front.magics.copy import copy_variables, parse_copy
from ddpkernel.front.magics.debug import prepare_debug, prepare_stacks
from ddpkernel.front.magics.resume.command import parse_resume, prepare_resume
from ddpkernel.front.magics.runs import prepare_runs
from ddpkernel.front.magics.saves import prepare_load, prepare_save
from ddpkernel.front.magics.status import status_bundle
from ddpkernel.front.session.journal import Journal
from ddpkernel.front.syntax import Command
from ddpkernel.protocol.errors import UsageError, suggest
from ddpkernel.protocol.journal import Entry
from ddpkernel.render.tables import text_table


class Definition(NamedTuple):
    usage: str
    about: str
    prepare: Callable[[Context, Command], Awaitable[Run]]
    needs_ranks: bool = False  # all must be alive
    interruptible: bool = True  # anywhere. Otherwise it chooses where


async def prepare(command: Command, context: Context) -> tuple[Run, Definition]:
    """Checks the command. Returns what runs it, and its definition."""
    if command.name in ("-h", "--help") or {"-h", "--help"} & set(command.words):
        command = Command("help", [])
    if command.name not in COMMANDS:
        looks_like_start = command.name.startswith("-")
        hint = "Did you mean %ddp start?" if looks_like_start else suggest(command.name, COMMANDS)
        hint = "Write %%ddp profile." if command.name == "profile" else hint
        raise UsageError(f"%ddp has no command {command.name!r}. {hint}")
    definition = COMMANDS[command.name]
    if command.words and not definition.usage:
        raise UsageError(f"%ddp {command.name} takes no options, and got {command.words[0]!r}.")
    return await definition.prepare(context, command), definition


def options_of(command: Command) -> config.Layer:
    if {"-h", "--help"} & set(command.words):
        return {}
    if command.name in ("resume", "continue"):
        options = parse_resume(command)
        return {} if options.dry_run else options.layer
    starts = command.name in ("start", "restart")
    return config.flag_layer(command.words, f"%ddp {command.name}") if starts else {}


async def _start(context: Context, command: Command, discard: bool) -> Run:
    layer = options_of(command)
    context.options = {**context.options, **layer}
    context.discards |= discard
    settings = context.session.settings(context.options)
    config.check_options(layer, settings)
    if not context.discards:
        context.session.refuse_other_hosts(context.options)
    if config.cluster_request_of(
        settings
    ).target.local:  # other hosts are not launched just to be checked
        await context.world_size()

    async def run() -> None:
        if discard:
            await context.saves.settle()
        context.publisher.note("Starting ranks...")
        with context.session.trying_environment({} if discard else context.session.environment):
            await context.session.start(layer, discard)
        if discard:
            context.session.journal = Journal()
        context.publisher.note("")

    return run


async def _status(context: Context, command: Command) -> Run:
    [collectives] = switches(command, "--collectives")

    async def run() -> None:
        if not context.session.started:
            await context.session.start({})
        cells = context.recent.outcomes(but_for=context.publisher.cell)
        context.publisher.show(
            await status_bundle(context.session.cluster, context.sources, collectives, cells)
        )

    return run


async def _output(context: Context, command: Command) -> Run:
    given = " ".join(command.words)
    if not (found := re.fullmatch(r"(?:(?:cell|in) ?)?\[?([0-9]{1,9})\]?:?|", given.lower())):
        raise UsageError(f"%ddp output takes the number of a cell, such as 5, not {given!r}.")

    async def run() -> None:
        count = int(found[1]) if found[1] else None
        for message in context.recent.replay(count, but_for=context.publisher.cell):
            context.publisher.append(message)

    return run


async def _warnings(context: Context, command: Command) -> Run:
    async def run() -> None:
        context.publisher.show(context.publisher.warnings.bundle())

    return run


async def _require(context: Context, command: Command) -> Run:
    async def run() -> None:
        """It was checked with the rest of the cell: see require.py."""

    return run


async def _copy(context: Context, command: Command) -> Run:
    copy = parse_copy(command.words, await context.world_size())

    async def run() -> None:
        cluster = context.session.cluster
        await copy_variables(cluster, copy, context.publisher)
        context.session.journal.add(
            Entry(context.count, "", len(cluster.members), copy=(*command.words,))
        )

    return run


async def _help(context: Context, command: Command) -> Run:
    async def run() -> None:
        magics = [
            ("%%rank SPEC [--keep-going]", "Run the cell on some ranks"),
            ("%%rank R --gdb SYMBOL [--hits N]", "Run it with a C++ breakpoint on one rank"),
            ("%%ddp profile", "Run it under torch.profiler, and find the straggler"),
            ("%rank SPEC statement", "Run one statement on some ranks"),
            *((f"%ddp {name} {d.usage}", d.about) for name, d in COMMANDS.items()),
        ]
        options = [(f"  {flags}", about) for flags, about in config.ABOUT.items()]
        context.publisher.print(
            "A plain cell runs on every rank, with rank, local_rank, world_size and device set.\n\n"
            f"{text_table(magics)}\n\nSPEC is 0, 0,2, 1-3, -1, ::2, [0, 1] or all.\n\n"
            f"Options of start, restart, resume and continue (--no-check turns --check off):\n"
            f"{text_table(options)}"
        )

    return run


COMMANDS = {
    "start": Definition(
        "[options]", "Choose the ranks. It never discards variables", partial(_start, discard=False)
    ),
    "restart": Definition(
        "[options]", "Start new ranks, with empty namespaces", partial(_start, discard=True)
    ),
    "save": Definition("[NAME] | --every N|10m|auto|off", "Save the variables", prepare_save),
    "load": Definition(
        "[NAME [VARIABLES]] | --list",
        "Put a save back into the live objects",
        prepare_load,
        interruptible=False,
    ),
    "resume": Definition(
        "[NAME] [--live] [--dry-run] [options]",
        "Start new ranks, and bring the variables to them",
        prepare_resume,
        interruptible=False,
    ),
    "continue": Definition(
        "[NAME] [--skip] [--live] [options]",
        "Take up the training cell that did not finish, where it was",
        prepare_continue,
        interruptible=False,
    ),
    "status": Definition("[--collectives]", "Show the ranks and the process groups", _status),
    "output": Definition("[CELL]", "Show a recent cell's output and error again", _output),
    "runs": Definition(
        "[RUNS] [--csv FILE]", "List the training runs, and plot their losses", prepare_runs
    ),
    "warnings": Definition("", "List every warning so far", _warnings),
    "copy": Definition(
        "NAMES --from R --to SPEC [--replace|--in-place]",
        "Copy variables between ranks",
        _copy,
        True,
    ),
    "compare": Definition(
        "[EXPR] [--grads --rtol R --atol A --assert]",
        "Say where ranks differ",
        prepare_compare,
        True,
    ),
    "debug": Definition(
        "SPEC|off [--listen [PORT]]", "Choose the ranks that the debugger stops", prepare_debug
    ),
    "stacks": Definition(
        "[--native] [--all-threads]", "Show all ranks' stacks as one tree", prepare_stacks
    ),
    "require": Definition("[--gpus N] [--ranks N]", "State what the notebook needs", _require),
    "help": Definition("", "Show this", _help),
}
