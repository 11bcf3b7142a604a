"""The private names of nn.Module, tensors and their storages that the kernel uses."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils import parametrize


def other_state(model: Any) -> Iterator[tuple[str, Any]]:
    """What a state dict has besides parameters and buffers. Making one would run FSDP's hooks."""
    for prefix, module in model.named_modules():
        state: dict[str, Any] = {}
        module._save_to_state_dict(state, "", True)
        usual = {*module._parameters, *module._buffers}
        for name in (name for name in state if name not in usual):
            yield f"{prefix}.{name}".lstrip("."), state[name]


def parametrize_again(module: Any, state: dict[str, Any]) -> None:
    """Gives a new, empty module the state of a parametrized one, and a class to match."""
    vars(module).update(state)
    parametrize._inject_new_class(module)
    for name in module.parametrizations:
        parametrize._inject_property(module, name)


def hook_count(tensor: Any) -> int:
    return len(tensor._backward_hooks or ()) + len(tensor._post_accumulate_grad_hooks or ())


def untyped_storage(value: Any) -> tuple[torch.UntypedStorage, torch.dtype] | None:
    """The memory and element type of a storage, as a tensor's pickle refers to it."""
    if type(value) is torch.UntypedStorage:
        return value, torch.uint8
    if issubclass(type(value), torch.storage.TypedStorage):
        return value._untyped_storage, value.dtype
    return None


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    """As unpickling a tensor expects it."""
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def finish_unpickling() -> None:
    """Does what torch.load ends with. Torch holds on to each sparse tensor until then."""
    torch._utils._validate_loaded_sparse_tensors()
