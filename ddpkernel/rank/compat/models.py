"""Every private name of DDP, FSDP2 and nn.Module that the kernel uses."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_tb
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import _JoinConfig
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize

from ddpkernel.rank.compat.c10d import untraced

_marks_at_forward: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


def after_reducer_is_built(hook: Callable[[Any, dict[str, bool], bool], None]) -> None:
    """The hook gets each new DDP model, which parameters it reduces, and whether it is a copy."""
    ddp: Any = DistributedDataParallel
    original = ddp._ddp_init_helper

    def _ddp_init_helper(self: Any, parameters: Any, *args: Any, **kwargs: Any) -> None:
        original(self, parameters, *args, **kwargs)
        reduced = set(map(id, parameters))
        names = {name: id(p) in reduced for name, p in self.module.named_parameters()}
        hook(self, names, sys._getframe(1).f_code.co_name == "__setstate__")

    ddp._ddp_init_helper = _ddp_init_helper


def follow_synced_forwards() -> None:
    """After one, a reducer syncs the next backward even under no_sync(), and it has no getter."""
    reducer: Any = dist.Reducer
    original = reducer.prepare_for_backward

    @untraced
    def prepare_for_backward(self: Any, outputs: Any) -> None:
        original(self, outputs)
        _marks_at_forward[self] = self.get_backward_stats()

    reducer.prepare_for_backward = prepare_for_backward


def backward_mark(model: Any) -> object:
    """It changes whenever a backward reaches the model, being when each gradient was ready."""
    return model.reducer.get_backward_stats()


def models_on(traceback: TracebackType | None) -> dict[Any, bool]:
    """The DDP models that an error passed through, and whether it arose in the user's module."""
    models = {}
    for frame, _ in walk_tb(traceback):
        if frame.f_code.co_filename.endswith("nn/parallel/distributed.py"):
            model = frame.f_locals.get("self")
            if isinstance(model, DistributedDataParallel):
                models[model] = frame.f_code.co_name == "_run_ddp_forward"
    return models


def reducer_is_mid_step(model: Any) -> bool:
    try:
        model.reducer._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def reducer_phase(model: Any) -> str:
    """What decides which collectives the model's next step issues."""
    delayed = getattr(model, "_static_graph_delay_allreduce_enqueued", None)
    awaits_backward = _marks_at_forward.get(model.reducer) == backward_mark(model)
    syncs = model.will_sync_module_buffers(), awaits_backward, model._join_config
    return f"{model._has_rebuilt_buckets} {syncs} {delayed}"


def synced_parameters(model: Any) -> list[torch.Tensor]:
    return list(model._module_parameters)


def builtin_hook(model: Any) -> str:
    return str(model._get_ddp_logging_data().get("comm_hook", ""))


@contextmanager
def _trainable_only(module: Any, names: dict[str, bool]) -> Iterator[None]:
    before = [
        (p, p.requires_grad, names.get(n, p.requires_grad)) for n, p in module.named_parameters()
    ]
    try:
        for parameter, _, wanted in before:
            parameter.requires_grad = wanted
        yield
    finally:
        for parameter, was, _ in before:
            parameter.requires_grad = was


def renew_reducer(model: Any, reduced: dict[str, bool], builtin_hook: str) -> None:
    """A new reducer, as unpickling makes. Resetting the old would keep its bucket layout."""
    model._remove_autograd_hooks()
    with _trainable_only(model.module, reduced):  # or what is frozen now would never sync again
        parameters, sparse = model._build_params_for_reducer()
        names = model._build_debug_param_to_name_mapping(parameters)
        model._ddp_init_helper(parameters, sparse, names, model.static_graph)
    model._has_rebuilt_buckets = False
    model.require_forward_param_sync = True
    model._join_config = _JoinConfig.construct_disabled_join_config()  # torch never clears it
    if model.static_graph:
        model._static_graph_delay_allreduce_enqueued = False
        model.reducer._set_static_graph()
        model.logger._set_static_graph()
    hooks, model._comm_hooks = model._comm_hooks, []
    for hook, state in hooks:
        if _is_power_sgd(state):
            _restart_power_sgd(state)
        model.register_comm_hook(state, hook)
    for kind in dist.BuiltinCommHookType.__members__.values():
        if builtin_hook == str(kind):
            model._register_builtin_comm_hook(kind)


def uses_power_sgd(model: Any) -> bool:
    return any(_is_power_sgd(state) for _, state in model._comm_hooks)


def _is_power_sgd(state: Any) -> bool:
    hooks = sys.modules.get("torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook")
    return hooks is not None and isinstance(state, hooks.PowerSGDState)


def _restart_power_sgd(state: Any) -> None:
    """Its residuals lie as the old buckets did, and ranks may have counted different steps."""
    state.iter = 0
    state.rng.seed(0)
    for by_bucket in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
        by_bucket.clear()


def sharded_roots() -> list[Any]:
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


def _sharded_groups(root: Any) -> list[Any]:
    states = root._get_fsdp_state()._state_ctx.all_states
    return [group for state in states for group in state._fsdp_param_groups]


def mid_step(root: Any) -> tuple[object, ...]:
    """Empty between two steps. Otherwise it changes as the step goes on."""
    state = root._get_fsdp_state()
    states, groups = state._state_ctx.all_states, _sharded_groups(root)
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
    states = (group._sharded_state.name for group in _sharded_groups(root))
    return tuple((at, state) for at, state in enumerate(states) if state != "SHARDED")


def reset_sharded(root: Any) -> None:
    """Torch's own reset keeps gradients that were never reduced, where zero_grad can't see them,
    and the next step would add them in. From 2.16 it drops the finished ones, which are the user's.
    """
    finished = []
    for group in _sharded_groups(root):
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
