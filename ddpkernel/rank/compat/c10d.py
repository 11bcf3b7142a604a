"""The private names of torch.distributed and the dispatcher. Importing it checks for them."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ddpkernel.rank import frames, patches

F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C
c10d: Any = getattr(dist, "distributed_c10d", None)

# See collectives/gloo_average.py. No probe can show that without a second rank.
GLOO_LACKS_AVERAGE = str(torch.__version__).startswith(("2.7.", "2.8."))
# A backend's communicators, and one abort can wait for ever on a kernel of the next.
ABORTS_ONE_BY_ONE = str(torch.__version__).startswith("2.7.")

_NEEDED = {
    "distributed.distributed_c10d._update_default_pg": "init_process_group can't be repeated",
    "distributed.distributed_c10d._world.pg_map": "process groups can't be rebuilt",
    "distributed.distributed_c10d._register_process_group": "process groups can't be rebuilt",
    "distributed.distributed_c10d._unregister_process_group": "process groups can't be rebuilt",
    "distributed.ProcessGroup.unbox": "collectives can't be recorded",
    "distributed.Work.unbox": "collectives can't be recorded",
    "_C._dispatch_keyset_full_after": "collectives can't be recorded",
    "_C._dynamo.eval_frame.set_code_exec_strategy": "torch.compile would trace the kernel",
}


def _check() -> None:
    if not dist.is_available():
        raise ImportError(f"torch {torch.__version__} was built without torch.distributed.")
    for path, loss in _NEEDED.items():
        found: Any = torch
        for name in path.split("."):
            found = getattr(found, name, None)
        if found is None:
            raise ImportError(
                f"torch {torch.__version__} has no torch.{path}, so {loss}. "
                "Install a version of torch that this ddpkernel supports."
            )


_check()


def untraced(function: F) -> F:
    """Keeps torch.compile out of the function and all that it calls, without importing dynamo."""
    dynamo = _C._dynamo.eval_frame
    skip = dynamo._FrameAction.SKIP
    dynamo.set_code_exec_strategy(function.__code__, dynamo._FrameExecStrategy(skip, skip))
    return function


def not_inlined(function: F) -> F:
    """Keeps torch.compile out of the function itself. What it calls is still compiled."""
    dynamo = _C._dynamo.eval_frame
    strategy = dynamo._FrameExecStrategy(dynamo._FrameAction.SKIP, dynamo._FrameAction.DEFAULT)
    dynamo.set_code_exec_strategy(function.__code__, strategy)
    vars(function)["_torchdynamo_disable"] = True
    return function


def native_library() -> ctypes.CDLL:
    """Finds the symbols of torch's C++, of gloo, and of the C++ runtime."""
    return ctypes.CDLL(_C.__file__, mode=os.RTLD_NOLOAD)


# Collectives

BELOW_INTERCEPT = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
unbox_group = dist.ProcessGroup.unbox
unbox_work = dist.Work.unbox


def operator(name: str) -> tuple[list[str], Callable[..., Any]] | None:
    """A c10d operator's argument names, and a function that runs it below a key set."""
    packet = getattr(torch.ops.c10d, name, None)
    if packet is None:
        return None
    names = [argument.name for argument in packet.default._schema.arguments]
    return names, packet.default._handle.redispatch_boxed


_get_backend = dist.ProcessGroup._get_backend  # before it is patched


def backend_name(group: Any, device: torch.device) -> str:
    return str(_get_backend(group, device).name())


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


_OF_DDP = ("/torch/nn/parallel/distributed.py", "/torch/distributed/utils.py")


def waits_only_for_collectives(frame: FrameType, in_backward: bool) -> bool:
    """Whether native code that this frame calls can be asleep for nothing but a collective."""
    file, function = frame.f_code.co_filename, frame.f_code.co_name
    if file.endswith("/torch/_ops.py"):
        return "wait_tensor" in str(frame.f_locals.get("self"))
    if function == "_engine_run_backward":
        return in_backward
    return file.endswith(_OF_DDP)


def awaits_in_cpp(caller: FrameType | None) -> bool:
    """Whether the operation that this frame issues is DDP's own, or a functional collective."""
    return caller is not None and caller.f_code.co_filename.endswith(("/torch/_ops.py", *_OF_DDP))


