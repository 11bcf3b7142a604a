"""The `ddpkernel` command."""

import argparse
import sys
from collections.abc import Sequence

from ddpkernel import __version__
from ddpkernel.model.errors import UsageError, suggest


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ddpkernel", description="A Jupyter kernel that runs a notebook on N PyTorch ranks."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    install = commands.add_parser(
        "install",
        help="write a kernelspec, for a Jupyter in another environment",
        description="Writes a kernelspec that runs this Python. It takes every option of "
        "`%%ddp start`, such as -n N and --backend, as the kernel's defaults.",
        allow_abbrev=False,
    )
    where = install.add_mutually_exclusive_group()
    where.add_argument("--user", action="store_true", help="for this user (the default)")
    where.add_argument("--sys-prefix", action="store_true", help="in this Python environment")
    where.add_argument("--prefix", help="in another environment, such as Jupyter's")
    install.add_argument("--name", default="ddpkernel", help="the kernel's name")
    install.add_argument("--display-name", help="its name in the launcher")

    stacks = commands.add_parser("stacks", help="show where every rank of a running kernel is")
    stacks.add_argument(
        "kernel", nargs="?", help="its id, pid or connection file (the newest by default)"
    )
    stacks.add_argument("--native", action="store_true", help="with C++ frames")
    stacks.add_argument("--all-threads", action="store_true", help="not only the cell's thread")

    kernel = commands.add_parser(
        "kernel", help="run the kernel (Jupyter does this)", allow_abbrev=False
    )
    kernel.add_argument("-f", dest="connection_file", required=True)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments, flags = _parser().parse_known_args(argv)
    try:
        if arguments.command == "kernel":
            from ddpkernel.front.app import run_kernel

            run_kernel(arguments.connection_file, flags)
        elif arguments.command == "stacks":
            from ddpkernel.attach import fetch_stacks

            for flag in flags:
                hint = suggest(flag, ["--native", "--all-threads"])
                raise UsageError(f"ddpkernel stacks has no option {flag!r}. {hint}")
            print(fetch_stacks(arguments.kernel, arguments.native, arguments.all_threads))
        else:
            from ddpkernel.install import install

            prefix = sys.prefix if arguments.sys_prefix else arguments.prefix
            print(install(arguments.name, arguments.display_name, prefix, flags))
    except UsageError as error:
        print(f"ddpkernel: {error}", file=sys.stderr)
        return 2
    return 0
