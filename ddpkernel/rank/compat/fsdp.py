"""Every private name of FSDP2 that the kernel uses."""

import sys
from typing import Any


def unsupported() -> str:
    """Why this torch's FSDP2 models can't be reset, if they can't. It imports FSDP."""
    from torch.distributed import fsdp

    module = getattr(fsdp, "FSDPModule", None)
    lacking = [n for n in ("_get_fsdp_state", "reset_iter_state") if not hasattr(module, n)]
    return f"there is no FSDPModule.{lacking[0]}" if lacking else ""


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
    return [group for state in states for group in state._fsdp_param_groups]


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
    root.reset_iter_state()
    for shard, gradient in finished:
        shard.grad = gradient
