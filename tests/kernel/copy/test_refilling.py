"""`%ddp copy` on three ranks, one of which may have died."""

import re

import pytest
from harness import IMPORTS, Kernel


@pytest.fixture(scope="module")
def three():
    with Kernel(3) as kernel:
        yield kernel


@pytest.fixture
def kernel(three):
    three.run("%ddp restart\n" + IMPORTS + "\nkept = rank")
    return three


def test_copy_refills_a_fresh_rank_and_training_goes_on(kernel):
    kernel.run("""
class Net(nn.Linear):
    def forward(self, x): return super().forward(x) * (rank + 1)
net = Net(4, 1); model = DDP(net)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
def step():
    optimizer.zero_grad(); model(torch.randn(2, 4, device=device)).square().mean().backward(); optimizer.step(); schedule.step()
step(); step()
big, state = torch.arange(5_000_000), {'step': 2, 'weights': net.state_dict()}""")
    kernel.fail("if rank == 0: os._exit(1)\nstep()", "RankDied")
    assert (
        "Copy the two together"
        in kernel.fail("%ddp copy optimizer --from 1 --to 0", "UsageError").traceback
    )
    kernel.run("%ddp copy schedule, optimizer model net step big state --from 1 --to 0")
    cell = kernel.run(
        "before = net.weight.clone(); step(); step(); assert not torch.equal(before, net.weight)\n"
        "assert model.module is net and state['step'] == 2 and big.sum() == 4_999_999 * 2_500_000\n"
        "assert torch.equal(net(torch.zeros(4, device=device)), net.bias * (rank + 1))\n"
        "print(net.weight.tolist(), schedule.get_last_lr())"
    )
    assert "[rank" not in cell.stdout


@pytest.mark.parametrize(
    ("wrapped", "inside", "hook"),
    [
        ("{'m': DDP(Net())}", "held['m']", "register_comm_hook(None, fp16_compress_hook)"),
        (
            "nn.Sequential(DDP(Net()))",
            "held",
            "_register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)",
        ),
    ],
)
def test_a_copied_ddp_model_inside_another_value_gets_the_right_gradients(
    kernel, wrapped, inside, hook
):
    """The layers run out of order, so the survivors have reordered their buckets."""
    kernel.run(f"""
class Net(nn.Sequential):
    def __init__(self): super().__init__(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    def forward(self, x): return self[0](self[2](self[1](x)))
def step(): {inside}.zero_grad(); {inside}(torch.ones(2, device=device) * rank).sum().backward()
held = {wrapped}
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
next(m for m in {inside}.modules() if isinstance(m, DDP)).{hook}
step(); step()""")
    train = "step()\n%ddp compare held --grads --assert\nstep()\n%ddp compare held --grads --assert"
    kernel.run("%ddp copy held --from 0 --to 2\n" + train)
    kernel.fail("if rank == 1: os._exit(1)", "RankDied")
    kernel.run("%ddp copy held step --from 0 --to 1\n" + train)
    kernel.fail("1 / (rank - 1); step()", "ZeroDivisionError")
    kernel.run(train)


def test_copy_never_leaves_a_model_different_in_silence(three):
    three.run("""
from torch import nn
net = held = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.1 if rank == 2 else 0.5))
net.register_buffer('cache', torch.tensor(rank == 2), persistent=False)
other = nn.Sequential(nn.Linear(2, 2), nn.ReLU() if rank else nn.Tanh())""")
    cell = three.run("%ddp copy net other --from 0 --to all\nprint(other[1], net is held)")
    assert cell.stdout == "Tanh() True\n"
    assert re.fullmatch(
        r"\[rank 2\] UserWarning: .* rank 0's: net.cache, net.1.p\. .*\n", cell.stderr
    )


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("kep --from 0 --to 1", "Did you mean kept"),
        ("rank --from 0 --to 1", "belongs to each rank"),
        ("lock --from 0 --to 1", "`lock` can't be copied"),
        ("kept --from 0,1 --to 2", "one rank"),
        ("kept --form 0 --to 1", "Did you mean --from"),
        ("kept --to 1", "needs variables, a source"),
        ("a.b --from 0 --to 1", "not a variable's name"),
    ],
)
def test_copy_refuses_clearly(three, command, cause):
    three.run("import threading; kept, lock = rank, threading.Lock()")
    assert cause in three.fail(f"%ddp copy {command}", "UsageError").reply["evalue"]
    assert three.run("kept == rank").text == "True\n"
