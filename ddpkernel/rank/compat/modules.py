"""The private names of modules, tensors, storages and GradScaler that the kernel uses."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType, TracebackType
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


def hooks_of(tensor: Any) -> tuple[Any, Any]:
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def set_hooks(tensor: Any, hooks: tuple[Any, Any]) -> None:
    # The very dictionaries, from which the hooks' handles remove them.
    if hooks[0]:
        tensor._backward_hooks = hooks[0]
    if hooks[1]:
        tensor._post_accumulate_grad_hooks = hooks[1]


def hooks_in(module: Any) -> Iterator[Any]:
    """Those on it, and on its own parameters."""
    names = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    on_weights = (
        hooks for p in module._parameters.values() if p is not None for hooks in hooks_of(p)
    )
    for hooks in (*(vars(module)[name] for name in names), *filter(None, on_weights)):
        yield from hooks.values()


def is_compiled_in_place(module: Any) -> bool:
    return vars(module).get("_compiled_call_impl") is not None


_FEW = 4  # tensors, which are quicker to copy one by one
_MULTIPLIED = (torch.float32, torch.float16, torch.bfloat16, torch.int64)
_OF_ANY_MODULE = {*vars(torch.nn.Module()), "_compiled_call_impl"}
_OF_COMPOSABLE_APIS = "__composable_api_"  # such as FSDP2's state, under a name for one process


def own_attributes(module: Any) -> dict[str, Any]:
    """What its class has added. That includes the buffers which its state dict lacks."""
    return added_attributes(module) | {
        name: buffer
        for name, buffer in module._buffers.items()
        if name in module._non_persistent_buffers_set
        or (buffer is not None and buffer.layout is not torch.strided)
    }


def as_a(kind: Any, tensor: torch.Tensor, requires_grad: bool) -> Any:
    return torch.Tensor._make_subclass(kind, tensor, requires_grad)


def untyped_storage(value: Any) -> tuple[torch.UntypedStorage, torch.dtype] | None:
    """The memory and element type of a storage, as a tensor's pickle refers to it."""
    if type(value) is torch.UntypedStorage:
        return value, torch.uint8
    if issubclass(type(value), torch.storage.TypedStorage):
        return value._untyped_storage, value.dtype
    return None


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    # As unpickling a tensor expects it.
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def default_device() -> torch.device | None:
    chosen = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return chosen.device if chosen else None


@contextlib.contextmanager
def no_default_device() -> Iterator[None]:
    """Suspends torch.set_default_device."""
    if (chosen := default_device()) is None:
        yield  # on torch 2.7, get_default_device() raises once the default has been set to None
        return
    torch.set_default_device(None)
    try:
        yield
    finally:
        torch.set_default_device(chosen)


def finish_unpickling() -> None:
    """Does what torch.load ends with. Torch holds on to each sparse tensor until then."""
    torch._utils._validate_loaded_sparse_tensors()


_FORWARD, _BACKWARD = torch.nn.Module._call_impl.__code__, torch.autograd.backward.__code__


def starts_training(frame: FrameType) -> bool:
    """Whether this new frame is a backward, or the forward of a model that will have one."""
    if frame.f_code is _FORWARD and torch.is_grad_enabled():
        return any(parameter.requires_grad for parameter in frame.f_locals["self"].parameters())
    return frame.f_code is _BACKWARD


def is_start_of_training(entry: TracebackType) -> bool:
    """Whether it is such a frame, ended before its first statement: where Stop stops a rank."""
    code = entry.tb_frame.f_code
    return code in (_FORWARD, _BACKWARD) and entry.tb_lineno == code.co_firstlineno


def is_parallel_forward(code: CodeType) -> bool:
    """Whether it is where DDP or FSDP begins a forward."""
    return code.co_name in ("forward", "_pre_forward") and code.co_filename.endswith(
        ("/nn/parallel/distributed.py", "/fully_sharded_data_parallel.py", "/_fsdp_state.py")
    )


