"""The NCCL path. These are skipped where there are too few GPUs."""

import os

import pytest
from harness import IMPORTS, Kernel

VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES")
FIRST = (VISIBLE or "0").split(",")[0]
MODEL = """
model = DDP(nn.Linear(4, 1).to(device), device_ids=[device.index])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def step():
    optimizer.zero_grad(); loss = model(torch.ones(4, device=device) * rank).sum()
    loss.backward(); loss.item(); optimizer.step()
def ones(dtype=torch.float32): return torch.ones(2, dtype=dtype, device=device)
side = dist.new_group(); step()
"""
EVENED = "%ddp copy model optimizer step ones --from 0 --to 1\n"


@pytest.mark.gpu(1)
def test_one_gpu_gives_one_nccl_rank():
    with Kernel(CUDA_VISIBLE_DEVICES=FIRST) as kernel:
        kernel.run(IMPORTS + MODEL)
        assert (
            kernel.run("print(world_size, dist.get_backend(), device)").stdout == "1 nccl cuda:0\n"
        )
        kernel.fail("step(); 1 / 0", "ZeroDivisionError")
        kernel.run(
            "dist.destroy_process_group(); dist.init_process_group('nccl', device_id=device); step(); dist.barrier()"
        )
        kernel.run("dist.init_process_group('gloo'); dist.all_reduce(torch.ones(1)); step()")


@pytest.mark.gpu(1)
def test_two_ranks_share_one_gpu_over_gloo():
    with Kernel(CUDA_VISIBLE_DEVICES=FIRST) as kernel:
        assert (
            "2 rank(s) for 1 GPU(s)"
            in kernel.fail("%ddp start -n 2 --backend nccl", "UsageError").traceback
        )
        assert "Using gloo" in kernel.run("%ddp start -n 2").stderr
        kernel.run(IMPORTS + "\ndist.init_process_group('nccl')" + MODEL)
        kernel.fail("1 / rank; step()", "ZeroDivisionError")
        kernel.run("step()")
        kernel.check_group()


@pytest.fixture(scope="module")
def nccl():
    with Kernel(2, CUDA_VISIBLE_DEVICES=VISIBLE, DDPKERNEL_BACKEND="nccl") as kernel:
        yield kernel


@pytest.mark.gpu(2)
@pytest.mark.parametrize(
    ("code", "ename"),
    [
        ("1 / rank; step()", "ZeroDivisionError"),
        ("1 / rank; dist.barrier()", "ZeroDivisionError"),
        ("if rank: dist.all_reduce(ones())", "CollectiveDeadlock"),
        (
            "if rank: t = ones(); dist.all_reduce(t); t.sum().item(); assert False",
            "CollectiveDeadlock",
        ),
        ("if rank: dist.recv(ones(), 0)", "CollectiveDeadlock"),
        ("if rank: dist.new_group()", "CollectiveDeadlock"),
        (
            "for g in (side, None)[:: 1 if rank else -1]: dist.all_reduce(ones(), group=g)",
            "CollectiveDeadlock",
        ),
        ("dist.all_reduce(ones(torch.int32 if rank else torch.float32))", "CollectiveMismatch"),
        ("if rank: os._exit(1)\nstep()", "RankDied"),
    ],
)
def test_nccl_recovers(nccl, code, ename):
    nccl.run(IMPORTS + MODEL)
    assert "AssertionError" not in nccl.fail(code, ename).traceback
    nccl.run(EVENED + IMPORTS + "\nstep(); step()")
    assert "[rank" not in nccl.run("print(model.module.weight.tolist())").stdout
    nccl.check_group()


@pytest.mark.gpu(2)
def test_nccl_messages_work_after_a_repair(nccl):
    nccl.run(IMPORTS + MODEL)
    nccl.fail("%%rank 0\ndist.barrier()", "CollectiveDeadlock")
    nccl.run(
        "got = ones() * 0; ops = [dist.P2POp(dist.isend, ones(), 1 - rank), dist.P2POp(dist.irecv, got, 1 - rank)]\n"
        "for work in dist.batch_isend_irecv(ops): work.wait()\n"
        "dist.recv(got, 0) if rank else dist.send(got, 1)\nassert got.sum() == 2"
    )
