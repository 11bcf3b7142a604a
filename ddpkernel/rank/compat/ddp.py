"""Every private name of DDP that the kernel uses."""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import _JoinConfig
from torch.nn.parallel import DistributedDataParallel

from ddpkernel.rank import patches
from ddpkernel.rank.compat.c10d import untraced

_marks_at_forward: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


_NEEDED = {
    DistributedDataParallel: (
        "_build_debug_param_to_name_mapping",
        "_build_params_for_reducer",
        "_get_ddp_logging_data",
        "_remove_autograd_hooks",
        "will_sync_module_buffers",
    ),
    dist.Reducer: ("_check_reducer_finalized", "get_backward_stats"),
}


def unsupported() -> str:
    """Why this torch's DDP models can't be reset, if they can't."""
    names = ((owner, name) for owner in _NEEDED for name in _NEEDED[owner])
    lacking = (f"{owner.__name__}.{name}" for owner, name in names if not hasattr(owner, name))
    return next((f"there is no {name}" for name in lacking), "")


def after_reducer_is_built(hook: Callable[[Any, dict[str, bool], bool], None]) -> None:
    """The hook gets each new DDP model, which parameters it reduces, and whether it is a copy."""

    def wrapper(real: Any) -> Any:
        def _ddp_init_helper(self: Any, parameters: Any, *args: Any, **kwargs: Any) -> None:
            real(self, parameters, *args, **kwargs)
            reduced = set(map(id, parameters))
            names = {name: id(p) in reduced for name, p in self.module.named_parameters()}
            hook(self, names, sys._getframe(1).f_code.co_name == "__setstate__")

        return _ddp_init_helper

    patches.wrap("torch.nn.parallel:DistributedDataParallel._ddp_init_helper", wrapper)


def follow_synced_forwards() -> None:
    """Notes each synced forward, after which a reducer syncs even under no_sync()."""

    def wrapper(real: Any) -> Any:
        @untraced
        def prepare_for_backward(self: Any, outputs: Any) -> None:
            real(self, outputs)
            _marks_at_forward[self] = self.get_backward_stats()

        return prepare_for_backward

    patches.wrap("torch.distributed:Reducer.prepare_for_backward", wrapper)


def backward_mark(model: Any) -> Any:
    """A value that changes whenever a backward reaches the model: when each gradient was ready."""
    return model.reducer.get_backward_stats()


def models_on(passed: Sequence[FrameType]) -> dict[Any, bool]:
    """The DDP models that an error passed through, and whether it arose in the user's module."""
    models = {}
    for frame in passed:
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


def awaits_backward(model: Any) -> bool:
    return bool(_marks_at_forward.get(model.reducer) == backward_mark(model))


def reducer_phase(model: Any) -> str:
    """What decides which collectives the model's next step issues."""
    delayed = getattr(model, "_static_graph_delay_allreduce_enqueued", None)
    syncs = model.will_sync_module_buffers(), awaits_backward(model), model._join_config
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


Layout = list[list[int]]  # each bucket's parameters, by their indices


def renew_reducer(
    model: Any, reduced: dict[str, bool], builtin_hook: str, layout: Layout | None = None
) -> None:
    """A new reducer, as unpickling makes. Resetting the old would keep its bucket layout."""
    if "reducer" in vars(model):
        model._remove_autograd_hooks()
        model.require_forward_param_sync = True
        for _, state in model._comm_hooks:
            if _is_power_sgd(state):
                _restart_power_sgd(state)
    # Or what is frozen now would never sync again.
    with _trainable_only(model.module, reduced), _bucketed_as(layout):
        parameters, sparse = model._build_params_for_reducer()
        names = model._build_debug_param_to_name_mapping(parameters)
        model._ddp_init_helper(parameters, sparse, names, model.static_graph)
    model._has_rebuilt_buckets = False
    model._join_config = _JoinConfig.construct_disabled_join_config()  # torch never clears it
    if model.static_graph:
        model._static_graph_delay_allreduce_enqueued = False
        model.reducer._set_static_graph()
        model.logger._set_static_graph()
    hooks, model._comm_hooks = model._comm_hooks, []
    for hook, state in hooks:
        model.register_comm_hook(state, hook)
    for kind in dist.BuiltinCommHookType.__members__.values():
        if builtin_hook == str(kind):
            model._register_builtin_comm_hook(kind)


