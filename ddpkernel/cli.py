"""The `ddpkernel` command."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ddpkernel import __version__
from ddpkernel.ports import holding_jupyters_ports
from ddpkernel.protocol.errors import UsageError, suggest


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
    status = commands.add_parser("status", help="show how a running kernel's cells and ranks stand")
    for asking in (stacks, status):
        asking.add_argument(
            "kernel", nargs="?", help="its id, pid or connection file (the newest by default)"
        )
    stacks.add_argument("--native", action="store_true", help="with C++ frames")
    stacks.add_argument("--all-threads", action="store_true", help="not only the cell's thread")

    commands.add_parser("doctor", help="check that this machine is set up right")
    _add_run(commands)
    export = commands.add_parser("export", help="write a notebook as a script for torchrun")
    export.add_argument("notebook", type=Path)
    export.add_argument("-o", "--output", type=Path, help="the script (standard output by default)")

    kernel = commands.add_parser(
        "kernel", help="run the kernel (Jupyter does this)", allow_abbrev=False
    )
    kernel.add_argument("-f", dest="connection_file", required=True)
    for command in commands.choices.values():
        command.set_defaults(usage=command.format_help)
    return parser


def _add_run(commands: Any) -> None:
    run = commands.add_parser("run", help="run notebooks as tests", allow_abbrev=False)
    add = run.add_argument
    add("paths", nargs="+", type=Path, metavar="NOTEBOOK|DIR")
    add("-n", "--ranks", metavar="N,N", help="run at each size, over the notebook's own")
    add("--backend", choices=["auto", "nccl", "gloo"])
    add("-p", dest="parameters", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"))
    add("-o", "--output", type=Path, help="a file or directory for the executed notebooks")
    add("--junit", type=Path, metavar="FILE")
    add("--timeout", type=float, metavar="SECONDS", help="for each cell; shows every rank's stack")
    baseline = run.add_mutually_exclusive_group().add_argument
    baseline("--update", action="store_true", help="save the outputs in the notebook")
    baseline("--check", action="store_true", help="compare the outputs with the saved ones")
    baseline("--continue", dest="goes_on", action="store_true", help="go on from its newest save")
    add("--allow-no-baseline", action="store_true", help="pass what --check can't compare")
    add("--same", action="store_true", help="compare the sizes with each other")
    add("--rtol", type=float, help="1e-5 for --check, and 1e-3 for --same")
    add("--atol", type=float, help="1e-8 for --check, and 1e-5 for --same")
    add(
        "--warnings",
        choices=["default", "error", "all"],
        default="default",
        help="error fails on any but the kernel's advice, such as TrainingWarning; all on that too",
    )


def _dispatch(arguments: argparse.Namespace, flags: list[str]) -> int:
    """Each command imports only what it needs, so that the kernel starts quickly."""
    if sys.platform != "linux" and arguments.command != "export":
        raise UsageError("ddpkernel needs Linux. On Windows, run it in WSL.")
    if arguments.command == "kernel":
        with holding_jupyters_ports(arguments.connection_file):
            from ddpkernel.front.app import run_kernel

            run_kernel(arguments.connection_file, flags)
    elif arguments.command == "install":
        from ddpkernel.install import install

        prefix = sys.prefix if arguments.sys_prefix else arguments.prefix
        print(install(arguments.name, arguments.display_name, prefix, flags))
    elif flags:
        known = dict.fromkeys(re.findall(r"--[a-z-]+", arguments.usage()))
        hint = suggest(flags[0], known)
        raise UsageError(f"ddpkernel {arguments.command} has no option {flags[0]!r}. {hint}")
    elif arguments.command in ("stacks", "status"):
        from ddpkernel.attach import ask

        options = {name: getattr(arguments, name, False) for name in ("native", "all_threads")}
        print(ask(arguments.kernel, arguments.command, **options))
    elif arguments.command == "doctor":
        from ddpkernel.runner.doctor import doctor

        return doctor()
    elif arguments.command == "export":
        from ddpkernel.runner.export import export_command

        export_command(arguments.notebook, arguments.output)
    else:
        from ddpkernel.runner.command import run_command

        return run_command(arguments)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    # Where JupyterLab has brought it, nbformat takes 3 s to import this parser, and never uses it.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    try:
        return _dispatch(*_parser().parse_known_args(argv))
    except UsageError as error:
        print(f"ddpkernel: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
