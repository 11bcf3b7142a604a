"""The environment variables that ranks start with."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

from ddpkernel.protocol.hosts import Hello
from ddpkernel.protocol.network import Route
from ddpkernel.protocol.placement import Placement

# Left by whatever launched Jupyter. They describe some other job.
_INHERITED = (
    "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE",
    "NODE_RANK", "ROLE_RANK", "ROLE_NAME", "ROLE_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT",
)  # fmt: skip

# NCCL's watchdog ends a rank that waits too long, and all its variables with it.
SURVIVAL = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "604800",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
    "TORCH_DIST_INIT_BARRIER": "0",
    "TORCH_DIST_USE_NCCL2": "0",
}
INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
# Those that change what torch does. CUDA_VISIBLE_DEVICES is each machine's own.
_CARRIED = ("GLOO_*", "NCCL_*", "PYTORCH_*", "TORCH_*", "OMP_NUM_THREADS", "PYTHONPATH")


# Read once: as torch is imported, or as it starts the GPU or the default group.
_READ_AT_START = re.compile(
    r"(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_(DEVICE_ORDER|DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING)"
    r"|CUDA_MODULE_LOADING|PYTORCH_(CUDA_|HIP_)?ALLOC_CONF|PYTORCH_NO_CUDA_MEMORY_CACHING"
    # Importing scikit-learn sets these two, for its own OpenMP.
    r"|KMP_(?!DUPLICATE_LIB_OK|INIT_AT_FORK)\w+"
    r"|(NCCL|TORCH_NCCL|GLOO|OMP|TORCH_FR)_\w+|(MKL|OPENBLAS)_NUM_THREADS|ATEN_CPU_CAPABILITY"
    r"|TORCH_(LOGS\w*|DISTRIBUTED_DEBUG|CPP_LOG_LEVEL|SHOW_CPP_STACKTRACES)"
    r"|NVIDIA_TF32_OVERRIDE|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE|LD_LIBRARY_PATH"
)
ADDED = "_DDPKERNEL_ADDED"  # lists the variables that the kernel has set for its ranks

Changes = dict[str, str | None]  # None removes one


def is_read_at_start(name: str) -> bool:
    return name not in SURVIVAL and _READ_AT_START.fullmatch(name) is not None


def changed(environment: Mapping[str, str], changes: Changes) -> dict[str, str]:
    return {name: value for name, value in {**environment, **changes}.items() if value is not None}


def carried_over(environment: Mapping[str, str], chosen: Iterable[str]) -> dict[str, str]:
    """What goes to other hosts."""
    return chosen_from(environment, (*_CARRIED, *chosen))


def chosen_from(environment: Mapping[str, str], choices: Iterable[str]) -> dict[str, str]:
    """A choice is NAME, PREFIX* or NAME=value."""
    carried = {}
    for choice in choices:
        pattern, equals, value = choice.partition("=")
        matches = {name: v for name, v in environment.items() if fnmatchcase(name, pattern)}
        carried.update({pattern: value} if equals else matches)
    return carried


def host_environment(inherited: Mapping[str, str]) -> dict[str, str]:
    """What every rank on a host shares. Torch reads much of it on import."""
    environment = {
        name: value
        for name, value in inherited.items()
        if name not in _INHERITED and not name.startswith(("TORCHELASTIC_", "IPP_"))
    }
    environment.update(SURVIVAL)
    if environment.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL":
        environment["TORCH_DISTRIBUTED_DEBUG"] = "INFO"  # DETAIL turns the watchdog back on
    environment.setdefault("TORCH_FR_BUFFER_SIZE", "0")  # ranks keep their own record
    # Or NCCL would connect each algorithm on first use, in a wait that can't be aborted.
    environment.setdefault("NCCL_RUNTIME_CONNECT", "0")
    # NVIDIA's own library for restarting in a process requires this of a group that it aborts.
    environment.setdefault("NCCL_NVLS_ENABLE", "0")
    environment.setdefault("PYDEVD_DISABLE_FILE_VALIDATION", "1")
    environment["PYDEVD_USE_FRAME_EVAL"] = "NO"  # torch.compile needs that hook
    added = {*inherited.get(ADDED, "").split(), *(environment.keys() - inherited.keys())}
    return {**environment, ADDED: " ".join(sorted(added))}


def interface_environment(route: Route, hello: Hello, chosen: Collection[str]) -> dict[str, str]:
    """Those that the user has `chosen` are left alone, and so is NCCL where it can choose well."""
    names = [name for name in hello.interfaces.values() if not name.startswith(("lo", "docker"))]
    nccl_knows = len(set(names)) == 1 or any(name.startswith("ib") for name in names)
    wanted = {"GLOO_SOCKET_IFNAME": route.interface}
    if route == Route() or not nccl_knows:
        wanted["NCCL_SOCKET_IFNAME"] = f"={route.interface}"  # a bare name is a prefix
    return {name: value for name, value in wanted.items() if name not in {*hello.preset, *chosen}}


def rank_environments(
    placement: Placement, master: tuple[str, int], run_id: str, slurm: bool
) -> Iterator[dict[str, str]]:
    """What torchrun would give each rank."""
    size, counts = len(placement.rank_slots), placement.counts
    for rank, slot in enumerate(placement.rank_slots):
        local_rank = rank - sum(count for host, count in counts.items() if host < slot.host)
        values = {
            "RANK": rank,
            "LOCAL_RANK": local_rank,
            "ROLE_RANK": rank,
            "GROUP_RANK": list(counts).index(slot.host),
            "WORLD_SIZE": size,
            "LOCAL_WORLD_SIZE": counts[slot.host],
            "ROLE_WORLD_SIZE": size,
            "GROUP_WORLD_SIZE": len(counts),
            "ROLE_NAME": "default",
            "MASTER_ADDR": master[0],
            "MASTER_PORT": master[1],
            "TORCHELASTIC_RUN_ID": run_id,
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
        }
        if slurm:  # Slurm's own describe the agent, and scripts take them for the rank
            values.update(SLURM_PROCID=rank, SLURM_LOCALID=local_rank, SLURM_NTASKS=size)
        if slot.visible is not None:
            values["CUDA_VISIBLE_DEVICES"] = slot.visible
        if slot.device == "cpu":
            # Without it, accelerate and transformers quietly train each rank alone.
            values["ACCELERATE_USE_CPU"] = "true"
        yield {name: str(value) for name, value in values.items()}
