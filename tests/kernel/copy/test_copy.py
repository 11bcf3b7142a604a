"""What `%ddp copy` leaves of training."""

import pytest
from training import SETUP

RECEIVERS = pytest.mark.parametrize("empty", [False, True])


@pytest.fixture
def kernel(two):
    two.run(SETUP)
    return two


def copy(kernel, names, empty=False):
    """Returns the warnings."""
    if empty:
        kernel.run(f"%rank 1 del {', '.join(names.split())}")
    return kernel.run(f"%ddp copy {names} --from 0 --to 1").stderr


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


def test_a_refused_copy_changes_nothing(kernel):
    kernel.run(
        "net = mlp(); net[0].bias.data.fill_(rank); lone = DDP(mlp(), process_group=dist.new_group())\n"
        "%rank 1 del lone"
    )
    kernel.fail("%ddp copy net lone --from 0 --to 1", "UsageError")
    kernel.run("assert net[0].bias[0] == rank")


def test_a_sampler_reads_the_receivers_share_and_other_ranks_in_objects_are_named(kernel):
    kernel.run("""
import types
from torch.utils.data import DataLoader, DistributedSampler
loader = DataLoader(range(4), 2, sampler=DistributedSampler(range(4), shuffle=False))
args = types.SimpleNamespace(local_rank=rank, rank=8)""")
    assert copy(kernel, "loader", empty=True) == ""
    kernel.run("assert next(iter(loader)).tolist() == [rank, rank + 2]")
    assert "had on rank 0: SimpleNamespace.local_rank. " in copy(kernel, "args")


def test_state_that_all_instances_share_stays_the_receivers(kernel):
    """As accelerate's is."""
    kernel.run("""
library = sys.modules['library'] = type(sys)('library')
exec('class State:\\n    _shared_state = {}\\n    def __init__(self): self.__dict__ = self._shared_state', vars(library))
%rank 0 held = [library.State()]; held[0].index = 0""")
    assert "has none yet" in kernel.fail("%ddp copy held --from 0 --to 1", "UsageError").traceback
    kernel.run("library.State().index = rank")
    copy(kernel, "held")
    kernel.run("library.State().on = 1; assert vars(held[0]) == {'index': rank, 'on': 1}")


@pytest.mark.parametrize("holder", ["types.SimpleNamespace()", "nn.Module()"])
@pytest.mark.parametrize("names", ["optimizer schedule", "trainer"])
def test_all_who_hold_a_scheduler_see_the_copy(kernel, holder, names):
    kernel.run(f"""
import types
from torch.optim.lr_scheduler import LambdaLR, SequentialLR, StepLR
optimizer = sgd(model); late = LambdaLR(optimizer, lambda step, by=rank + 2: by ** -step)
schedule = SequentialLR(optimizer, [StepLR(optimizer, 1), late], [1])
trainer = {holder}; trainer.optimizer, trainer.schedule = optimizer, schedule; optimizer.step()
%rank 0 schedule.step(); schedule.step()""")
    warned = copy(kernel, names)
    kernel.run(
        "assert trainer.schedule is schedule; schedule.step(); assert optimizer.param_groups[0]['lr'] == 0.025"
    )
    assert warned == ""


def test_a_modules_counters_that_stay_different_are_named(kernel):
    kernel.run("import types; net = mlp(); net.state = {'step': rank}")
    kernel.run("net.args = types.SimpleNamespace(seed=rank, lr=1)")
    assert "rank 0's: net.state['step'], net.args.seed. " in copy(kernel, "net")


CLASSES = """
import dataclasses, enum
class Loss(enum.Enum): MSE = 1
class Block(nn.Linear):
    table = dict(a=[{1}])
    @torch.no_grad()
    def forward(self, x, *, by={2}): return super().forward(x) * {0} * self.table['a'][0] * by
@dataclasses.dataclass
class Config: loss: Loss = Loss.MSE
"""


@RECEIVERS
def test_instances_arrive_as_instances_of_the_receivers_classes(kernel, empty):
    kernel.run(CLASSES.format(2, 2, 2) + "config, net = Config(), nn.Sequential(Block(1, 1))")
    kernel.run("%%rank 1\n" + ("del Loss, Block, Config" if empty else CLASSES.format(2, 2, 2)))
    assert copy(kernel, "config net", empty=True) == ""
    kernel.run("assert config == Config() and config.loss is Loss.MSE and type(net[0]) is Block")


