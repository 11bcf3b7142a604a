"""`ddpkernel run --continue`: finds where a notebook's last run got to, from its newest save."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ddpkernel import config
from ddpkernel.front.saves.catalogue import is_from, sources_of
from ddpkernel.front.saves.directory import Save, SaveDirectory
from ddpkernel.front.saves.notebook import Cells
from ddpkernel.front.syntax import Command, normalise, parse_cell
from ddpkernel.protocol.errors import UsageError
from ddpkernel.recovery.continuing import can_go_on_from, leading, obstacle_of


class Shortcut(NamedTuple):
    at: int  # the index of the cell that the command stands in for. Those above it don't run
    command: str


def find_shortcut(path: Path, cells: Sequence[Any]) -> Shortcut | None:
    """None if it has no save, and so runs from the top."""
    sources = [normalise(c.source).strip() if c.cell_type == "code" else None for c in cells]
    options = [word for source in sources for word in _start_options(source or "")]
    layers = config.flag_layer(options, "%ddp start"), *config.ambient_layers(())
    folder = path.parent / Path(config.resolve(*layers).save_dir).expanduser() / path.stem
    own = (save for save in SaveDirectory(folder).saves() if is_from(Cells(path), save))
    if (save := next((one for one in own if one.manifest.kind != "replaced"), None)) is None:
        return None
    contents = save.manifest.contents
    if obstacle := obstacle_of(contents):
        raise UsageError(f"its run can't go on from {save.path}: {obstacle}")
    standing = leading(contents.unfinished) if can_go_on_from(contents) else None
    index = _index_of(save, standing.cell if standing else None, sources)
    words = ["continue" if standing else "resume", str(save.path.absolute()), *options]
    return Shortcut(index, f"%ddp {shlex.join(words)}")


def _start_options(source: str) -> list[str]:
    steps = parse_cell(source).steps if "%ddp" in source else []
    starts = (step for step in steps if isinstance(step, Command) and step.name == "start")
    return [word for step in starts for word in step.words]


def _index_of(save: Save, unfinished: str | None, sources: list[str | None]) -> int:
    """Two cells may have the same text, so the save's are followed in their order."""
    ran, index = [source.strip() for source in sources_of(save)], -1
    ran += [unfinished.strip()] if unfinished and ran[-1:] != [unfinished.strip()] else []
    for source in ran:
        if source in sources[index + 1 :]:
            index = sources.index(source, index + 1)
    if index < 0 or sources[index] != ran[-1]:
        raise UsageError(
            f"the cell at which {save.path} was made has been edited since. Run it without "
            "--continue"
        )
    return index
