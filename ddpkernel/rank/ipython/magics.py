"""The kernel's magics as a rank knows them. The front runs all but a `%ddp load` in a block."""

from collections.abc import Callable
from typing import Any

from ddpkernel.protocol.errors import UsageError
from ddpkernel.protocol.help import HELP
from ddpkernel.rank import frames


def register_magics(shell: Any, load: Callable[[str], None]) -> None:
    for name, doc in HELP.items():

        def magic(line: str, cell: str | None = None, name: str = name) -> None:
            if name == "ddp" and line.split()[:1] == ["load"] and not frames.in_user_thread():
                return load(line)
            raise UsageError(
                f"%{name} is read by the kernel before the cell runs, so it has to start a line "
                "of the cell itself. It can't be called from code or from another file."
            )

        magic.__doc__ = doc
        shell.register_magic_function(magic, "line_cell", name)
