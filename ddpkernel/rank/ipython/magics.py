"""The kernel's magics as a rank knows them: for help and completion. The front runs them."""

from typing import Any

from ddpkernel.protocol.errors import UsageError
from ddpkernel.protocol.help import HELP


def register_magics(shell: Any) -> None:
    for name, doc in HELP.items():

        def magic(line: str, cell: str | None = None, name: str = name) -> None:
            raise UsageError(
                f"%{name} is read by the kernel before the cell runs, so it has to start a line "
                "of the cell itself. It can't be called from code or from another file."
            )

        magic.__doc__ = doc
        shell.register_magic_function(magic, "line_cell", name)
