"""What Colab's own shell has, for ranks whose cells come from there through the extension."""

import json
import os
import shlex
from collections.abc import Callable
from typing import Any

from IPython.utils.tokenutil import token_at_cursor

from ddpkernel.protocol.colab import IN_COLAB, secret_prompt
from ddpkernel.protocol.errors import UsageError
from ddpkernel.rank import patches


def is_in_colab() -> bool:
    return IN_COLAB in os.environ


def act_as_colab(shell: Any, ask: Callable[[str, bool], str], keep_out_of_saves: set[str]) -> None:
    def request(kind: str, request: Any = "", *_: Any, **__: Any) -> Any:
        if kind != "GetSecret":
            _refuse()
        try:
            reply = json.loads(ask(secret_prompt(request["key"]), True))
        except EOFError:  # outside a cell
            return None
        keep_out_of_saves.add((reply or {}).get("payload", ""))
        return reply

    def run_in_bash(line: str, cell: str | None = None) -> None:
        options = "--no-raise-error" * (cell is not None and "--ignore-errors" in shlex.split(line))
        shell.run_cell_magic("bash", options, line if cell is None else cell)

    patches.wrap_on_import("google.colab._message:blocking_request", lambda _: request)
    patches.wrap_on_import("google.colab._message:send_request", lambda _: _refuse)
    shell.register_magic_function(run_in_bash, "line_cell", "shell")


def _refuse(*_: Any, **__: Any) -> None:
    raise UsageError("Only Colab's own kernel can talk to its page. Start this cell with %%local.")


def inspection(shell: Any, code: str, cursor: int) -> Any:
    """In the form that Colab's page reads."""
    found = shell.object_inspect(token_at_cursor(code, cursor))
    return json.loads(json.dumps(found, default=str))
