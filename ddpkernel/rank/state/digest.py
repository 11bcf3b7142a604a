"""Digests of whole values, which are equal only for equal contents, and samples of tensors."""

from typing import Any

import numpy
import torch
import xxhash

from ddpkernel.rank.compat import c10d


def of_bytes(*parts: Any) -> str:
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Its elements in order, on the host. They are copied only if they don't lie so already."""
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    flat = flat.as_strided((flat.numel(),), (1,))  # a single element may have any stride
    # Through DLPack, since numpy() would forbid the user's tensor ever to be resized.
    return numpy.from_dlpack(flat.view(torch.uint8)).data


def of_tensor(tensor: torch.Tensor) -> str:
    return of_bytes(f"{tensor.dtype}{list(tensor.shape)}".encode(), bytes_of(tensor))


def sample(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """Evenly spaced elements, as a new tensor of one type. It never decides what is saved."""
    local = c10d.local_part(tensor).detach()
    flat = local.view(-1) if local.is_contiguous() else local[(0,) * (local.dim() - 1)]
    spaced = flat[:: (len(flat) // count) | 1][:count]
    return (spaced.real if spaced.is_complex() else spaced).to(torch.float32, copy=True)
