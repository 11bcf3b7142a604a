"""`%ddp compare` on a rank. It works a piece at a time, so it needs little memory."""

import functools
import io
import pickle
from collections.abc import Iterator
from typing import Any

import torch

from ddpkernel.protocol.insights import CLASS, Fingerprint, Gap, Leaf, Leaves, Piece
from ddpkernel.rank import frames
from ddpkernel.rank.collectives.intercept import Intercept
from ddpkernel.rank.compat import c10d
from ddpkernel.rank.inspect.flatten import flatten, instances_in
from ddpkernel.rank.inspect.training_state import replicated_state
from ddpkernel.rank.interrupts import Interrupts
from ddpkernel.rank.state import definitions, digest

_PIECE = 1 << 19  # elements
_FILE = "<%ddp compare>"


class Comparison:
    def __init__(
        self, namespace: dict[str, Any], intercept: Intercept, interrupts: Interrupts
    ) -> None:
        self._namespace, self._intercept, self._interrupts = namespace, intercept, interrupts
        self._pieces: dict[str, list[torch.Tensor]] = {}
        frames.cell_files[_FILE] = None  # so that it can be interrupted like a cell

    def fingerprint(self, request: Fingerprint) -> Leaves:
        self.release()
        try:
            with self._interrupts.serving(request.token), self._intercept.forbidden():
                if request.expression:
                    roots = {"": eval(compile(request.expression, _FILE, "eval"), self._namespace)}
                    found = list(flatten(roots[""], "", request.grads))
                else:
                    roots, found = replicated_state(self._namespace, request.grads)
                leaves = {path: self._leaf(path, leaf) for path, leaf in found}
                return Leaves(leaves, traits=dict(_traits(roots)))
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            return Leaves(error=f"{type(error).__name__}: {error}")

    def release(self) -> None:
        self._pieces = {}

    def piece(self, request: Piece, theirs: memoryview | None = None) -> memoryview | Gap:
        ours = self._pieces[request.path][request.index].cpu().reshape(-1)
        if theirs is None:
            return digest.bytes_of(ours)
        reference = torch.frombuffer(bytearray(theirs), dtype=torch.uint8).view(ours.dtype)
        if ours.is_floating_point() or ours.is_complex():
            wide = torch.complex128 if ours.is_complex() else torch.float64
            ours, reference = ours.to(wide), reference.to(wide)
            gaps = (ours - reference).abs()
            close = torch.isclose(ours, reference, request.rtol, request.atol, equal_nan=True)
        else:  # subtracted as integers, since float64 can't tell large ones apart
            gaps = (ours.long() - reference.long()).double().abs()
            close = gaps <= request.atol + request.rtol * reference.double().abs()
        return Gap(float(gaps.nan_to_num(0, 0, 0).max()), bool(close.all()))

    def _leaf(self, path: str, value: Any) -> Leaf:
        if not isinstance(value, torch.Tensor):
            return _other_leaf(path, value)
        tensor = c10d.local_part(value)
        form = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        if tensor.is_meta:
            return Leaf(f"{form} on meta", "")
        tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
        pieces = self._pieces[path] = _split(tensor)
        digests = []
        flaws: set[str] = set()
        for piece in pieces:
            self._interrupts.give_up_if_halted()
            digests.append(digest.of_tensor(piece).encode())
            if piece.is_floating_point() or piece.is_complex():
                piece = piece.float() if piece.element_size() == 1 else piece
                if not piece.sum().isfinite():
                    tests = {"NaN": piece.isnan(), "Inf": piece.isinf()}
                    flaws.update(name for name, found in tests.items() if found.any())
        shown = repr(tensor.item()) if tensor.numel() == 1 else ""
        layout, shard = (
            _layout(value) if tensor is not value and hasattr(value, "placements") else ("", "")
        )
        return Leaf(
            form,
            digest.of_bytes(*digests),
            len(pieces),
            shown,
            " and ".join(sorted(flaws)),
            layout,
            shard,
        )


def _traits(roots: dict[str, Any]) -> Iterator[tuple[str, Leaf]]:
    of_class: Any = functools.cache(
        lambda kind: digest.of_bytes(definitions.code_of(kind).encode())
    )
    for path, one in (found for name, root in roots.items() for found in instances_in(root, name)):
        yield f"{path}.__class__", Leaf(CLASS, of_class(type(one)), shown=type(one).__name__)
        if isinstance(one, torch.nn.Module):
            yield f"{path}.training", _other_leaf(path, one.training)


def _split(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Views, cut by shape alone, so that ranks cut alike whatever their strides."""
    if tensor.numel() <= _PIECE:
        return [tensor] if tensor.numel() else []
    row = tensor.numel() // len(tensor)
    if row <= _PIECE:
        return list(tensor.split(_PIECE // row))
    return [piece for part in tensor.unbind() for piece in _split(part)]


def _layout(dtensor: Any) -> tuple[str, str]:
    mesh = dtensor.device_mesh
    names = mesh.mesh_dim_names or range(mesh.ndim)
    sizes = ", ".join(f"{name}={size}" for name, size in zip(names, mesh.shape, strict=True))
    placed = zip(dtensor.placements, mesh.get_coordinate() or (), strict=False)
    part = [None if placement.is_replicate() else at for placement, at in placed]
    ranks = hash(tuple(mesh.mesh.flatten().tolist()))
    return f"mesh ({sizes}), {', '.join(map(repr, dtensor.placements))}", f"{ranks} {part}"


class _Pickler(pickle.Pickler):
    """Leaves out what differs between equal values: addresses, a set's order, shared strings."""

    @classmethod
    def dumps(cls, value: Any) -> bytes:
        cls(data := io.BytesIO()).dump(value)
        return data.getvalue()

    def persistent_id(self, value: Any) -> bytes | None:
        if type(value) is str:
            return b"s" + value.encode(errors="surrogatepass")
        if type(value) in (set, frozenset):
            return repr(sorted(_Pickler.dumps(item) for item in value)).encode()
        if isinstance(value, torch.Tensor):
            tensor = c10d.local_part(value).detach().to_dense()
            return repr(
                (tensor.dtype, tensor.shape, *map(digest.of_tensor, _split(tensor)))
            ).encode()
        return None


def _pickled(value: Any) -> bytes:
    try:
        return _Pickler.dumps(value)
    except RuntimeError:  # a cycle through a set, or a tensor with no plain data
        return pickle.dumps(value)


def _other_leaf(path: str, value: Any) -> Leaf:
    try:
        data = _pickled(value)  # a repr may leave things out
    except Exception:
        raise TypeError(
            f"a {type(value).__name__}{path and f' at {path}'} can't be compared"
        ) from None
    short = value is None or isinstance(value, bool | int | str | torch.device | torch.dtype)
    return Leaf(
        type(value).__name__, digest.of_bytes(data), shown=repr(value)[:60] if short else ""
    )
