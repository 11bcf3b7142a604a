"""Every private name of FSDP2 that the kernel uses."""

import sys
from typing import Any


def unsupported() -> str:
    """Why this torch's FSDP2 models can't be reset, if they can't. It imports FSDP."""
    from torch.distributed import fsdp

    if not hasattr(getattr(fsdp, "FSDPModule", None), "_get_fsdp_state"):
        return "there is no FSDPModule._get_fsdp_state"
    groups = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_param_group")
    known = hasattr(getattr(groups, "FSDPParamGroup", None), "_to_sharded")
    return "" if known else "there is no FSDPParamGroup._to_sharded"


def roots() -> list[Any]:
    """The FSDP2 models that have run a forward."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return []
    modules = list(sys.modules["torch.distributed._composable_state"]._module_state_mapping)
    states = {m: m._get_fsdp_state() for m in modules if isinstance(m, fsdp.FSDPModule)}
    # A first forward that failed may have left one a root, but without the rest.
    return [
        m for m, s in states.items() if s._is_root and hasattr(s._comm_ctx, "post_forward_order")
    ]


def _groups(root: Any) -> list[Any]:
    states = root._get_fsdp_state()._state_ctx.all_states
    return [group for state in states for group in _groups_of(state)]


def _groups_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def mid_step(root: Any) -> tuple[object, ...]:
    """Empty between two steps. Otherwise it changes as the step goes on."""
    state = root._get_fsdp_state()
    states, groups = state._state_ctx.all_states, _groups(root)
    phases = [part._training_state.name for part in (*states, *groups)]
    unreduced = (
        gradient
        for group in groups
        for parameter in group.fsdp_params
        for gradient in (
            vars(parameter).get("unsharded_accumulated_grad"),
            getattr(getattr(parameter, "_unsharded_param", None), "grad", None),
        )
    )
    partly = (vars(group).get("_partial_reduce_output") for group in groups)  # under HSDP
    return (
        *map(id, state._comm_ctx.post_forward_order),
        *((at, phase) for at, phase in enumerate(phases) if phase != "IDLE"),
        *((id(one), one._version) for one in (*unreduced, *partly) if one is not None),
    )


def sharded_parameters(root: Any) -> list[Any]:
    return [one.sharded_param for group in _groups(root) for one in group.fsdp_params]


def gathered(root: Any) -> tuple[object, ...]:
    """Which parameters the next forward need not gather. A state dict changes that on its rank."""
    states = (group._sharded_state.name for group in _groups(root))
    return tuple((at, state) for at, state in enumerate(states) if state != "SHARDED")


def reset(root: Any) -> None:
    """Discards the step under way, and keeps the gradients that are finished."""
    # Torch's own reset keeps gradients that were never reduced, where zero_grad can't see them, and
    # the next step would add them in. From 2.16 it drops the finished ones, which are the user's.
    finished = []
    for group in _groups(root):
        group._all_gather_result = None  # the reset would wait for it
        for parameter in group.fsdp_params:
            finished.append((parameter.sharded_param, parameter.sharded_param.grad))
            if "unsharded_accumulated_grad" in vars(parameter):
                parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
    else:
        _reset_iteration(root)
    for shard, gradient in finished:
        shard.grad = gradient


def reset_stage(module: Any) -> None:
    """Also undoes what a pipeline's schedule does ahead of the stage's forward."""
    if module in roots():
        reset(module)
    for part in filter(is_sharded, module.modules()):
        for group in _groups_of(part._get_fsdp_state()):
            group._all_gather_result = None  # the next forward would take it for finished
            group._to_sharded()
    if hasattr(module, "set_manual_backward_finalization"):
        module.set_manual_backward_finalization(False)


def _reset_iteration(root: Any) -> None:
    """Stands in for FSDPModule.reset_iter_state, which torch has from 2.13."""
    state = root._get_fsdp_state()
    streams, shared = state._comm_ctx, state._state_ctx
    # The buffers let go below may still be in use on FSDP's own streams.
    for stream in (value for name, value in vars(streams).items() if name.endswith("_stream")):
        state._device_handle.current_stream().wait_stream(stream)
    _empty(
        streams, "all_gather_state reduce_scatter_state reduce_scatter_states post_forward_order"
    )
    shared.iter_forward_root, shared.post_backward_final_callback_queued = None, False
    for part in (*shared.all_states, *_groups(root)):
        part._training_state = type(part._training_state).IDLE
        _empty(part, "_modules_to_run_forward _post_forward_indices _partial_reduce_output")
        _empty(part, "_post_reduce_event _all_reduce_state _reshard_after_forward_event")
    for group in _groups(root):
        group._to_sharded()


def _empty(owner: Any, names: str) -> None:
    """Clears those of the attributes that this version has."""
    for name in (name for name in names.split() if name in vars(owner)):
        if isinstance(value := vars(owner)[name], list | set):
            value.clear()
        else:
            setattr(owner, name, None)


def sharded_by_gathered() -> dict[int, Any]:
    """Each sharded parameter, by the id of the whole one that a forward leaves in its place."""
    parameters = (one for root in roots() for group in _groups(root) for one in group.fsdp_params)
    return {
        id(one._unsharded_param): one.sharded_param
        for one in parameters
        if hasattr(one, "_unsharded_param")
    }


def is_sharded(module: Any) -> bool:
    return hasattr(module, "_get_fsdp_state")


def precision_of(module: Any) -> str:
    """Of either kind of FSDP."""
    policy = module._get_fsdp_state()._mp_policy if is_sharded(module) else module.mixed_precision
    return f"{policy.param_dtype} for weights and {policy.reduce_dtype} for gradients"


def is_root_state(state: Any) -> bool:
    return bool(state._is_root)


def data_parallel_ranks(root: Any) -> list[int]:
    return list(_groups(root)[0].mesh_info.mesh.mesh.flatten().tolist())
