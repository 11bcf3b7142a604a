"""What is particular to NCCL and CUDA. All of it needs just one card."""

import pytest
import stops
from harness import FIRST_GPU, IMPORTS, ON_GPUS, ON_ONE_GPU, Kernel

pytestmark = pytest.mark.gpu

AS_INSTALLED = dict.fromkeys([*ON_ONE_GPU, "DDPKERNEL_RANKS"]) | {"CUDA_VISIBLE_DEVICES": FIRST_GPU}
MODEL = """
model = DDP(nn.Linear(4, 1).to(device), device_ids=[device.index])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def step():
    optimizer.zero_grad(); loss = model(torch.ones(4, device=device) * rank).sum()
    loss.backward(); loss.item(); optimizer.step()
def ones(size=2, dtype=torch.float32): return torch.ones(size, dtype=dtype, device=device)
side = dist.new_group(); step()
"""


def test_one_gpu_gives_one_nccl_rank():
    with Kernel(**AS_INSTALLED) as kernel:
        kernel.run(IMPORTS + MODEL)
        assert (
            kernel.run("print(world_size, dist.get_backend(), device)").stdout == "1 nccl cuda:0\n"
        )
        kernel.fail("step(); 1 / 0", "ZeroDivisionError")
        kernel.run(
            "dist.destroy_process_group(); dist.init_process_group('nccl', device_id=device); step(); dist.barrier()"
        )
        kernel.run(
            "dist.init_process_group('gloo'); dist.all_reduce(torch.ones(1, device='cpu')); step()"
        )


def test_two_ranks_share_one_gpu_over_gloo():
    with Kernel(**AS_INSTALLED) as kernel:
        refused = kernel.fail("%ddp start -n 2 --backend nccl", "UsageError")
        assert "2 rank(s) for 1 GPU(s)" in refused.traceback
        assert "Using gloo" in kernel.run("%ddp start -n 2").stderr
        kernel.run(IMPORTS + "\ndist.init_process_group('nccl')" + MODEL)
        kernel.fail("1 / rank; step()", "ZeroDivisionError")
        kernel.run("step()")
        kernel.check_group()


@pytest.fixture(scope="module")
def kernel():
    with Kernel(2, **ON_GPUS) as running:
        yield running


@pytest.fixture
def nccl(kernel):
    kernel.run(f"%ddp restart\n{IMPORTS}{MODEL}assert dist.get_backend() == 'nccl'")
    return kernel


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
        ("dist.all_reduce(ones(2, torch.int32 if rank else torch.float32))", "CollectiveMismatch"),
        (
            "dist.recv(ones(), 0, tag=2) if rank else dist.send(ones(), 1, tag=1)",
            "CollectiveMismatch",
        ),
        (
            "dist.recv(ones(), 0) if rank else dist.batch_isend_irecv([dist.P2POp(dist.isend, ones(), 1)])",
            "CollectiveMismatch",
        ),
        ("dist.all_reduce(ones(400_000 if rank else 4))", "CollectiveMismatch"),
        # NCCL connects each of these on its first use.
        ("1 / rank; dist.all_reduce(ones(1 << 24))", "ZeroDivisionError"),
        ("1 / rank; dist.broadcast(ones(), 0)", "ZeroDivisionError"),
        ("1 / rank; dist.all_gather_into_tensor(ones(4), ones())", "ZeroDivisionError"),
        ("1 / rank; dist.all_to_all_single(ones(), ones())", "ZeroDivisionError"),
        ("if rank: torch.empty(1 << 42, device=device)\nstep()", "OutOfMemoryError"),
    ],
)
def test_nccl_recovers(nccl, code, ename):
    traceback = nccl.fail(code, ename).traceback
    assert "AssertionError" not in traceback and traceback.endswith("Variables are kept.")
    nccl.run("step(); step()\n%ddp compare model --assert")
    nccl.check_group()


def test_a_survivor_keeps_its_weights_through_a_death(nccl):
    nccl.run("before = model.module.weight.clone()")
    nccl.fail("if rank: os._exit(1)\nstep()", "RankDied")
    nccl.run(f"%rank 0 assert torch.equal(before, model.module.weight)\n{IMPORTS}")
    nccl.check_group()


@pytest.mark.parametrize("kind", ["Run", "Fsdp2", "Fsdp1", "HandWritten", "Scaled"])
def test_queued_optimizer_kernels_never_apply_unreduced_gradients(nccl, kind):
    assert len(stops.disturb(nccl, kind, 2, 8)) == 4


def test_repairs_leak_no_gpu_memory(nccl):
    def used():
        for _ in range(5):
            nccl.fail("1 / rank; step()", "ZeroDivisionError")
        return int(nccl.run("%%rank 0\nfree, total = torch.cuda.mem_get_info(); total - free").text)

    assert -used() + used() < 200e6


def test_messages_work_after_a_repair(nccl):
    nccl.fail("%%rank 0\ndist.barrier()", "CollectiveDeadlock")
    nccl.run(
        "got = ones() * 0; ops = [dist.P2POp(dist.isend, ones(), 1 - rank), dist.P2POp(dist.irecv, got, 1 - rank)]\n"
        "for work in dist.batch_isend_irecv(ops): work.wait()\n"
        "dist.recv(got, 0) if rank else dist.send(got, 1)\nassert got.sum() == 2"
    )


def test_a_batch_that_is_a_subgroups_first_call_needs_all_its_members(nccl):
    batch = "dist.batch_isend_irecv([dist.P2POp(dist.irecv if rank else dist.isend, t, 1 - rank, side)])[0].wait()"
    cell = nccl.fail(f"t = ones() * (1 - rank)\nif rank: {batch}", "CollectiveDeadlock")
    assert "rank 1 waits in its group's first call for rank 0" in cell.traceback
    nccl.run(f"{batch}; assert t.sum() == 2")