def caller_will_wait(frame: FrameType | None) -> bool:
    """Whether the operation being issued comes from a call such as recv, and not irecv."""
    calls = []
    for one in frames.walk(frame):
        if one.f_globals is vars(c10d):
            calls.append(one)
        elif one.f_code.co_filename in frames.cell_files:
            break
    names = {call.f_code.co_name for call in calls}
    synchronous = any(call.f_locals.get("async_op") is False for call in calls)
    return synchronous or not names.isdisjoint(["send", "recv"])


def source_of(work: Any) -> int:
    return int(work._source_rank())


# Process groups

create_group = c10d._new_process_group_helper
# Methods that reach a group's backend without passing the dispatcher.
BACKEND_METHODS = (
    "_get_backend",
    "_get_sequence_number_for_group",
    "_start_coalescing",
    "_end_coalescing",
    "abort",
    "set_timeout",
    "shutdown",
)
_TABLES = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag")


def default_group() -> Any:
    return c10d._world.default_pg


def set_default_group(group: Any) -> None:
    c10d._update_default_pg(group)


def groups_named() -> int:
    return int(c10d._world.group_count)


def set_groups_named(count: int) -> None:
    c10d._world.group_count = count


def drop_open_batches() -> None:
    c10d._world.pg_coalesce_state.clear()


def finished_work() -> Any:
    """As an operator returns it."""
    future: Any = torch.futures.Future()
    future.set_result([])
    return _C._distributed_c10d._create_work_from_future(future).boxed()


def close_batch(group: Any, device: torch.device) -> None:
    group._end_coalescing(device)


def nccl_backends_of(group: Any) -> list[Any]:
    backends = (group._get_backend(device) for device in group._device_types)
    return [backend for backend in backends if is_nccl(backend.name())]


_allreduce = _C._distributed_c10d.Backend.allreduce  # before the intercept wraps it


def warm_up(backend: Any, device: torch.device) -> None:
    """On a stream of its own, since the cell's may be held up, or be capturing a graph."""
    with torch.cuda.stream(torch.cuda.Stream(device, priority=-1)):
        _allreduce(backend, [torch.zeros(1, device=device)]).wait()


def is_nccl(backend_name: str) -> bool:
    return backend_name.startswith("nccl")  # "nccl2", from torch 2.15


def hide_bound_devices() -> None:
    """Makes every group look unbound, although NCCL binds it unasked from torch 2.15."""
    patches.wrap(
        "torch.distributed:ProcessGroup.bound_device_id",
        lambda real: property(lambda _: None, real.fset),
    )


def unlist(group: Any) -> dict[str, Any]:
    """Takes a group out of torch's tables without shutting it down. Returns its rows."""
    world = c10d._world
    rows = {name: getattr(world, name).pop(group, None) for name in _TABLES}
    world.pg_coalesce_state.pop(group, None)
    rows["tags"] = [tag for tag, groups in world.tags_to_pg.items() if group in groups]
    for tag in rows["tags"]:
        world.tags_to_pg[tag].remove(group)
        if not world.tags_to_pg[tag]:
            del world.tags_to_pg[tag]
    c10d._unregister_process_group(group.group_name)
    return rows


def unlist_name(name: str) -> None:
    for group, its_name in list(c10d._world.pg_names.items()):
        if its_name == name:
            unlist(group)


def relist(group: Any, rows: dict[str, Any]) -> None:
    world = c10d._world
    for name in _TABLES:
        if rows[name] is not None:
            getattr(world, name)[group] = rows[name]
    for tag in rows["tags"]:
        world.tags_to_pg.setdefault(tag, []).append(group)
    c10d._register_process_group(group.group_name, group)


@contextmanager
def set_aside(group: Any) -> Iterator[dict[str, Any]]:
    """Frees the group's name for a while. Changes to the rows are kept."""
    rows = unlist(group)
    try:
        yield rows
    finally:
        relist(group, rows)


def unlist_all() -> list[Any]:
    groups = list(c10d._world.pg_map)
    for group in groups:
        unlist(group)
    set_default_group(None)
    set_groups_named(0)
    return groups


# Tensors


def local_part(tensor: Any) -> torch.Tensor:
    """A DTensor's shard, without communicating, or the tensor itself."""
    part: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return part
