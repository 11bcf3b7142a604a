"""All ranks take a step, or none does. And nothing that runs under torchrun is held for it."""

import re

import pytest
import stops
from harness import NEEDS_HSDP, until_exists
from training import SETUP

pytestmark = [pytest.mark.core, pytest.mark.nccl_core]

HSDP = """
from torch.distributed.fsdp import fully_shard
class Hsdp(training_runs.Run):
    def wrap(self, net):
        mesh = dist.device_mesh.init_device_mesh(device.type, (2, 2), mesh_dim_names=('r', 's'))
        for part in (*net, net): fully_shard(part, mesh=mesh)
        return net
training_runs.Hsdp = Hsdp
"""
LOOP = """
model = DDP(mlp()); optimizer = sgd(model)
def backward(): optimizer.zero_grad(); loss_of(model).backward()
backward(); optimizer.step()
"""


@pytest.mark.parametrize(
    "kind",
    [
        "Run",
        "Zero",
        "Fsdp2",
        "Fsdp1",
        "Scaled",
        "GPipe",
        pytest.param("Hsdp", marks=NEEDS_HSDP),
        "InterleavedFsdp2",
    ],
)
def test_an_error_between_backward_and_step_leaves_one_whole_step(four, kind):
    four.run(stops.SETUP + HSDP)
    trial = stops.Trial(four, kind, 4)
    # The pause is longer than the others would need for the step.
    late = "lambda: time.sleep(0.2) or fail()"
    cell = four.fail(f"%rank 3 once_at('before step', 2, {late})\nrun.train()", "ValueError")
    assert "[ranks 0-2] were waiting for rank 3 in optimizer.step" in cell.traceback
    assert "All ranks stopped after step 2" in cell.traceback and not stops.advice(cell)
    trial.check_and_go_on(2, cell)


@pytest.fixture
def kernel(two):
    two.run(SETUP + LOOP)
    return two


def test_quitting_a_debugger_before_the_step_leaves_it_untaken(kernel):
    cell = kernel.submit(
        "backward()\nif rank: time.sleep(0.3); breakpoint()\noptimizer.step()", allow_stdin=True
    )
    kernel.prompt()
    kernel.client.input("q")
    assert "different weights" not in kernel.finish(cell).traceback
    kernel.run("%ddp compare model --assert")


def test_the_gradients_are_still_there_for_a_step_in_the_next_cell(kernel):
    unapplied = "gradients that `optimizer` has not applied"
    assert unapplied not in kernel.fail("1 / rank", "ZeroDivisionError").traceback
    assert (
        unapplied
        in kernel.fail("backward(); 1 / rank; optimizer.step()", "ZeroDivisionError").traceback
    )
    assert unapplied not in kernel.fail("1 / rank", "ZeroDivisionError").traceback  # it is no news
    kernel.run("""optimizer.step(); twin = DDP(mlp()); its = sgd(twin)
for _ in range(2): its.zero_grad(); loss_of(twin).backward(); its.step()
assert_alike(model, twin)""")


def test_a_rank_that_dies_before_the_step_leaves_it_untaken(kernel):
    kernel.run("before = copy.deepcopy(model.module)")
    cell = kernel.fail(
        "backward(); model.module[0].bias.grad.sum().item()\nif rank: os._exit(1)\noptimizer.step()",
        "RankDied",
    )
    assert "from the live state, and loses no step" in cell.traceback
    kernel.run("%rank 0 assert all(map(torch.equal, model.parameters(), before.parameters()))")
    kernel.run("%ddp restart")


UNHELD = {
    "a rank skips some steps": """
for i in range(6):
    backward()
    if i % 3 != rank: optimizer.step()""",
    "only one rank steps, and tells the other": """
for _ in range(3):
    backward()
    if not rank: optimizer.step()
    for p in model.parameters(): dist.broadcast(p.data, 0)""",
    "only one rank steps, and sends a message": """
t = torch.ones(1)
for _ in range(50):
    backward()
    if not rank: optimizer.step()
    dist.recv(t, 0) if rank else dist.send(t, 1)""",
    "uneven batches under join": """
for epoch in range(2):
    with model.join():
        for _ in range(2 + 3 * (rank ^ epoch)): backward(); optimizer.step()""",
    "ZeRO under join": """
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
with Join([model, optimizer]):
    for _ in range(2 + rank): backward(); optimizer.step()""",
    "local steps while the other rank waits for a file": """
backward(); optimizer.step()
for _ in range(0 if rank else 5): loss_of(model.module).backward(); optimizer.step()
if not rank: open('stepped', 'w').close()
while not os.path.exists('stepped'): time.sleep(0.01)""",
    "an ensemble": """
own = mlp(); its = sgd(own); dist.barrier()
if not rank: train(own, its); open('trained', 'w').close()
while not os.path.exists('trained'): time.sleep(0.01)""",
    "one rank sits the cell out": "%%rank 1\noptimizer.step()",
    "an operation that is awaited after the step": """
side, t = dist.new_group(), torch.ones(1); dist.barrier(side); backward()
if rank: work = dist.all_reduce(t, group=side, async_op=True)
optimizer.step(); backward(); optimizer.step()
work.wait() if rank else dist.all_reduce(t, group=side)
assert t == 2""",
}


@pytest.mark.parametrize("name", UNHELD)
def test_what_runs_under_torchrun_runs_with_no_long_wait(kernel, name):
    cell = kernel.run(UNHELD[name])
    assert not any("has waited" in str(message["content"]) for message in cell.messages)
    kernel.check_group()


@pytest.mark.extended
def test_a_rank_that_skips_a_step_and_waits_for_a_file_is_given_up_on_once(kernel):
    cell = kernel.run(f"""
for i in range(3):
    backward()
    if not rank: optimizer.step(); open(f'step{{i}}', 'w').close()
    while not os.path.exists(f'step{{i}}'): time.sleep(0.01)
{until_exists("step2")}""")
    notes = " ".join(str(message["content"]) for message in cell.messages)
    assert re.search(r"\[rank 0\] has waited 2\d s for rank 1 in optimizer.step", notes)


def test_the_rule_holds_again_after_an_epoch_under_join(kernel):
    cell = kernel.fail(
        "with model.join():\n    for _ in range(1 + rank): backward(); optimizer.step()\n"
        "before = copy.deepcopy(model.module); backward(); time.sleep(0.2 * (1 - rank)); 1 / rank; optimizer.step()",
        "ZeroDivisionError",
    )
    assert "[rank 1] was waiting for rank 0 in optimizer.step" in cell.traceback
    kernel.run("assert all(map(torch.equal, model.parameters(), before.parameters()))")


def test_a_stray_collective_before_the_backward_spoils_no_replica(kernel):
    kernel.run("before = copy.deepcopy(model.module)")
    cell = kernel.attempt(
        "if rank == 0: dist.all_reduce(torch.ones(3))\nbackward(); optimizer.step()"
    )
    assert cell.ename == "CollectiveMismatch" and "spoiled" not in cell.traceback
    kernel.run("assert all(map(torch.equal, model.parameters(), before.parameters()))")
