# Run with: torchrun --nproc-per-node 2 exported.py

import datetime
import os

import torch
import torch.distributed as dist

_rank, _world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
rank, world_size = _rank, _world_size  # the code below may give these other meanings
local_rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
device = torch.device(f"cuda:{local_rank % gpus}" if gpus else "cpu")
if gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
_between_cells = dist.new_group(backend="gloo", timeout=datetime.timedelta(days=20))


def wait_for_all_ranks():
    """In the notebook, no rank starts a cell before all have finished the one before."""
    torch.distributed.barrier(_between_cells)


import torch
import torch.distributed as dist

total = torch.tensor(rank + 1)
dist.all_reduce(total)
wait_for_all_ranks()

if _rank == 0:
    print(total.item(), world_size)
wait_for_all_ranks()

torch.distributed.destroy_process_group()
