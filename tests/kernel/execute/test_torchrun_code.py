import pytest

TRAIN = """
def step(model):
    model.zero_grad()
    model(torch.full((2,), rank + 1.0)).sum().backward()
    return model.module.weight.grad[0, 0].item()
"""


def test_the_environment_is_torchruns(two):
    two.run(
        "env = os.environ\n"
        "assert env['RANK'] == env['LOCAL_RANK'] == env['ROLE_RANK'] == str(rank)\n"
        "assert env['WORLD_SIZE'] == env['LOCAL_WORLD_SIZE'] == '2' and env['GROUP_RANK'] == '0'\n"
        "assert env['OMP_NUM_THREADS'] == '1' and torch.get_num_threads() == 1\n"
        "assert dist.is_torchelastic_launched()\n"
        "store = dist.TCPStore(env['MASTER_ADDR'], int(env['MASTER_PORT']))\n"
        "store.set(f'from {rank}', 'hi'); assert store.get(f'from {1 - rank}') == b'hi'\n"
        "assert next(dist.rendezvous('env://'))[1:] == (rank, 2)"
    )


@pytest.mark.parametrize(
    "setup",
    [
        "dist.init_process_group()",
        "dist.init_process_group('gloo', rank=rank, world_size=world_size)",
        "dist.destroy_process_group(); assert not dist.is_initialized(); dist.init_process_group('gloo')",
        "dist.destroy_process_group()",
        "%%rank 0\ndist.destroy_process_group()",
        pytest.param(
            "dist.init_process_group('cpu:gloo', init_method='tcp://127.0.0.1:1')",
            marks=pytest.mark.gloo_only,
        ),
    ],
)
def test_models_work_after_a_set_up_cell_is_run_again(two, setup):
    two.run(
        TRAIN
        + "whole, part = DDP(nn.Linear(2, 1)), DDP(nn.Linear(2, 1), process_group=dist.new_group())"
    )
    for _ in range(2):
        assert two.run(setup).outputs == []
        assert two.run("step(whole), step(part)").text == "(1.5, 1.5)\n"
        two.check_group()
    two.run("dist.destroy_process_group()")


def test_a_function_that_picks_its_own_port(two):
    code = """
def main(rank, world_size):
    os.environ['MASTER_ADDR'], os.environ['MASTER_PORT'] = '127.0.0.1', str(port[0])
    dist.init_process_group('gloo', rank=rank, world_size=world_size)
    total = torch.ones(1); dist.all_reduce(total); print(total.item())
    dist.destroy_process_group()
from ddpkernel.ports import Reservations
reservations = Reservations(); port = [reservations.hold('0.0.0.0')]
dist.broadcast_object_list(port); before = dict(os.environ)
main(rank, world_size)
"""
    assert two.run(code).stdout == "2.0\n"
    children = "%%rank 0\ntorch.multiprocessing.start_processes(main, (3,), 3, start_method='fork')"
    assert two.run(children).stdout == "3.0\n" * 3
    two.run("os.environ.update(before); reservations.close()")
    two.check_group()


def test_destroying_frees_the_subgroups_that_nothing_holds(two):
    script = "g = dist.new_group(); dist.barrier(g); del g; dist.destroy_process_group()"
    count = "import psutil; psutil.Process().num_fds()"
    two.run(script)
    before = two.run(count).text
    for _ in range(3):
        two.run(script)
    assert two.run(count).text == before


@pytest.mark.gloo_only
def test_asking_for_nccl_where_it_cannot_run_says_so(two):
    cell = two.run("dist.init_process_group('nccl'); dist.barrier(dist.new_group(backend='nccl'))")
    assert cell.stderr.count("UserWarning: Using gloo instead of nccl") == 1


def test_another_world_size_is_refused(two):
    cell = two.fail("dist.init_process_group('gloo', rank=0, world_size=1)", "UsageError")
    assert "rank 0 of 2" in cell.reply["evalue"]


def test_a_short_timeout_aborts_nothing(two):
    two.run(
        "from datetime import timedelta\ng = dist.new_group(timeout=timedelta(seconds=0.1))\n"
        "time.sleep(rank / 2); dist.barrier(g)"
    )


def test_torch_compile_does_not_trace_the_kernel(two):
    code = """
from torch._dynamo.utils import counters
@torch.compile(backend='eager')
def f(x):
    x = x + 1
    dist.all_reduce(x, async_op=True).wait(); print('in')
    dist.all_reduce(x)
    return x * 2
print(f(torch.zeros(1)).item(), any('ddpkernel/rank' in reason for reason in counters['graph_break']))
"""
    assert two.run(code).stdout == "in\n8.0 False\n"
