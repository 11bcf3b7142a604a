"""A small healthy run, for tests that make one mistake in it."""

SETUP = """
import copy, warnings, ddpkernel
torch.set_default_device('cpu')  # where samplers draw
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split
def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)).to(device)
def sgd(net, lr=0.1): return torch.optim.SGD(net.parameters(), lr=lr)
model = DDP(mlp()); opt = sgd(model); mesh = init_device_mesh(device.type, (world_size,))
data = TensorDataset(torch.randn(64, 8))
sampler = DistributedSampler(data); loader = DataLoader(data, 4, sampler=sampler)
def epoch(net, batches, between=lambda: None):
    for x, in batches:
        opt.zero_grad(); net(x.to(device)).square().mean().backward(); between(); opt.step()
"""


def training_warnings(cell):
    return [line for line in cell.stderr.splitlines() if "TrainingWarning" in line]
