"""Notebooks that launch their own processes, as they would in a plain kernel."""

import pytest
from harness import IMPORTS, Kernel

WORK = """
import torch.multiprocessing as mp, socket
torch.set_default_device('cpu')  # a forked child can't use the GPU
def work(index, size, port):
    assert not dist.is_initialized()
    os.environ.update(MASTER_ADDR='127.0.0.1', MASTER_PORT=str(port), GLOO_SOCKET_IFNAME='lo')
    dist.init_process_group('gloo', rank=index, world_size=size)
    total = torch.ones(1); dist.all_reduce(total)
    if index == 0: print(int(total), 'here' if os.getpid() == pid else 'child', flush=True)
    dist.destroy_process_group()
def free_port():
    with socket.create_server(('127.0.0.1', 0)) as server: return server.getsockname()[1]
ports = [free_port()]; dist.broadcast_object_list(ports); pid, port = os.getpid(), ports[0]
"""
ACCELERATE = """
from accelerate import Accelerator, notebook_launcher
def reduce(number):
    accelerator = Accelerator()
    total = accelerator.reduce(torch.tensor(number, device=accelerator.device), 'sum')
    print(int(total), accelerator.mixed_precision) if accelerator.is_main_process else None
"""
LIGHTNING = """
import lightning, logging; warnings.simplefilter('ignore'); logging.disable()
class Net(lightning.LightningModule):
    def __init__(self): super().__init__(); self.layer = nn.Linear(1, 1)
    def training_step(self, batch): return self.layer(batch).sum()
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
    def on_train_end(self): self.print(int(self.all_gather(torch.ones(1, device=self.device)).sum()), os.getpid() == pid, flush=True)
def fit(devices, strategy):
    trainer = lightning.Trainer(accelerator=device.type, devices=devices, strategy=strategy, max_steps=2, barebones=True)
    trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(12, 1)))
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(2, cwd=tmp_path_factory.mktemp("nb")) as running:
        running.run(IMPORTS + WORK + "os.environ['GLOO_SOCKET_IFNAME'] = 'lo,lo'")
        yield running


@pytest.mark.parametrize(
    "call", ["spawn(work, (2, port), 2)", "start_processes(work, (2, port), 2, False).join()"]
)
def test_spawn_runs_once_on_each_rank(kernel, call):
    assert kernel.run(f"mp.{call};").text == "[rank 0] 2 here\n"
    kernel.run("assert os.environ['MASTER_PORT'] != str(port)")
    kernel.check_group()


def test_a_failure_inside_is_repaired_and_a_lone_launch_is_a_deadlock(kernel):
    cell = kernel.fail(
        "def f(i): dist.init_process_group(); 1 / i; dist.barrier()\nmp.spawn(f, nprocs=2)",
        "ZeroDivisionError",
    )
    assert "[rank 1] was waiting for rank 0 in barrier" in cell.traceback
    kernel.fail("if rank == 0: mp.spawn(int, nprocs=2)", "CollectiveDeadlock")
    kernel.check_group()


def test_spawn_with_another_count_warns_and_does_not_hang(kernel):
    cell = kernel.run("mp.start_processes(work, (3, port), 3, start_method='fork')")
    assert cell.stdout == "3 child\n" and "`%ddp start -n 3`" in cell.stderr


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_on_one_rank_children_make_their_own_group(kernel, method):
    assert (
        kernel.run(
            f"%%rank 0\nmp.start_processes(work, (2, port), 2, start_method={method!r})"
        ).text
        == "2 child\n"
    )
    kernel.check_group()


@pytest.mark.gloo_only  # on a GPU they are spawned
def test_an_agents_children_begin_once_all_are_forked(kernel):
    """One that connects to the agent's store sooner can leave the next with libc's locks held."""
    cell = kernel.run("""%%rank 0
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
forks, slowly = [], True
os.register_at_fork(before=lambda: slowly and (time.sleep(0.2), forks.append(time.monotonic())))
config = LaunchConfig(1, 1, 3, rdzv_backend='static', rdzv_endpoint=f'127.0.0.1:{free_port()}', rdzv_configs={'rank': 0}, start_method='fork')
began = elastic_launch(config, lambda: time.monotonic())(); slowly = False
print(len(forks), min(began.values()) > max(forks))""")
    assert cell.stdout == "3 True\n"


def test_a_forked_child_that_uses_the_ranks_group_is_told(kernel):
    cell = kernel.run(
        "child = mp.get_context('fork').Process(target=dist.barrier); child.start(); child.join()"
    )
    assert "is a child of a rank" in cell.stderr


def test_notebook_launcher(kernel):
    kernel.run(ACCELERATE)
    for precision in ("bf16", "no"):
        cell = kernel.run(
            f"notebook_launcher(reduce, (1,), num_processes=2, mixed_precision={precision!r})"
        )
        assert cell.stdout == f"[rank 0] 2 {precision}\n"
    for count in (1, 3):
        refused = kernel.fail(
            f"notebook_launcher(reduce, (1,), num_processes={count})", "UsageError"
        )
        assert f"`%ddp start -n {count}`" in refused.traceback
    alone = "%%rank 0\nos.environ['ACCELERATE_USE_CPU'] = '1'; notebook_launcher(reduce, (1,), 3, use_port=str(port))"
    assert "3 no\n" in kernel.run(alone).stdout


def test_lightning(kernel):
    kernel.run(LIGHTNING)
    for strategy in ("ddp_notebook", "ddp_spawn"):
        assert kernel.run(f"fit(2, {strategy!r})").stdout == "[rank 0] 2 True\n"
    assert "`%ddp start -n 3`" in kernel.fail("fit(3, 'ddp_notebook')", "UsageError").traceback
    assert kernel.run("%%rank 0\nfit(3, 'ddp_notebook')").stdout == "3 False\n"
    kernel.check_group()


def test_ignite(kernel):
    kernel.run(
        "import ignite.distributed as idist\ndef total(local_rank): print(idist.all_reduce(1))"
    )
    assert kernel.run("idist.spawn('gloo', total, (), nproc_per_node=2)").stdout == "2\n"
    assert (
        "-n 3"
        in kernel.fail("idist.spawn('gloo', total, (), nproc_per_node=3)", "UsageError").traceback
    )


SHOW = "env | grep -E '^(RANK|MASTER_PORT|OMP_NUM_THREADS)=' | wc -l"


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        (f"!{SHOW}", "0"),
        (f"if True:\n    !{SHOW}", "[rank 0] 0"),
        ("%%bash\necho ${RANK-none} ${TORCH_NCCL_ASYNC_ERROR_HANDLING-none}", "none none"),
        ("%%bash\necho ${WORLD_SIZE} $GROUP_RANK", "2 0"),
        (f"%%rank 1\n!{SHOW}", "3"),
    ],
)
def test_a_shell_command_has_a_ranks_variables_only_on_chosen_ranks(kernel, code, shown):
    assert kernel.run(code).text.strip() == shown
    kernel.run("assert os.environ['RANK'] == str(rank)")
