"""Writes pieces to a save's files, and reads them and the ranks' own files."""

import contextlib
import functools
import io
import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch

from ddpkernel.pieces import read_piece
from ddpkernel.protocol.saves import PIECES, Location, Manifest, donor_of, rank_file
from ddpkernel.rank.state import randomness
from ddpkernel.rank.state.memory import Piece

_PACKED_BELOW = 1 << 20  # smaller pieces share a file


def write(
    directory: Path, pieces: Iterable[Piece], check: Callable[[], None]
) -> dict[str, Location]:
    """`check` is called before each piece, and may raise to call the rest off."""
    locations, packs = {}, dict[str, Any]()
    with contextlib.ExitStack() as files:
        for piece in pieces:
            check()
            folder, is_small = piece.name.partition("/")[0], piece.size < _PACKED_BELOW
            name = f"{folder}/pack-{uuid.uuid4().hex}" if is_small else piece.name
            if is_small and folder not in packs:
                packs[folder] = files.enter_context(open(directory / f"{name}.distcp", "xb"))
            with (
                contextlib.nullcontext(packs[folder])
                if is_small
                else open(directory / f"{name}.distcp", "xb") as file
            ):
                start = file.tell()
                _write_piece(piece.data, file)
                where = os.path.relpath(file.name, directory)
                locations[piece.name] = Location(where, start, file.tell() - start)
                if not is_small:  # it goes to the disk while the next one is made
                    file.flush()
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return locations


def _write_piece(data: torch.Tensor | bytes, file: Any) -> None:
    if isinstance(data, bytes):
        file.write(data)
        return
    data = data.detach().cpu()
    is_whole = data.is_contiguous() and data.untyped_storage().nbytes() == data.nbytes
    torch.save(data if is_whole else data.clone(memory_format=torch.contiguous_format), file)


class Storage:
    def __init__(self, directory: Path, manifest: Manifest) -> None:
        self.directory, self.manifest = directory, manifest

    @functools.cached_property
    def _locations(self) -> dict[str, Location]:
        data = (self.directory / PIECES).read_bytes()
        return msgspec.json.decode(data, type=dict[str, Location])

    def piece(self, name: str) -> torch.Tensor:
        data = read_piece(self.directory, self._locations[name])
        return torch.load(io.BytesIO(data), weights_only=True)  # type: ignore[no-any-return]

    def own(self, rank: int) -> dict[str, Any]:
        file = self.directory / rank_file(donor_of(rank, self.manifest.ranks))
        return dict(torch.load(file, map_location="cpu", weights_only=False))

    def for_this_rank(self, rank: int, own: Mapping[str, Any], part: str) -> dict[Any, bytes]:
        """Of random states. A rank that has no file takes over only those that all ranks shared."""
        if rank in (ranks := self.manifest.ranks):
            return dict(own[part])
        first = self.own(ranks[0])
        comparable = len(ranks) > 1 or first["seed"] == torch.initial_seed()
        return {
            n: state for n, state in own[part].items() if comparable and first[part].get(n) == state
        }

    def restore_random_states(
        self, rank: int, own: Mapping[str, Any], device: torch.device
    ) -> bool:
        """Returns False for a rank that died, and whose states no other rank had."""
        randomness.set_default_states(device, states := self.for_this_rank(rank, own, "random"))
        return "torch" in states or rank >= self.manifest.world_size
