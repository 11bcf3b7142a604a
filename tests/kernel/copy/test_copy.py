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
def test_a_class_that_differs_becomes_the_sources_and_is_named(kernel, other):
    kernel.run(CLASSES.format(2, 2, 2) + "net = Block(1, 1)")
    kernel.run("%%rank 1\n" + CLASSES.format(*other))
    assert "now defined as on rank 0: Block." in copy(kernel, "net", empty=True)
    kernel.run("assert type(net) is Block\n%ddp compare net(torch.ones(1)) --assert")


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


NET = "class Net(nn.Linear):\n    def forward(self, x): return super().forward(x) * {}\n"


@pytest.mark.parametrize("made", ["Net(1, 1)", "nn.Sequential(Net(1, 1))"])
def test_a_model_of_a_redefined_class_is_replaced_and_compare_sees_the_old_one(kernel, made):
    kernel.run(NET.format(2) + f"torch.manual_seed(0); net = {made}")
    kernel.run(NET.format(3) + f"torch.manual_seed(0)\n%rank 0 net = {made}")
    assert "__class__  1      0     other code" in kernel.run("%ddp compare net").text
    assert "the class of net" in copy(kernel, "net --in-place")
    assert copy(kernel, "net") == ""
    kernel.run("%ddp compare net(torch.ones(1)) --assert\n%ddp compare net --assert")
    kernel.run("assert type([*net.modules()][-1]) is Net")


def test_a_class_that_its_cell_makes_differ_by_rank_is_still_loaded_in_place(kernel):
    kernel.run("class Net(nn.Linear):\n    mine = rank\nnet = held = Net(1, 1)")
    assert "the class of net" in copy(kernel, "net")
    kernel.run("assert net is held and Net.mine == net.mine == rank\n%ddp compare net --assert")


@RECEIVERS
def test_an_optimizers_own_attributes_come_along(kernel, empty):
    kernel.run("""
class Counting(torch.optim.SGD):
    def __init__(self, *args): super().__init__(*args); self.seen = 0
optimizer = Counting(model.parameters(), 0.1); held = [optimizer]
%rank 0 optimizer.seen = 500
%rank 1 optimizer.stale = True""")
    copy(kernel, "optimizer", empty)
    kernel.run("assert optimizer.seen == 500 and not hasattr(optimizer, 'stale')")
    kernel.run(f"assert (held[0] is optimizer) == (not rank or not {empty})")


def test_an_optimizer_keeps_its_own_hooks_and_they_are_named_if_they_differ(kernel):
    kernel.run(
        "optimizer = sgd(model); handle = optimizer.register_step_pre_hook(lambda *_: 1 / 0)"
    )
    assert copy(kernel, "optimizer") == ""
    kernel.run("%rank 0 handle.remove()")
    assert "optimizer._optimizer_step_pre_hooks" in copy(kernel, "optimizer")
    kernel.run("handle.remove(); train(model, optimizer)")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("net[0]._scale = rank", "net.0._scale"),
        ("net.table = {'deep': {'er': [1, rank]}}", "net.table['deep']['er']"),
        ("net.act = (lambda x: x) if rank else (lambda x: -x)", "net.act"),
        ("rank or net[1].register_forward_hook(lambda *_: None)", "net.1._forward_hooks"),
        ("net.register_buffer('mask', torch.tensor(rank), persistent=False)", "net.mask"),
        ("net[0].bias.requires_grad_(bool(rank))", "net.0.bias.requires_grad"),
    ],
)
def test_loading_in_place_names_what_it_leaves_and_replacing_leaves_nothing(kernel, change, named):
    kernel.run(f"net = held = mlp(); {change};")
    assert f"rank 0's: {named}. " in copy(kernel, "net held")
    assert copy(kernel, "net held --replace") == ""
    assert copy(kernel, "net held") == ""


@pytest.mark.parametrize(
    "made",
    [
        "nn.LSTM(2, 2)",
        "nn.TransformerEncoderLayer(4, 2, 8)",
        "torch.compile(mlp(), backend='eager')",
        "nn.utils.spectral_norm(nn.Linear(2, 2)).requires_grad_(False)",
    ],
)
def test_models_built_alike_get_no_warning(kernel, made):
    kernel.run(f"torch.manual_seed(0); net = held = {made}")
    assert copy(kernel, "net") == ""
    kernel.run("assert net is held")


def test_in_place_refuses_what_is_built_differently(kernel):
    kernel.run("net = nn.Linear(1, 1 + rank); step = rank")
    cell = kernel.fail("%ddp copy step net --from 0 --to 1 --in-place", "UsageError")
    assert "`net` can't be loaded in place" in cell.traceback
    kernel.run("assert step == rank")


def test_a_function_brings_its_helpers_and_its_source(kernel):
    kernel.run("def helper(x): return 'stale'\nlog = print if rank else (lambda *_: None)")
    cell = kernel.run(
        "%%rank 0\ndef helper(x): return 1 / x\ndef f(x):\n    log\n    return helper(x)"
    )
    warned = copy(kernel, "f")
    assert "now defined as on rank 0: helper." in warned and "not as on rank 0: log." in warned
    kernel.run(
        "import inspect; assert f(2) == 0.5 and (log is print) == rank\n"
        "assert inspect.getsource(f).startswith('def f(x):\\n    log')"
    )
    traceback = kernel.fail("%rank 1 f(0)", "ZeroDivisionError").traceback
    assert "return helper(x)" in traceback and f"In[{cell.reply['execution_count']}]" in traceback


@pytest.mark.parametrize(
    "made",
    [
        "nn.Linear(5000, 5000)",
        "torch.rand(25_000_000)",
        "torch.rand(25_000_000, device='cpu').numpy()",
    ],
)
def test_a_copy_takes_no_more_memory_than_one_more_on_the_receiver(kernel, made):
    kernel.run(f"""
import re
def megabytes(field): return int(re.search(field + r':\\s+(\\d+)', open('/proc/self/status').read())[1]) / 1000
big = {made}; before = megabytes('VmRSS')
open('/proc/self/clear_refs', 'w').write('5');""")
    copy(kernel, "big")
    kernel.run("assert (grown := megabytes('VmHWM') - before) < 45 + 100 * rank, grown")
    kernel.run("%ddp compare big --assert")


def test_tensors_of_every_kind_arrive_equal_and_views_stay_views(kernel):
    kernel.run("""
base = torch.arange(12.0) + rank
kinds = [base, base[2:8].view(2, 3).T, torch.empty(0), base.bfloat16(), base.to(torch.float8_e4m3fn),
         base.cpu().to_sparse(), base > 5, torch.complex(base, base), base.cpu().numpy()[::2], base.cpu().numpy().copy()]""")
    copy(kernel, "kinds")
    kernel.run("%ddp compare kinds --assert\nkinds[0][2] = 99; assert kinds[1][0, 0] == 99")
    kernel.run("assert kinds[5].is_cpu and torch.ones(1).device == base.device")
