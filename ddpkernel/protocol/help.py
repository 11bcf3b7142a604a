"""The help of the kernel's magics, for `%%rank?` on a rank and for Shift+Tab in the front."""

HELP = {
    "rank": """Run a cell, or one statement, on some ranks.

%%rank SPEC [--keep-going] [--gdb SYMBOL [--hits N]]
%rank SPEC statement

SPEC is 0, 0,2, 1-3, -1, ::2, [0, 1] or all. Another cell magic may follow %%rank.
With --keep-going, a rank that fails doesn't interrupt the others until they need it.
With --gdb, one rank shows its C++ backtrace at the first 3 (or N) calls of SYMBOL.
""",
    "ddp": "Start, restart and inspect the ranks. `%ddp help` lists the commands.",
}