@pytest.mark.parametrize("other", [(3, 2, 2), (2, 3, 2), (2, 2, 3)])
def test_a_class_that_differs_is_named_and_not_put_in_the_place_of_the_sources(kernel, other):
    kernel.run(CLASSES.format(2, 2, 2) + "net = Block(1, 1)")
    kernel.run("%%rank 1\n" + CLASSES.format(*other))
    assert "as on rank 0: Block. " in copy(kernel, "net", empty=True)
    kernel.run("%ddp compare net(torch.ones(1)) --assert")


@RECEIVERS
@pytest.mark.parametrize("view", [False, True])
def test_gradients_come_along_and_stale_ones_go(kernel, empty, view):
    kernel.run(
        f"model, twin = (DDP(mlp(), gradient_as_bucket_view={view}) for _ in range(2))\n"
        "loss_of(model).backward(); loss_of(twin).backward()\n%rank 1 model.zero_grad(False)"
    )
    copy(kernel, "model", empty)
    kernel.run("for one in (model, twin): loss_of(one, 1).backward()\nassert_alike(model, twin)")
    kernel.run("%rank 0 model.zero_grad()")
    copy(kernel, "model")
    kernel.run("assert all(p.grad is None for p in model.parameters())")


def test_a_tensors_hook_that_stays_behind_is_named(kernel):
    kernel.run("net = mlp(); net[0].weight.register_hook(lambda grad: grad * 0);")
    assert copy(kernel, "net") == ""
    assert "rank 0 has on: net.0.weight." in copy(kernel, "net", empty=True)


@pytest.mark.parametrize(
    "made",
    ["(lambda m: lambda: m)(net)", "lambda m=net: m", "partial(nn.Module.cpu, net)", "net.cpu"],
)
def test_a_function_that_holds_a_model_is_tied_to_it_or_named(kernel, made):
    kernel.run(f"from functools import partial; net = mlp(); get = {made}")
    assert "they hold others: net. " in copy(kernel, "get", empty=True)
    assert copy(kernel, "get net") == ""
    kernel.run("assert get() is net")


def test_an_average_still_follows_the_state_dict_of_a_model_loaded_in_place(kernel):
    kernel.run("net = nn.BatchNorm1d(1); followed = [*net.state_dict().values(), *net.buffers()]")
    copy(kernel, "net followed")
    kernel.run(
        "for tensor in net.state_dict().values(): tensor.fill_(7)\n"
        "assert [tensor.item() for tensor in followed] == [7] * 8"
    )


@RECEIVERS
def test_a_parametrized_model(kernel, empty):
    kernel.run(
        "torch.manual_seed(rank); net = nn.Sequential(nn.Linear(4, 2))\n"
        "nn.utils.parametrizations.weight_norm(net[0]);"
    )
    assert copy(kernel, "net", empty) == ""
    kernel.run("%ddp compare net(torch.ones(4)) --assert\ntrain(net, sgd(net))")


def test_a_models_own_scheduler_stays_on_the_receivers_optimizer(kernel):
    kernel.run(
        "net = mlp(); optimizer = sgd(net); net.schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)"
    )
    assert copy(kernel, "net") == ""
    kernel.run("assert net.schedule.optimizer is optimizer")


def test_a_model_that_was_displayed_is_not_held_by_the_shell(kernel):
    kernel.run("shell, net, teacher = get_ipython(), mlp(), mlp(); optimizer = sgd(net)")
    kernel.run("teacher if rank else net")
    assert copy(kernel, "optimizer", empty=True) == ""
    kernel.run("assert optimizer.param_groups[0]['params'][0] is net[0].weight")


@RECEIVERS
def test_an_optimizer_from_a_cell_runs_the_receivers_global_hooks(kernel, empty):
    kernel.run(
        """
class Sign(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]['params']: p -= p.grad.sign()
optimizer = Sign(model.parameters(), {})"""
        + "\n%rank 1 del Sign" * empty
    )
    assert copy(kernel, "optimizer", empty) == ""
    kernel.run("""
from torch.optim.optimizer import register_optimizer_step_post_hook
steps = []
with register_optimizer_step_post_hook(lambda *_: steps.append(1)): train(model, optimizer)
assert len(steps) == 3
%ddp compare model --assert""")
