"""Tells the requests that a front end makes for itself, as VS Code does, from the user's cells.

They are not `silent`, since their output is read, and they stay out of the history. But so do all
the cells that nbval sends. It never allows input and never stores a cell, while editors do both.
"""

from typing import Any

from ddpkernel.front.syntax import uses_our_magics


class HiddenRequests:
    def __init__(self) -> None:
        self._editors: set[str] = set()  # by their session's id

    def is_hidden(self, message: dict[str, Any]) -> bool:
        content, client = message["content"], str(message["header"].get("session"))
        if content.get("silent"):
            return False
        stored = content.get("store_history", True)
        if stored or content.get("allow_stdin"):
            self._editors.add(client)
        is_cell = stored or content.get("stop_on_error", True) or "cellId" in message["metadata"]
        return client in self._editors and not (is_cell or uses_our_magics(content["code"]))
