"""What a repair or a copy leaves of training. A twin that nothing happened to is the reference."""

import pytest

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
        torch.testing.assert_close((a, a.grad), (b, b.grad))
"""
DISCARDED = "Any step under way in `model`"


@pytest.fixture
def kernel(two):
    two.run(
        SETUP + "model, other, twin = (DDP(mlp(), find_unused_parameters=True) for _ in range(3))"
    )
    return two


@pytest.mark.parametrize(
    ("frozen", "failure"),
    [
        ("model.module[0]", "loss = loss_of(model); 1 / rank; loss.backward()"),
        ("model", "loss = loss_of(other); 1 / rank; loss.backward()"),
        ("model", "model(torch.ones(4) if rank else 'text'); 1 / 0"),
    ],
)
def test_what_was_frozen_during_a_repair_still_syncs(kernel, frozen, failure):
    kernel.run(f"{frozen}.requires_grad_(False)")
    cell = kernel.attempt(failure)
    assert cell.ename and "could not be repaired" not in cell.traceback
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


def test_fsdp_keeps_accumulated_gradients_or_says_that_it_did_not(kernel):
    kernel.run("""
from torch.distributed.fsdp import fully_shard
model, twin = fully_shard(mlp()), fully_shard(mlp())
def accumulate(one): one.set_requires_gradient_sync(False); loss_of(one).backward()
def finish(one): one.set_requires_gradient_sync(True); loss_of(one, 1).backward()
accumulate(model)""")
    for failure in ("%rank 0 nn.Linear(3, 3)(torch.ones(2))", "1 / rank; dist.barrier()"):
        cell = kernel.attempt(failure)
        assert cell.ename and "discarded" not in cell.traceback
    kernel.run(
        "finish(model); accumulate(twin); finish(twin)\n"
        "assert torch.equal(model[0].weight.grad.to_local(), twin[0].weight.grad.to_local())\n"
        "accumulate(model)"
    )
    assert DISCARDED in kernel.fail("1 / rank; finish(model)", "ZeroDivisionError").traceback


def test_hsdp_keeps_partly_reduced_gradients_and_a_broken_model_stops_no_cell(kernel):
    kernel.run("""
from torch.distributed.fsdp import fully_shard
mesh = dist.device_mesh.init_device_mesh('cpu', (2, 1), mesh_dim_names=('replicate', 'shard'))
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


def test_rates_that_are_meant_to_differ_are_not_reported(kernel):
    kernel.run("optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + rank)")
    assert "learning rate" not in kernel.fail("1 / rank", "ZeroDivisionError").traceback


@pytest.mark.parametrize("receiver", ["", "%rank 1 del net, wrapper, schedule, box"])
def test_ties_hold_through_wrappers_and_past_long_lists(kernel, receiver):
    kernel.run(
        """
class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner): self.inner = inner
    param_groups = property(lambda self: self.inner.param_groups)
    def __getstate__(self): return vars(self)
    def __setstate__(self, state): vars(self).update(state)
    def state_dict(self): return self.inner.state_dict()
    def load_state_dict(self, state): self.inner.load_state_dict(state)
net = mlp(); wrapper = Wrapper(sgd(net)); schedule = torch.optim.lr_scheduler.StepLR(wrapper.inner, 1)
box = {'losses': [0.1] * 30_000, 'rows': [{'a': []} for _ in range(30_000)], 'in': {'net': net, 's': schedule}}
"""
        + receiver
    )
    tied = (
        "assert wrapper.param_groups[0]['params'][0] is net[0].weight and box['in']['net'] is net\n"
        "assert schedule.optimizer is wrapper.inner and box['in']['s'] is schedule"
    )
    assert kernel.run(f"%ddp copy box wrapper schedule net --from 0 --to 1\n{tied}").stderr == ""
    assert kernel.run(f"%ddp copy wrapper --from 0 --to 1\n{tied}").stderr == ""
    assert kernel.run("train(net, wrapper.inner); schedule.step()").stderr == ""


def test_a_copy_spares_a_model_that_only_the_receiver_has_under_that_name(kernel):
    kernel.run("best = model.module\n%rank 0 best = copy.deepcopy(best)\ntrain(model, sgd(model))")
    kernel.run(
        "%ddp copy best --from 0 --to 1\n%ddp compare model --assert\n%ddp compare best --assert"
    )


