"""Every private name of torch.distributed.pipelining that the kernel uses."""

import gc
import itertools
import sys
from collections.abc import Sequence
from traceback import walk_stack
from types import FrameType
from typing import Any

from ddpkernel.rank.compat import fsdp

_MODULE = "torch.distributed.pipelining.schedules"
# What a step fills, and empties only at its end.
_OF_A_SCHEDULE = (
    *("_internal_losses", "fwd_recv_ops", "bwd_recv_ops", "backward_counter"),
    *("unshard_ops", "unsharded_stages", "_deferred_stages", "_finalized_stages"),  # with FSDP2
)
_OF_A_STAGE = ("bwd_cache", "backward_state", "dw_runner")
_SHAPES = ("inputs_meta", "_outputs_meta")  # an older stage infers these only while it has none


def _base() -> Any:
    return getattr(sys.modules.get(_MODULE), "_PipelineSchedule", None)


def schedules() -> list[Any]:
    """All that are alive. Torch keeps no list of them, so this searches the heap."""
    base = _base()
    return [one for one in gc.get_objects() if issubclass(type(one), base)] if base else []


def schedules_on(passed: Sequence[FrameType]) -> list[Any]:
    frames = (f for f in passed if f.f_globals.get("__name__") == _MODULE)
    return [one for frame in frames if isinstance(one := frame.f_locals.get("self"), _base())]


def in_handshake(top: FrameType) -> bool:
    """Whether stages greet each other. Torch 2.9 does so with tensors that don't match."""
    if _MODULE not in sys.modules:
        return False
    names = [frame.f_code.co_name for frame, _ in walk_stack(top)]
    return any(
        inner == "_batch_p2p" and outer.startswith("_initialize_stage")
        for inner, outer in itertools.pairwise(names)
    )


def _stages(schedule: Any) -> list[Any]:
    return list(schedule._stages) if hasattr(schedule, "_stages") else [schedule._stage]


def modules_of(value: Any) -> list[Any]:
    """Those that it runs, if it is a schedule or a stage."""
    is_schedule = _base() is not None and issubclass(type(value), _base())
    return [s.submod for s in (_stages(value) if is_schedule else [value]) if hasattr(s, "submod")]


def stages_with_groups() -> list[tuple[Any, Any]]:
    """Each stage's module, and its pipeline's group. None stands for the default one."""
    return [(stage.submod, stage.group) for one in schedules() for stage in _stages(one)]


def describe(schedule: Any) -> str:
    return f"{type(schedule).__name__} {schedule._n_microbatches} {_stages(schedule)[0].num_stages}"


def _set_up_flags(schedule: Any) -> list[str]:
    return sorted(name for name in vars(schedule) if name.endswith("_initialized"))


def set_up(schedule: Any) -> str:
    """Whether it has agreed on shapes with its neighbours, as its first step does."""
    flags = [getattr(schedule, name) for name in _set_up_flags(schedule)]
    return repr([flags, *map(_known_shapes, _stages(schedule))])


def _known_shapes(stage: Any) -> list[bool]:
    return [vars(stage)[name] is not None for name in _SHAPES if name in vars(stage)]


def has_leftovers(schedule: Any) -> bool:
    held = (one.buffer is not None for stage in _stages(schedule) for one in _receives(stage))
    return bool(schedule._internal_losses) or any(held)


def _receives(stage: Any) -> list[Any]:
    """Those that have a buffer only during a step. An older stage keeps its buffers for good."""
    by_microbatch = (*stage.args_recv_info.values(), *stage.grad_recv_info.values())
    return [one for many in by_microbatch for one in many if hasattr(one, "take_buffer")]


def _reset_stage(stage: Any) -> None:
    if "_gradient_reduction_handle" in vars(stage):
        stage._gradient_reduction_handle = None  # clearing the stage would wait for it
    stage.clear_runtime_states()
    for receive in _receives(stage):
        receive.buffer = None
    if fsdp.is_sharded(stage.submod):
        fsdp.reset_stage(stage.submod)


def reset(schedule: Any, set_up_again: bool) -> None:
    for stage in _stages(schedule):
        _reset_stage(stage)
    owners = [(schedule, _OF_A_SCHEDULE), *((stage, _OF_A_STAGE) for stage in _stages(schedule))]
    for owner, names in owners:
        for name in (name for name in names if name in vars(owner)):
            getattr(owner, name).clear()
    if set_up_again or any(len(set(_known_shapes(stage))) > 1 for stage in _stages(schedule)):
        vars(schedule).update(dict.fromkeys(_set_up_flags(schedule), False))
        for stage in _stages(schedule):
            vars(stage).update({name: None for name in _SHAPES if name in vars(stage)})
