"""Remembers cells by file name, so that a file and line can be told as a cell and line."""

from ddpkernel.protocol.snapshots import Site

_LONGEST_QUOTE = 100


class Sources:
    def __init__(self) -> None:
        self._cells: dict[tuple[str, ...], tuple[int, str]] = {}

    def add(self, file: str, count: int, typed: str) -> None:
        self._cells[_key(file)] = (count, typed)

    def __contains__(self, file: str) -> bool:
        return _key(file) in self._cells

    def describe(self, site: Site | None) -> str:
        """'cell 7, line 5: loss.backward()'."""
        if site is None:
            return "outside the notebook's code"
        if site.file not in self:
            return f"{site.file}, line {site.line}"
        count, typed = self._cells[_key(site.file)]
        code = "".join(typed.split("\n")[site.line - 1 : site.line]).strip()
        if len(code) > _LONGEST_QUOTE:
            code = code[:_LONGEST_QUOTE] + "..."
        return f"cell {count}, line {site.line}: {code}"


def _key(file: str) -> tuple[str, ...]:
    """Functions from a save name their cells' files in the folder of an earlier kernel."""
    return tuple(file.split("/")[-2:])
