"""Has the zygote import what every new rank of a test would, so that restarts take no time."""

import sys

if "ddpkernel.rank.zygote" in " ".join(sys.orig_argv):
    import torch._dynamo
    import torch.distributed.checkpoint.state_dict
    import torch.distributed.fsdp
    import torch.distributed.pipelining  # noqa: F401
