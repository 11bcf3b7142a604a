import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

torch.manual_seed(0)
replicated = nn.parallel.DistributedDataParallel(nn.Linear(3, 4))
sharded = fully_shard(nn.Linear(4, 2))
opts = [torch.optim.Adam(model.parameters(), lr=0.1) for model in (replicated, sharded)]
scheduler = torch.optim.lr_scheduler.StepLR(opts[0], 2, 0.5)
torch.manual_seed(torch.distributed.get_rank())
losses = []


def train(steps):
    while len(losses) < steps:
        loss = sharded(replicated(torch.randn(2, 3))).square().mean()
        loss.backward()
        for opt in opts:
            opt.step()
            opt.zero_grad()
        scheduler.step()
        losses.append(loss.item())


train(3)
