"""`%ddp debug` and `%ddp stacks`."""

from ddpkernel.debug.listener import launch_entry
from ddpkernel.debug.stacks import describe_stacks
from ddpkernel.front.context import Context, Run, switches
from ddpkernel.front.syntax import Command
from ddpkernel.protocol.errors import UsageError, suggest
from ddpkernel.protocol.ranksets import name_ranks, parse_ranks


async def prepare_stacks(context: Context, command: Command) -> Run:
    native, all_threads = switches(command, "--native", "--all-threads")

    async def run() -> None:
        cluster = context.session.cluster
        context.publisher.print(
            await describe_stacks(cluster, context.sources, native, all_threads)
        )

    return run


async def prepare_debug(context: Context, command: Command) -> Run:
    spec, port = _read_debug(command.words)
    off = spec.lower() == "off"
    if off and port is not None:
        raise UsageError("%ddp debug off closes the port, so it takes no --listen.")
    chosen = () if off else parse_ranks(spec, await context.world_size())

    async def run() -> None:
        debugging = context.debugging
        opened = None if port is None else await debugging.listener.open(port)
        debugging.router.chosen = chosen
        if off:
            debugging.listener.close()
        context.publisher.print(
            f"The debugger stops {name_ranks(chosen) if chosen else 'no rank'}."
        )
        if opened:
            context.publisher.print(
                f"It listens on 127.0.0.1:{opened}, with no password: any user of this machine "
                "can run code through it until `%ddp debug off`.\n"
                f"For launch.json:\n{launch_entry(opened)}"
            )

    return run


def _read_debug(words: list[str]) -> tuple[str, int | None]:
    words = [part for word in words for part in word.split("=", 1)]
    for flag in (word for word in words if word.startswith("--") and word != "--listen"):
        raise UsageError(f"%ddp debug has no option {flag!r}. {suggest(flag, ['--listen'])}")
    if "--listen" not in words:
        return " ".join(words), None
    at = words.index("--listen")
    port = " ".join(words[at + 1 :]) or "0"
    if not (port.isascii() and port.isdigit() and int(port[:6]) < 1 << 16):
        raise UsageError(f"--listen takes a port from 1 to 65535, after the ranks, not {port!r}.")
    return " ".join(words[:at]), int(port)
