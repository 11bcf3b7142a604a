"""What a repair leaves of training."""

import pytest
from stops import advice
from training import SETUP

pytestmark = pytest.mark.core

DISCARDED = "Any step under way in `model`"


@pytest.fixture
def kernel(two):
    two.run(SETUP)
    return two


@pytest.mark.parametrize(
    ("frozen", "failure", "ename"),
    [
        (
            "model.module[0]",
            "loss = loss_of(model); 1 / rank; loss.backward()",
            "ZeroDivisionError",
        ),
        ("model", "loss = loss_of(other); 1 / rank; loss.backward()", "ZeroDivisionError"),
        ("model", "model(torch.ones(4) if rank else 'text'); dist.barrier()", "TypeError"),
    ],
)
def test_what_was_frozen_during_a_repair_still_syncs(kernel, frozen, failure, ename):
    kernel.run(f"{frozen}.requires_grad_(False)")
    assert "was discarded" in kernel.fail(failure, ename).traceback
    kernel.run(
        f"assert not any(p.requires_grad for p in {frozen}.parameters()); model.requires_grad_(True)\n"
        "for one in (model, other, twin): train(one, sgd(one))\n"
        "assert_alike(model, twin); assert_alike(other, twin)"
    )


@pytest.mark.parametrize(
    ("failure", "ename"),
    [
        ("%rank 0 loss_of(other).backward()", "CollectiveDeadlock"),
        ("model(torch.ones(3))", "RuntimeError"),
    ],
)
def test_a_forward_from_an_earlier_cell_keeps_its_backward(kernel, failure, ename):
    kernel.run("loss = loss_of(model)")
    assert DISCARDED not in kernel.fail(failure, ename).traceback
    kernel.run("loss.backward(); loss_of(twin).backward(); assert_alike(model, twin)")


def test_a_backward_that_is_cut_in_a_later_cell_is_said_to_be_discarded(kernel):
    kernel.run("loss = loss_of(model)")
    cell = kernel.fail("loss_of(other); 1 / rank; loss.backward()", "ZeroDivisionError")
    assert f"{DISCARDED} was discarded" in cell.traceback
    kernel.run("train(model, sgd(model)); train(twin, sgd(twin)); assert_alike(model, twin)")


@pytest.mark.parametrize(
    "forward",
    [
        "loss_of(model)",
        "with model.no_sync(): loss_of(model)",
        "try: loss_of(model)\nexcept BaseException as error: raise SystemExit(1) from error",
    ],
)
def test_a_cut_forward_is_found_behind_whatever_is_raised_next(kernel, forward):
    # The second forward communicates, to lay out the buckets.
    kernel.run("model = DDP(mlp()); loss_of(model).backward(); model.zero_grad()")
    cell = kernel.fail(f"1 / rank\n{forward}", "ZeroDivisionError")
    assert f"{DISCARDED} was discarded" in cell.traceback and "not reset" not in cell.traceback
    kernel.run("train(model, sgd(model)); train(twin, sgd(twin)); assert_alike(model, twin)")


def test_fsdp_keeps_accumulated_gradients_or_says_that_it_did_not(kernel):
    kernel.run("""
from torch.distributed.fsdp import fully_shard
model, twin = fully_shard(mlp()), fully_shard(mlp())
def accumulate(one): one.set_requires_gradient_sync(False); loss_of(one).backward()
def finish(one): one.set_requires_gradient_sync(True); loss_of(one, 1).backward()
accumulate(model)""")
    for failure, ename in (
        ("%rank 0 nn.Linear(3, 3)(torch.ones(2))", "RuntimeError"),
        ("1 / rank; dist.barrier()", "ZeroDivisionError"),
    ):
        assert "discarded" not in kernel.fail(failure, ename).traceback
    kernel.run(
        "finish(model); accumulate(twin); finish(twin)\n"
        "assert torch.equal(model[0].weight.grad.to_local(), twin[0].weight.grad.to_local())\n"
        "accumulate(model)"
    )
    assert DISCARDED in kernel.fail("1 / rank; finish(model)", "ZeroDivisionError").traceback


def test_hsdp_keeps_partly_reduced_gradients_and_a_broken_model_stops_no_cell(kernel):
    kernel.run("""
from torch.distributed.fsdp import fully_shard
mesh = dist.device_mesh.init_device_mesh(device.type, (2, 1), mesh_dim_names=('replicate', 'shard'))
model, twin = fully_shard(mlp(), mesh=mesh), fully_shard(mlp(), mesh=mesh)
def backward(one, last): one.set_requires_all_reduce(last); loss_of(one, last).backward()
backward(model, False)
broken = mlp(); fully_shard(broken[0], mesh=mesh); fully_shard(broken, mesh=mesh)
with torch.no_grad(): broken[0](torch.ones(4))""")
    assert (
        "could not" not in kernel.fail("dist.barrier(); loss_of(broken)", "RuntimeError").traceback
    )
    kernel.run(
        "backward(model, True); backward(twin, False); backward(twin, True)\n"
        "assert torch.equal(model[0].weight.grad.to_local(), twin[0].weight.grad.to_local())"
    )


