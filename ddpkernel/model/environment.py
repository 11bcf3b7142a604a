"""The environment variables that ranks start with."""

from collections.abc import Mapping

from ddpkernel.model.placement import Seat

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


def host_environment(inherited: Mapping[str, str]) -> dict[str, str]:
    """What every rank on a host shares. Torch reads much of it on import."""
    environment = {
        name: value
        for name, value in inherited.items()
        if name not in _INHERITED and not name.startswith(("TORCHELASTIC_", "IPP_"))
    }
    environment.update(SURVIVAL, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if environment.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL":
        environment["TORCH_DISTRIBUTED_DEBUG"] = "INFO"  # DETAIL turns the watchdog back on
    environment.setdefault("TORCH_FR_BUFFER_SIZE", "0")  # ranks keep their own record
    environment.setdefault("PYDEVD_DISABLE_FILE_VALIDATION", "1")
    environment["PYDEVD_USE_FRAME_EVAL"] = "NO"  # torch.compile needs that hook
    return environment


def rank_environment(
    rank: int, world_size: int, seat: Seat, store_port: int, run_id: str
) -> dict[str, str]:
    """What torchrun would give this rank."""
    values = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "ROLE_RANK": rank,
        "GROUP_RANK": 0,
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": world_size,
        "ROLE_WORLD_SIZE": world_size,
        "GROUP_WORLD_SIZE": 1,
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": store_port,
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    if seat.visible is not None:
        values["CUDA_VISIBLE_DEVICES"] = seat.visible
    if seat.device == "cpu":
        # Without it, accelerate and transformers quietly train each rank alone.
        values["ACCELERATE_USE_CPU"] = "true"
    return {name: str(value) for name, value in values.items()}