def is_evaluating_in_parallel(entry: TracebackType) -> bool:
    frame = entry.tb_frame
    wrapper = frame.f_locals.get("self") if is_parallel_forward(frame.f_code) else None
    return hasattr(wrapper, "reducer") and not getattr(wrapper, "module").training  # noqa: B009


def outermost_module_on(passed: Sequence[FrameType]) -> Any:
    forwards = (frame for frame in passed if frame.f_code is _FORWARD)
    return next((frame.f_locals.get("self") for frame in forwards), None)


def names_of_compiled_code(namespace: dict[str, Any]) -> list[str]:
    """The globals that torch.compile has added there, and will delete."""
    utils = sys.modules.get("torch._dynamo.utils")
    by_code = list(utils.CleanupManager.instance.values.values()) if utils else []
    return [hook.name for hooks in by_code for hook in hooks if hook.scope is namespace]


def is_shard(parameter: Any) -> bool:
    """Whether it is a DTensor, or belongs to FullyShardedDataParallel."""
    marks = ("_local_tensor", "_fsdp_flattened", "_is_flat_param")
    return any(hasattr(parameter, mark) for mark in marks)


def has_scaled_step(scaler: Any) -> bool:
    return bool(getattr(scaler, "_per_optimizer_states", None))


def scale_of(scaler: Any) -> Any:
    """As a tensor. get_scale() would wait for the device."""
    return scaler._scale


def between_steps(scaler: Any) -> dict[str, Any]:
    """Its attributes without the step under way, whose optimizers it knows by their ids."""
    state = {name: part for name, part in vars(scaler).items() if name != "scale"}
    if (under_way := state.get("_per_optimizer_states")) is not None:
        state["_per_optimizer_states"] = type(under_way)(under_way.default_factory)
    return state


def forget_scaled_step(scaler: Any) -> None:
    scaler._per_optimizer_states.clear()


def is_dtensor(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor) and hasattr(type(value), "device_mesh")


def chunks(dtensor: Any) -> list[tuple[tuple[int, ...], torch.Tensor]]:
    """Its part on this rank with its offset in the whole, unless that part is empty."""
    local = dtensor._local_tensor.detach()
    if not local.numel():
        return []
    [chunk] = dtensor.__create_chunk_list__()
    return [(tuple(chunk.offsets), local)]


def version(tensor: Any) -> int:
    """A count of the writes to it."""
    return 0 if tensor.is_inference() else int(tensor._version)


def own_tensors(module: Any) -> Iterator[tuple[str, Any, bool]]:
    """Those that its state dict has, each with whether it is a parameter."""
    buffers = {
        n: b for n, b in module._buffers.items() if n not in module._non_persistent_buffers_set
    }
    for name, tensor in (*module._parameters.items(), *buffers.items()):
        if tensor is not None and not torch.nn.parameter.is_lazy(tensor) and not tensor.is_meta:
            yield name, tensor, name in module._parameters


def has_extra_state(module: Any) -> bool:
    return type(module).get_extra_state is not torch.nn.Module.get_extra_state


def buffers_of(module: Any) -> dict[str, Any]:
    return module._buffers  # type: ignore[no-any-return]


def added_attributes(module: Any) -> dict[str, Any]:
    return {
        name: part
        for name, part in vars(module).items()
        if name not in _OF_ANY_MODULE and not name.startswith(_OF_COMPOSABLE_APIS)
    }


def copies_of(tensors: list[Any]) -> list[Any]:
    """With one kernel for each type. To multiply by 1 keeps every bit."""
    copies = [one.detach() if one.requires_grad else one for one in tensors]
    if len(copies) <= _FEW:
        return [*map(torch.clone, copies)]
    alike: dict[Any, list[int]] = {}
    for at, tensor in enumerate(tensors):
        alike.setdefault((tensor.dtype, tensor.is_cpu), []).append(at)
    for (dtype, _), places in alike.items():
        some = [copies[at] for at in places]
        is_usual = len(some) > _FEW and dtype in _MULTIPLIED
        made = torch._foreach_mul(some, 1) if is_usual else map(torch.clone, some)
        for at, copy in zip(places, made, strict=True):
            copies[at] = copy
    return copies
