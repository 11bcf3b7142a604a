"""The `%ddp` commands. Each is checked before anything in its cell runs."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from ddpkernel import config
from ddpkernel.front.magics.compare import prepare_compare
from ddpkernel.front.magics.copy import copy_variables, parse_copy
from ddpkernel.front.magics.debug import prepare_debug, prepare_stacks
from ddpkernel.front.magics.status import status_bundle
from ddpkernel.front.session.context import Context, Run, switches
from ddpkernel.front.syntax import Command
from ddpkernel.protocol.errors import UsageError, suggest
from ddpkernel.render.tables import text_table


class _Definition(NamedTuple):
    usage: str
    about: str
    prepare: Callable[[Context, Command], Awaitable[Run]]
    needs_ranks: bool = False


async def prepare(command: Command, context: Context) -> tuple[Run, bool]:
    """Checks the command. Returns what runs it, and whether all ranks must be alive for that."""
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
    return await definition.prepare(context, command), definition.needs_ranks


def options_of(command: Command) -> config.Layer:
    starts = command.name in ("start", "restart") and not {"-h", "--help"} & set(command.words)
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
        context.publisher.note("Starting ranks...")
        await context.session.start(layer, discard)
        context.publisher.note("")

    return run


async def _status(context: Context, command: Command) -> Run:
    [collectives] = switches(command, "--collectives")

    async def run() -> None:
        if not context.session.started:
            await context.session.start({})
        context.publisher.show(
            await status_bundle(context.session.cluster, context.sources, collectives)
        )

    return run


async def _warnings(context: Context, command: Command) -> Run:
    async def run() -> None:
        context.publisher.show(context.publisher.warnings.bundle())

    return run


async def _require(context: Context, command: Command) -> Run:
    async def run() -> None:
        """It was checked with the rest of the cell: see requirements.py."""

    return run


async def _copy(context: Context, command: Command) -> Run:
    copy = parse_copy(command.words, await context.world_size())
    return lambda: copy_variables(context.session.cluster, copy, context.publisher)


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
            f"Options of start and restart (--no-check and the like turn a switch off):\n"
            f"{text_table(options)}"
        )

    return run


COMMANDS = {
    "start": _Definition(
        "[options]", "Choose the ranks. It never discards variables", partial(_start, discard=False)
    ),
    "restart": _Definition(
        "[options]", "Start new ranks, with empty namespaces", partial(_start, discard=True)
    ),
    "status": _Definition("[--collectives]", "Show the ranks and the process groups", _status),
    "warnings": _Definition("", "List every warning so far", _warnings),
    "copy": _Definition(
        "NAMES --from R --to SPEC [--replace|--in-place]",
        "Copy variables between ranks",
        _copy,
        True,
    ),
    "compare": _Definition(
        "EXPR [--grads --rtol R --atol A --assert]", "Say where ranks differ", prepare_compare, True
    ),
    "debug": _Definition(
        "SPEC|off [--listen [PORT]]", "Choose the ranks that the debugger stops", prepare_debug
    ),
    "stacks": _Definition(
        "[--native] [--all-threads]", "Show all ranks' stacks as one tree", prepare_stacks
    ),
    "require": _Definition("[--gpus N] [--ranks N]", "State what the notebook needs", _require),
    "help": _Definition("", "Show this", _help),
}
