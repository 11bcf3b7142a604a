"""Remembers cells by file name, so that a file and line can be told as a cell and line."""

from ddpkernel.protocol.snapshots import Site

_LONGEST_QUOTE = 100


class Sources:
    def __init__(self) -> None:
        self._cells: dict[str, tuple[int, str]] = {}

    def add(self, file: str, count: int, typed: str) -> None:
        self._cells[file] = (count, typed)

    def __contains__(self, file: str) -> bool:
        return file in self._cells

    def describe(self, site: Site | None) -> str:
        """'cell 7, line 5: loss.backward()'."""
        if site is None:
            return "outside the notebook's code"
        if site.file not in self._cells:
            return f"{site.file}, line {site.line}"
        count, typed = self._cells[site.file]
        code = "".join(typed.split("\n")[site.line - 1 : site.line]).strip()
        if len(code) > _LONGEST_QUOTE:
            code = code[:_LONGEST_QUOTE] + "..."
        return f"cell {count}, line {site.line}: {code}"
