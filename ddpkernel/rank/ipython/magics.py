"""The kernel's magics as a rank knows them: for help and completion. The front runs them."""

from typing import Any

from ddpkernel.protocol.errors import UsageError

_RANK = """Run a cell, or one statement, on some ranks.

%%rank SPEC [--keep-going] [--gdb SYMBOL [--hits N]]
%rank SPEC statement

SPEC is 0, 0,2, 1-3, -1, ::2, [0, 1] or all. Another cell magic may follow %%rank.
With --keep-going, a rank that fails doesn't interrupt the others until they need it.
With --gdb, one rank shows its C++ backtrace at the first 3 (or N) calls of SYMBOL.
"""
_DDP = """Start, restart and inspect the ranks. `%ddp help` lists the commands."""


def register_magics(shell: Any) -> None:
    for name, kind, doc in (("rank", "line_cell", _RANK), ("ddp", "line_cell", _DDP)):

        def magic(line: str, cell: str | None = None, name: str = name) -> None:
            raise UsageError(
                f"%{name} is read by the kernel before the cell runs, so it has to start a line "
                "of the cell itself. It can't be called from code or from another file."
            )

        magic.__doc__ = doc
        shell.register_magic_function(magic, kind, name)