def test_a_scheduler_that_only_some_ranks_stepped_is_named_and_can_be_evened(kernel):
    kernel.run(
        "optimizer = sgd(model); schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1); train(model, optimizer)"
    )
    cell = kernel.fail("1 / rank; schedule.step()", "ZeroDivisionError")
    remedy = "%ddp copy optimizer schedule --from 0 --to all"
    assert (
        f"of `optimizer`, `schedule` differs between ranks (rank 0 / rank 1). To make them equal: {remedy}"
        in cell.traceback
    )
    cell = kernel.run(
        f"{remedy}\nschedule.step(); train(model, optimizer)\n%ddp compare model --assert"
    )
    assert cell.stderr == ""


def test_a_copy_made_on_one_rank_is_not_taken_for_anothers_replica(kernel):
    kernel.run(
        "%rank 0 best = copy.deepcopy(model)\nema = copy.deepcopy(model); ema.module[0].bias.data += 1"
    )
    assert "different weights" not in kernel.fail("1 / rank", "ZeroDivisionError").traceback


@pytest.mark.parametrize("receiver", ["has its own", "is empty"])
@pytest.mark.parametrize(
    ("made", "parameters", "commands"),
    [
        ("net = mlp(); held = DDP(net)", "held.parameters()", ["net", "held optimizer"]),
        ("held = {'g': DDP(mlp())}", "held['g'].parameters()", ["optimizer held"]),
        ("held = torch.zeros(1, requires_grad=True)", "[held]", ["held optimizer"]),
        ("held = nn.Parameter(torch.zeros(1))", "[held]", ["held", "optimizer"]),
        (
            "held = types.SimpleNamespace(nets=[mlp()])",
            "held.nets[0].parameters()",
            ["held", "optimizer"],
        ),
    ],
)
def test_a_copied_optimizer_trains_the_copied_parameters(
    kernel, made, parameters, commands, receiver
):
    kernel.run(
        f"import types; {made}; optimizer = torch.optim.SGD({parameters}, lr=0.1)\n"
        "def clip(optimizer, *_): optimizer.param_groups[0]['params'][0].grad.clamp_(max=0.5)\n"
        "optimizer.register_step_pre_hook(clip)\n"
        f"for p in {parameters}: p.data += rank\ndel p"
    )
    if receiver == "is empty":
        kernel.run("%%rank 1\nnet = None; del net, held, optimizer")
    for names in commands:
        kernel.run(f"%ddp copy {names} --from 0 --to 1")
    kernel.run(
        f"sum(p.sum() for p in {parameters}).backward(); optimizer.step()\n%ddp compare held --assert"
    )


def test_a_tie_that_a_copy_breaks_is_named_and_other_variables_are_never_overwritten(kernel):
    kernel.run("net = mlp(); net[0].bias.data.fill_(rank)\n%rank 0 outer = nn.Sequential(net)")
    cell = kernel.run("%ddp copy outer --from 0 --to 1\nassert net[0].bias[0] == rank")
    assert (
        cell.stderr.startswith("[rank 1] UserWarning: On rank 0 these share")
        and ": net. " in cell.stderr
    )
    cell = kernel.run(
        "%ddp copy net outer --from 0 --to 1\nassert outer[0] is net and net[0].bias[0] == 0"
    )
    assert cell.stderr == ""


def test_a_model_on_a_subgroup_can_be_evened_and_a_sharded_optimizer_is_refused(kernel):
    kernel.run(
        "model = DDP(mlp(), process_group=dist.new_group([0, 1])); model.module[0].bias.data += rank"
    )
    kernel.run(
        "%ddp copy model --from 0 --to 1\ntrain(model, sgd(model))\n%ddp compare model --assert"
    )
    kernel.run("%rank 0 lone = model")
    assert "on a subgroup" in kernel.fail("%ddp copy lone --from 0 --to 1", "UsageError").traceback
    kernel.run(
        "from torch.distributed.optim import ZeroRedundancyOptimizer\n"
        "zero = ZeroRedundancyOptimizer(twin.parameters(), torch.optim.SGD, lr=0.1)"
    )
    assert (
        "Use a checkpoint" in kernel.fail("%ddp copy zero --from 0 --to 1", "UsageError").traceback
    )
