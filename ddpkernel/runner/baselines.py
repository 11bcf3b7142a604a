"""A notebook's baselines: its outputs for one size, and its metadata for the others."""

from typing import Any

import nbformat

from ddpkernel.protocol.errors import UsageError

Outputs = list[list[Any]]  # of each code cell


def _code_cells(notebook: Any) -> list[Any]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def read_baselines(notebook: Any) -> dict[int | None, Outputs]:
    # By world size. Outputs that another tool saved have none.
    ours, cells = notebook.metadata.get("ddpkernel", {}), _code_cells(notebook)
    size = ours.get("world_size") if isinstance(ours, dict) else ours
    others = ours.get("baselines", {}) if isinstance(ours, dict) else None
    if not (isinstance(others, dict) and all(map(_is_sound, others.items()))) or not (
        size is None or type(size) is int
    ):
        raise UsageError(
            f'its metadata.ddpkernel is {ours!r:.80}, and should be like {{"world_size": 2}}. '
            "Correct it, or save a new baseline with --update"
        )
    found: dict[int | None, Outputs] = {
        int(n): one for n, one in others.items() if len(one) == len(cells)
    }
    code = [cell for cell in cells if cell.source.strip()]
    if not code or any(cell.execution_count or cell.outputs for cell in code):
        found[size] = [cell.outputs for cell in cells]
    return found


def _is_sound(item: tuple[str, Any]) -> bool:
    size, cells = item
    if not (
        size.isdigit() and isinstance(cells, list) and all(isinstance(one, list) for one in cells)
    ):
        return False
    try:
        for output in (output for one in cells for output in one):
            nbformat.validate(output, "output", version=4)
    except nbformat.ValidationError:
        return False
    return True


def keep_other_sizes(fresh: Any, saved: Any, size: int | None) -> None:
    try:
        others = {str(n): one for n, one in read_baselines(saved).items() if n not in (None, size)}
    except UsageError:  # an update is how that is mended
        others = {}
    if others:
        fresh.metadata["ddpkernel"]["baselines"] = dict(sorted(others.items()))
