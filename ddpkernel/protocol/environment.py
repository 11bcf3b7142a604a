"""The environment variables that ranks start with."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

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


def carried_over(environment: Mapping[str, str], chosen: Iterable[str]) -> dict[str, str]:
    """What goes to other hosts. A choice is NAME, PREFIX* or NAME=value."""
    carried = {}
    for choice in (*_CARRIED, *chosen):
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
    environment.setdefault("PYDEVD_DISABLE_FILE_VALIDATION", "1")
    environment["PYDEVD_USE_FRAME_EVAL"] = "NO"  # torch.compile needs that hook
    return environment


def interface_environment(route: Route, preset: Collection[str]) -> dict[str, str]:
    names = (route.interface, f"={route.interface}")  # to NCCL, a bare name is a prefix
    pairs = zip(INTERFACE_VARIABLES, names, strict=True)
    return {variable: name for variable, name in pairs if variable not in preset}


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
