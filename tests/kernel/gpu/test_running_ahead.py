"""On NCCL a rank runs ahead of its GPU. The simulator makes each collective slow, so it always does."""

import pytest
import stops
from harness import IMPORTS, SIMULATED, Kernel

pytestmark = [
    pytest.mark.skipif(not SIMULATED, reason="needs the simulator"),
    pytest.mark.nccl_core,
]

SETUP = """
def build():
    torch.manual_seed(0); model = DDP(nn.Linear(4, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
x = torch.full((4,), rank + 1.0)
def train(model, opt, steps, after=lambda i: None):
    for i in range(steps): opt.zero_grad(); model(x).square().backward(); opt.step(); after(i)
def assert_as_after(steps):
    lag(0); twin, its = build(); train(twin, its, steps)
    assert all(map(torch.equal, model.parameters(), twin.parameters()))
def lag(seconds): os.putenv('SIM_NCCL_US', str(int(seconds * 1e6)))
model, opt = build(); train(model, opt, 2); torch.cuda.synchronize()
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Kernel(2, cwd=tmp_path_factory.mktemp("nb")) as running:
        yield running


@pytest.fixture
def kernel(shared, tmp_path):
    shared.run(f"%ddp restart --save-dir {tmp_path}\n{IMPORTS}{SETUP}")
    return shared


def test_the_cpu_keeps_its_lead_through_steps(kernel):
    # A statement's first step waits for the GPU once, to note what a resume will need. DDP's own
    # logging does so in its first ten.
    kernel.run("""second = torch.cuda.Event()
def after(i):
    if i == 10: lag(1)
    if i == 11: second.record()
    if i == 13: assert not second.query()
train(model, opt, 14, after); assert_as_after(16)""")


def test_slow_steps_that_are_queued_finish_before_an_abort(kernel):
    cell = kernel.fail(
        "train(model, opt, 20, lambda i: (i == 10 and lag(0.7), 1 / (rank or 13 - i)))",
        "ZeroDivisionError",
    )
    assert "All ranks stopped after step 16" in cell.traceback and "spoiled" not in cell.traceback
    kernel.run("assert_as_after(16)")


def test_a_stop_ends_at_a_whole_step(kernel):
    cell = kernel.submit("lag(0.01); train(model, opt, 10**9, lambda i: i == 3 and print('now'))")
    kernel.until(lambda: "now" in cell.text)
    kernel.interrupt()
    [step] = set(stops.claims(kernel.failed(cell, "KeyboardInterrupt"), 2).values())
    kernel.run(f"assert_as_after({step})")


def test_groups_in_different_orders_hold_the_step_although_the_counts_agree(kernel):
    kernel.run("a, b = dist.new_group(), dist.new_group(); dist.barrier(a); dist.barrier(b)")
    cell = kernel.fail(
        "for g in (a, b)[:: 1 if rank else -1]: dist.all_reduce(model.module.bias.grad, group=g)\nopt.step()",
        "CollectiveDeadlock",
    )
    assert "in a cycle" in cell.traceback and "spoiled" not in cell.traceback
    kernel.run("assert_as_after(2)")


DIES_AFTER_ARRIVING = "train(model, opt, 9, lambda i: rank and (os._exit(1) if i else lag(9)))"
SPOILED = "On rank 0, a step of `opt` was queued on the GPU behind a collective that never finished"


def test_a_step_behind_a_dead_peer_is_named_and_never_saved_or_offered(kernel):
    kernel.run("%ddp save good")
    cell = kernel.fail(DIES_AFTER_ARRIVING, "RankDied")
    assert SPOILED in cell.traceback and "Other variables on rank 0 are kept" in cell.traceback
    assert "from the save `good`, and loses 2 steps" in cell.traceback
    assert "unreduced gradients on rank 0" in kernel.fail("%ddp save", "SaveError").traceback
    kernel.run("%rank 0 opt = torch.optim.SGD(model.parameters(), 0.1)")
    assert "unreduced gradients on rank 0" in kernel.fail("%ddp save", "SaveError").traceback
    assert "Resumed at step 2, from `good`" in kernel.run("%ddp resume").text
    kernel.run("train(model, opt, 2); assert_as_after(4)\n%ddp save")


def test_a_spoiled_state_stays_so_until_another_is_loaded(kernel):
    kernel.run("import copy; mine = copy.deepcopy((model.module.state_dict(), opt.state_dict()))")
    kernel.fail(DIES_AFTER_ARRIVING, "RankDied")
    assert SPOILED in kernel.fail("%%rank 0\nopt.step(); 1 / 0", "ZeroDivisionError").traceback
    cell = kernel.fail(
        "%%rank 0\nmodel.module.load_state_dict(mine[0]); opt.load_state_dict(mine[1]); 1 / 0",
        "ZeroDivisionError",
    )
    assert "spoiled" not in cell.traceback


def test_an_update_by_hand_on_unreduced_gradients_is_named_and_mended_from_a_clean_rank(kernel):
    kernel.run("""def by_hand(model):
    model.zero_grad(); model(x).square().backward()
    for p in model.parameters(): p.data -= 0.1 * p.grad""")
    cell = kernel.fail("by_hand(model); 1 / (1 - rank); by_hand(model)", "ZeroDivisionError")
    assert "On rank 0, all_reduce" in cell.traceback and "don't trust" in cell.traceback
    kernel.run(stops.advice(cell))
    kernel.run("""twin, its = build(); train(twin, its, 2); by_hand(twin)
assert all(map(torch.equal, model.parameters(), twin.parameters()))""")


def test_lines_that_ran_past_a_stuck_collective_are_not_replayed(kernel):
    kernel.fail("if rank: dist.all_reduce(x.clone())\nlater = 1", "CollectiveDeadlock")
    kernel.run("%ddp resume")
    kernel.run("assert_as_after(2)")


def test_with_a_peer_on_another_host_a_step_waits_for_the_gpu_and_is_never_spoiled(kernel):
    kernel.run("get_ipython().kernel._parts.gate._board.has_all = lambda ranks: False")
    cell = kernel.fail(
        "train(model, opt, 9, lambda i: rank and i == 1 and os._exit(1))", "RankDied"
    )
    assert "from the live state, and loses no step" in cell.traceback
    kernel.run("%ddp resume")
    kernel.run("assert_as_after(4)")
