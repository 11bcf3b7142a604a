"""Lets NCCL run several ranks on one card, by telling it that each is on a host of its own."""

import sys

if sys.orig_argv[1:4] == ["-m", "ddpkernel", "kernel"]:
    from ddpkernel.protocol import environment, placement

    count_gpus, rank_environments = placement.count_gpus, environment.rank_environments
    placement.count_gpus = lambda inventory: count_gpus(inventory) and placement.MAX_RANKS_PER_HOST
    environment.rank_environments = lambda *args: (
        {**one, "NCCL_HOSTID": f"rank{one['RANK']}"} for one in rank_environments(*args)
    )