@pytest.mark.parametrize(
    ("mistake", "ename"),
    [
        ("%%rank 0\nmodel.state_dict()['0.weight'].full_tensor()", "CollectiveDeadlock"),
        ("%%rank all --keep-going\n1 / rank; model.state_dict()", "ZeroDivisionError"),
    ],
)
def test_fsdp_is_sharded_alike_after_only_some_ranks_took_its_state_dict(kernel, mistake, ename):
    kernel.run("""
from torch.distributed.fsdp import fully_shard
model = mlp(); fully_shard(model[2]); fully_shard(model)
with torch.no_grad(): before = loss_of(model)""")
    kernel.fail(mistake, ename)
    kernel.run("assert loss_of(model) == before")


@pytest.mark.parametrize(
    "unfinished", ["loss_of(model)", "with model.join(): train(model, sgd(model))"]
)
def test_what_only_some_ranks_began_does_not_change_later_steps(kernel, unfinished):
    kernel.run("model, twin = DDP(mlp()), DDP(mlp())\nfor m in (model, twin): train(m, sgd(m))")
    cell = kernel.fail(f"%%rank all --keep-going\n1 / rank\n{unfinished}", "ZeroDivisionError")
    assert DISCARDED in cell.traceback
    kernel.run("""
for one in (model, twin):
    one.zero_grad()
    with one.no_sync(): loss_of(one).backward()
    loss_of(one, 1).backward()
assert_alike(model, twin)""")


@pytest.mark.parametrize("steps", [1, 4])
def test_power_sgd_starts_afresh(kernel, steps):
    kernel.run(f"""
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
def compressed():
    state = PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    one = DDP(mlp()); one.register_comm_hook(state, powerSGD_hook)
    return one
model, twin = compressed(), compressed()
for _ in range({steps}): loss_of(model).backward()""")
    cell = kernel.fail("loss = loss_of(model); 1 / rank; loss.backward()", "ZeroDivisionError")
    assert "PowerSGD starts afresh in `model`" in cell.traceback
    kernel.run("train(model, sgd(model)); train(twin, sgd(twin)); assert_alike(model, twin)")


def test_a_static_graph_that_must_be_recorded_again_is_named(kernel):
    kernel.run("model = DDP(mlp(), static_graph=True); train(model, sgd(model))")
    cell = kernel.fail("loss = loss_of(model); 1 / rank; loss.backward()", "ZeroDivisionError")
    assert "The next step of `model` records the static graph again" in cell.traceback
    kernel.run("loss_of(model).backward()\nwith model.no_sync(): loss_of(model).backward()")


def test_a_loss_scaler_that_only_some_ranks_updated_is_named_and_can_be_evened(kernel):
    kernel.run("""
optimizer, scaler = sgd(model), torch.amp.GradScaler(device.type, growth_interval=3); held = [scaler]
def backward(): optimizer.zero_grad(); held[0].scale(loss_of(model)).backward()
def step(): held[0].step(optimizer); held[0].update()
backward(); step(); backward()""")
    cell = kernel.fail("held[0].step(optimizer); 1 / rank; held[0].update()", "ZeroDivisionError")
    assert "the loss scale of `scaler`" in cell.traceback
    kernel.run(advice(cell))
    kernel.run("for _ in range(4): backward(); step()\n%ddp compare model --assert")
    assert "loss scale" not in kernel.fail("1 / rank", "ZeroDivisionError").traceback


def test_rates_that_are_meant_to_differ_are_not_reported(kernel):
    kernel.run("optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + rank)")
    assert "now different" not in kernel.fail("1 / rank", "ZeroDivisionError").traceback


def test_a_scheduler_that_only_some_ranks_stepped_is_named_and_can_be_evened(kernel):
    kernel.run(
        "optimizer = sgd(model); schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1); train(model, optimizer)"
    )
    cell = kernel.fail("1 / rank; schedule.step()", "ZeroDivisionError")
    assert "`schedule.last_epoch` (0 on rank 0, 1 on rank 1)" in cell.traceback
    cell = kernel.run(
        f"{advice(cell)}schedule.step(); train(model, optimizer)\n%ddp compare model --assert"
    )
    assert cell.stderr == ""


def test_a_copy_made_on_one_rank_is_not_taken_for_anothers_replica(kernel):
    kernel.run(
        "%rank 0 best = copy.deepcopy(model)\nema = copy.deepcopy(model); ema.module[0].bias.data += 1"
    )
    assert "different weights" not in kernel.fail("1 / rank", "ZeroDivisionError").traceback
