"""Every private name of FullyShardedDataParallel that the kernel uses."""

from collections.abc import Iterator
from typing import Any, NamedTuple

WRAPPED_MODULE = "_fsdp_wrapped_module"


def is_root(wrapper: Any) -> bool:
    """False until its first forward."""
    return bool(vars(wrapper).get("_is_root")) and "_all_fsdp_states" in vars(wrapper)


def _handles(root: Any) -> list[Any]:
    return [state._handle for state in root._all_fsdp_states if state._handle]


def progress(root: Any) -> tuple[tuple[object, ...], tuple[object, ...]]:
    """What is left of a step, and which parameters are gathered. Both are empty at rest."""
    handles = _handles(root)
    phases = [state.training_state.name for state in root._all_fsdp_states]
    phases += [handle._training_state.name for handle in handles]
    hooks = (getattr(handle.flat_param, "_post_backward_hook_state", None) for handle in handles)
    unreduced = (handle.flat_param.grad for handle in handles if _has_unreduced_gradient(handle))
    step = (
        *((at, phase) for at, phase in enumerate(phases) if phase != "IDLE"),
        *(hook[-1].id for hook in hooks if hook),
        *((id(gradient), gradient._version) for gradient in unreduced),
    )
    forwards = (len(root._exec_order_data.handles_post_forward_order),) * bool(step)
    gathered = (h.uses_sharded_strategy and not h.needs_unshard() for h in handles)
    return step + forwards, tuple(at for at, is_gathered in enumerate(gathered) if is_gathered)


def _has_unreduced_gradient(handle: Any) -> bool:
    gradient = handle.flat_param.grad
    return gradient is not None and gradient.shape != handle.flat_param._local_shard.shape


def reset(root: Any) -> None:
    """Leaves it as the end of a backward does, but without a discarded step's gradients."""
    mid_step = bool(progress(root)[0])
    for stream in (root._unshard_stream, root._pre_unshard_stream, root._post_backward_stream):
        root._device_handle.current_stream().wait_stream(stream)
    for state in root._all_fsdp_states:
        state.training_state = type(state.training_state).IDLE
    for handle in _handles(root):
        _reset_handle(handle, mid_step)
    root._exec_order_data.handles_post_forward_order.clear()
    root._post_backward_callback_queued = False


def _reset_handle(handle: Any, drop_gradients: bool) -> None:
    flat = handle.flat_param
    handle._training_state = type(handle._training_state).IDLE
    handle._ran_pre_backward_hook = handle._needs_pre_backward_unshard = handle._prefetched = False
    handle._post_forward_index = None
    if hook := vars(flat).pop("_post_backward_hook_state", None):
        hook[-1].remove()
    if drop_gradients:
        flat.grad, flat._post_backward_called = None, False
        vars(flat).pop("_saved_grad_shard", None)
        for parameter in flat._params if handle._use_orig_params else ():
            parameter.grad = None
    # An aborted all-gather leaves its buffer allocated, which FSDP would take for gathered.
    handle.reshard(handle.uses_sharded_strategy)
    handle.post_reshard()


class Flattened(NamedTuple):
    """Where an original parameter lies in this rank's shard of a flat one."""

    module: Any
    name: str
    shape: tuple[int, ...]
    parameter: Any  # as an optimizer has it
    tensor: Any  # that parameter's shard
    offset: int  # in that shard
    count: int  # type: ignore[assignment]
    start: int  # in the original
    groups: list[Any]


def is_flat(tensor: Any) -> bool:
    return hasattr(tensor, "_is_flat_param")


def flattened(wrapper: Any) -> Iterator[Flattened]:
    if (handle := vars(wrapper).get("_handle")) is None:
        return
    flat, found = handle.flat_param, {}
    groups = [wrapper.process_group, *filter(None, [vars(wrapper).get("_inter_node_pg")])]
    places = zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
    for at, (info, shape, place) in enumerate(places):
        offset, count = place.offset_in_shard or 0, place.numel_in_shard or 0
        parameter, tensor = flat, getattr(flat, "_local_shard", flat.data)  # set by a first forward
        if handle._use_orig_params:
            parameter, tensor, offset = flat._params[at], tensor[offset : offset + count], 0
        where = (parameter, tensor, offset, count, place.intra_param_start_idx or 0, groups)
        found[id(info.module), info.param_name] = one = Flattened(
            info.module, info.param_name, tuple(shape), *where
        )
        yield one
    for tied in flat._shared_param_infos:
        first = found[id(tied.prim_module), tied.prim_param_name]
        yield first._replace(module=tied.module, name=tied.param_name)
