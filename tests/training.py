"""Cells that train small models. A twin that nothing happened to is the reference."""

SETUP = """
import copy
def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
def sgd(model): return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
def loss_of(model, shift=0): return model(torch.ones(4) * (rank + 1) + shift).square().sum()
def train(model, optimizer):
    for _ in range(3): optimizer.zero_grad(); loss_of(model).backward(); optimizer.step()
def assert_alike(one, other):
    for a, b in zip(one.parameters(), other.parameters(), strict=True):
        torch.testing.assert_close((a, a.grad), (b, b.grad), rtol=0, atol=0)
model, other, twin = (DDP(mlp(), find_unused_parameters=True) for _ in range(3))
"""