def _bucketed_as(layout: Layout | None) -> AbstractContextManager[None]:
    if not layout:
        return nullcontext()
    return patches.for_a_while(
        "torch.distributed:_compute_bucket_assignment_by_size",
        lambda _: lambda *_: (layout[::-1], [sys.maxsize] * len(layout)),
    )


def rebuilt_layout(model: Any, reduced: dict[str, bool]) -> Layout | None:
    """That of its next step, unless it is a new wrapper's. It decides in which order ranks sum."""
    ready = backward_mark(model)
    if (model.find_unused_parameters and not model.static_graph) or not any(ready):
        return None
    logged = model._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices")
    if model._has_rebuilt_buckets and logged:
        return [[*map(int, bucket.split())] for bucket in logged.split(",")]
    # In the first two steps it is not logged yet, and is worked out as the reducer does.
    with _trainable_only(model.module, reduced):
        parameters, sparse = model._build_params_for_reducer()
    order, size = sorted(range(len(ready)), key=ready.__getitem__), model.bucket_bytes_cap
    first = dist._DEFAULT_FIRST_BUCKET_BYTES if model.bucket_bytes_cap_default else size
    in_order = [parameters[at] for at in order]
    return dist._compute_bucket_assignment_by_size(in_order, [first, size], sparse, order)[0]


def state_without_reducer(model: Any) -> dict[str, Any]:
    state = {name: part for name, part in vars(model).items() if name not in ("reducer", "logger")}
    return state | {"device_ids": bool(model.device_ids) or None, "output_device": None}


def hook_states(model: Any) -> list[Any]:
    """Of the communication hooks anywhere in it, if those keep any."""
    wrappers = (one for one in model.modules() if isinstance(one, DistributedDataParallel))
    states = (state for one in wrappers for _, state in vars(one).get("_comm_hooks", ()))
    return [one for one in states if one is not None and not isinstance(one, dist.ProcessGroup)]


def uses_power_sgd(model: Any) -> bool:
    return any(_is_power_sgd(state) for _, state in model._comm_hooks)


def _is_power_sgd(state: Any) -> bool:
    hooks = sys.modules.get("torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook")
    return hooks is not None and isinstance(state, hooks.PowerSGDState)


def _restart_power_sgd(state: Any) -> None:
    # Its residuals lie as the old buckets did, and ranks may have counted different steps.
    state.iter = 0
    state.rng.seed(0)
    for by_bucket in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
        by_bucket.clear()


def reduced_names(model: Any) -> list[str]:
    # Of its parameters, in the order of the reducer's indices.
    names = {id(parameter): name for name, parameter in model.module.named_parameters()}
    return [names[id(parameter)] for parameter in model._build_params_for_reducer()[0]]


def may_differ_by_design(model: Any) -> bool:
    """Whether it is under join(), or has a communication hook, which may skip or thin the sync."""
    return bool(model._join_config.enable or model._comm_hooks)


def replicated_named(model: Any) -> list[tuple[str, Any]]:
    ignored = model.parameters_to_ignore
    return [(name, p) for name, p in model.module.named_parameters() if name not in ignored]


class _WithoutReducer(DistributedDataParallel):
    def _build_params_for_reducer(self) -> Any:
        raise StopIteration


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """With the defaults that torch gives to a model which an earlier torch has pickled."""
    blank: Any = object.__new__(_WithoutReducer)
    with suppress(StopIteration):
        blank.__setstate__(dict(state))
    return {name: one for name, one in vars(blank).items() if name != "process_group"} | state
