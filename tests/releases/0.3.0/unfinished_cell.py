import os

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler


def main():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    model = nn.parallel.DistributedDataParallel(net)
    opt = torch.optim.Adam(model.parameters(), lr=0.1)
    rows = torch.randn(16, 3)
    loader, losses = DataLoader(rows, 2, sampler=DistributedSampler(rows)), []
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        for x in loader:
            if len(losses) == 6 and os.path.exists("accident"):
                raise ValueError("an accident")
            opt.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            opt.step()
            losses.append(loss.item())
    if torch.distributed.get_rank() == 0:
        print(losses)


main()
