"""Every way to hold state, crossed with every kind of state, against an undisturbed run."""

import random

import pytest
import stops
from harness import IMPORTS
from resumes import BUILD, WRAPS, resumed_at

# Each kind: how it is made, how a step changes `it`, and what is compared.
KINDS = """
import collections, copy, dataclasses, hashlib, random, types, uuid, numpy, pandas
def raw(x): return hashlib.md5(numpy.ascontiguousarray(x.detach().cpu() if torch.is_tensor(x) else x)).hexdigest()
def learner():
    torch.manual_seed(1); net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()).to(device)
    return net, torch.optim.Adam(net.parameters())
def learn(it):
    it[0](torch.randn(4, 3, device=device)).sum().backward(); it[1].step(); return it  # and gradients add up
def fill(it): it[step * 1000 + 7] += rank + 1; return it
def note(it): it.loc[step, 'a'] = step + rank; return it
def average(it): it.data.lerp_(net[0].weight.data, 0.1); return it
def overlapping(): whole = numpy.zeros(40); return whole, whole[::-2], torch.from_numpy(whole)[3:]
def through_a_view(it): it[1][step] += 1; it[2][step] += 2; return it
class Meter:
    def __init__(self): self._total = 0
    def add(self): self._total += rank + 1; return self
    def state_dict(self): return {}
KINDS = {
    'number': (lambda: 0, lambda it: it + rank + 1, repr),
    'list': (list, lambda it: it.append(rank + step) or it, repr),
    'array': (lambda: numpy.zeros(1 << 20), fill, raw),
    'frame': (lambda: pandas.DataFrame({'a': numpy.zeros(20)}), note, lambda it: raw(it.to_numpy())),
    'tensor': (lambda: net[0].weight.detach().clone(), average, raw),
    'views': (overlapping, through_a_view, lambda it: raw(it[0])),
    'numpy': (lambda: numpy.random.default_rng(rank), lambda it: (it.random(), it)[1], lambda it: copy.deepcopy(it).random()),
    'torch': (lambda: torch.Generator().manual_seed(rank), lambda it: (torch.rand(1, generator=it, device='cpu'), it)[1], lambda it: raw(it.get_state())),
    'iterator': (lambda: iter(range(99)), lambda it: (next(it), it)[1], lambda it: it.__length_hint__()),
    'object': (Meter, Meter.add, lambda it: it._total),
    'model': (learner, learn, lambda it: [*map(raw, it[0].state_dict().values())]),
}
"""
HOLDERS = """
def fresh(): return {kind: make() for kind, (make, _, _) in KINDS.items()}
def advanced(kind, it): return KINDS[kind][1](it)
class Plain: pass
class Slotted: __slots__ = tuple(KINDS)
class Settings: pass
attribute, slot = Plain(), Slotted()
for owner in (attribute, slot, Settings):
    for kind, it in fresh().items(): setattr(owner, kind, it)
container = [{'a': ([collections.deque([{'b': fresh()}])],)}]
globals().update({prefix + kind: it for prefix in ('the_', '_the_') for kind, it in fresh().items()})
def enclosing(kind, it):
    def closure(advance):
        nonlocal it
        it = advanced(kind, it) if advance else it
        return it
    return closure
closures = {kind: enclosing(kind, it) for kind, it in fresh().items()}
def each(advance):
    deep = container[0]['a'][0][0][0]['b']
    for kind in KINDS:
        change = (lambda it: advanced(kind, it)) if advance else (lambda it: it)
        for owner in (attribute, slot, Settings):
            setattr(owner, kind, change(getattr(owner, kind))); yield kind, getattr(owner, kind)
        for mapping, key in ((deep, kind), (globals(), 'the_' + kind), (globals(), '_the_' + kind)):
            mapping[key] = change(mapping[key]); yield kind, mapping[key]
        yield kind, closures[kind](advance)
def main(until, local):
    while step < until:
        train(step + 1); list(each(True))
        for kind in KINDS: local[kind] = advanced(kind, local[kind])
    print([(kind, KINDS[kind][2](it)) for kind, it in (*each(False), *local.items())], losses, state())
"""


@pytest.mark.parametrize(
    "size", [2, pytest.param(3, marks=[pytest.mark.core, pytest.mark.nccl_core])]
)
def test_every_holder_of_every_kind_goes_on_as_if_undisturbed(kernel, size):
    kernel.run(f"%ddp restart -n {size}\n{IMPORTS}")
    kernel.run(BUILD.format(WRAPS["DDP"]) + KINDS + HOLDERS)
    undisturbed = kernel.run("%ddp save --every 4\nmain(7, fresh())")
    assert not undisturbed.stderr
    said = kernel.run("%ddp resume auto-4 --save-every off").stdout
    assert "Not brought" not in said and "`_kept.local`" in said and "] " not in said
    assert kernel.run("main(7, _kept.local)").stdout == undisturbed.stdout


@pytest.mark.parametrize("kind", stops.KINDS)
def test_every_kind_of_training_goes_on_as_if_undisturbed(kernel, kind):
    stops.Trial(kernel, kind, 2)
    kernel.run("twin.after(7); expected = twin.history; del twin\nrun.train(4)")
    assert "Not brought" not in kernel.run("%ddp resume").stdout
    kernel.run("assert run.model is model and run.state() == expected[4][1]")
    kernel.run("run.train(7); assert run.state() == expected[7][1]")


@pytest.mark.parametrize("saved_at", [1, 2, 5])
def test_three_ranks_sum_in_the_order_that_they_would_have(kernel, saved_at):
    wrap = "model = DDP(net.extend(nn.Linear(3, 3).to(device) for _ in range(9)))"
    kernel.run(f"%ddp restart -n 3\n{IMPORTS}{BUILD.format(wrap)}train({saved_at})\n%ddp save one")
    show = "train(8); print(state())"
    assert kernel.run(show).stdout in kernel.run(f"%ddp resume one\n{show}").stdout


def test_what_differs_from_run_to_run_is_the_saves(kernel, tmp_path):
    (tmp_path / "data").write_text("one")
    kernel.run(
        "import numpy, uuid\nvocabulary = {w: i for i, w in enumerate(set(map(str, range(99))))}\n"
        "split = numpy.random.default_rng().permutation(99); folder = f'{time.time()} {uuid.uuid4()}'\n"
        "text = open('data').read()"
    )
    before = kernel.run(show := "print(vocabulary, split, folder, text)").stdout
    (tmp_path / "data").write_text("two")
    assert kernel.run(f"%ddp resume\n{show}").stdout.endswith(before)


ALIASES = """
import argparse, dataclasses, enum, functools, logging, weakref, pandas, tqdm
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
class Config(dict):
    def __init__(self): self.__dict__ = self
class Wrapper:
    def __init__(self, inner): self.inner = inner
    def __getattr__(self, name): return getattr(self.inner, name)
import configparser; wrapper = Wrapper([configparser._UNSET])
class Mode(enum.Enum): ONE = 1
@dataclasses.dataclass(frozen=True, slots=True)
class Options: mode: Mode = Mode.ONE
class Counting(torch.optim.SGD):
    def step(self): self.state['k'] = self.state.get('k', 0) + 1; self.calls = getattr(self, 'calls', 0) + 1; super().step()
@functools.cache
def square(x): return x * x
config, options, args, lock = Config(), Options(), argparse.Namespace(a=1), threading.Lock()
as_dict, reference, frame = vars(args), weakref.ref(args), pandas.DataFrame({'a': [1.0]})
renamed = frame.rename(columns=str.upper)
net = nn.Linear(2, 2).to(device); net.register_buffer('sparse', torch.eye(2, device='cpu').to_sparse())
model = DDP(nn.Linear(2, 2).to(device)); model.register_comm_hook(None, fp16_compress_hook)
handle = net.weight.register_hook(lambda gradient: gradient * 0); weights = net.state_dict()
opt = Counting(net.parameters(), 0.1); net(torch.ones(2)).sum().backward(); opt.step()
for group in tqdm.tqdm(opt.param_groups, disable=True): pass
bar = tqdm.tqdm(range(2), file=open(os.devnull, 'w')); list(bar)
logging.basicConfig(filename=f'{rank}.log', format='%(message)s'); logging.warning('old')
with open('closed', 'w') as file: pass
def seed_everything(): torch.backends.cudnn.benchmark = True; torch.set_default_dtype(torch.float64)
seed_everything(); torch.set_printoptions(precision=1); os.environ['MINE'] = str(rank)
"""


def test_aliases_hooks_and_the_state_of_libraries_come_back(kernel):
    kernel.run(ALIASES)
    assert kernel.run("%ddp resume").stdout == "Resumed at step 1, from `live-1`, on 2 ranks.\n"
    kernel.run("""
config.a = 2; args.a = 3; frame.iloc[0, 0] = 4; group['lr'] = 5
assert (config['a'], as_dict['a'], reference().a, renamed.A[0], opt.param_groups[0]['lr']) == (2, 3, 3, 1, 5)
assert options.mode is Mode.ONE and not hasattr(options, '__dict__') and square(3) == 9 and file.closed and wrapper.count(configparser._UNSET)
assert torch.backends.cudnn.benchmark and repr(torch.ones(1, device='cpu') / 3) == 'tensor([0.3])'
assert torch.ones(1).dtype is torch.float64 and os.environ['MINE'] == str(rank)
x = torch.ones(2, dtype=torch.float32); assert net.bias.grad.tolist() == [1, 1] and net.sparse.is_sparse
net(x).sum().backward(); assert not net.weight.grad.any()
handle.remove(); net(x).sum().backward(); assert net.weight.grad.all()
opt.step(); assert (opt.state['k'], opt.calls) == (2, 2) and torch.equal(weights['bias'], net.bias)
model(x / 3).sum().backward(); assert model.module.weight.grad[0, 0] == torch.tensor(1 / 3).half()
logging.warning('new'); assert open(f'{rank}.log').read() == 'old\\nnew\\n'""")


def test_what_the_loop_rebuilds_comes_back_as_it_was_left(kernel):
    kernel.run("""
def fit(width):
    torch.manual_seed(width); net = nn.Sequential(nn.Linear(2, width), nn.Linear(width, 1)).to(device)
    net[0].requires_grad_(False); model = DDP(net); opt = torch.optim.Adam(net[1].parameters())
    sched = torch.optim.lr_scheduler.StepLR(opt, 1)
    for i in range(4):
        if i == 2:
            net[0].requires_grad_(True); model = DDP(net); opt.add_param_group({'params': [*net[0].parameters()]})
            sched = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
        go(model, opt, sched)
    return model, opt, sched
def go(model, opt, sched): opt.zero_grad(); model(torch.ones(2) * rank).sum().backward(); opt.step(); sched.step()
for width in (2, 3): fitted = fit(width)
%ddp save""")
    show = "go(*fitted); go(*fitted); print([p.tolist() for p in fitted[0].parameters()])"
    undisturbed = kernel.run(show).stdout
    assert "[rank" not in undisturbed
    assert kernel.run(f"%ddp resume step-4\n{show}").stdout.endswith(undisturbed)


@pytest.mark.parametrize("command", ["resume", "load"])
@pytest.mark.parametrize("kind", ["DDP", "FSDP2"])
def test_gradients_in_the_middle_of_an_accumulation_come_back(kernel, kind, command):
    half = "model(torch.ones(5) * rank).sum().backward()"
    kernel.run(f"{BUILD.format(WRAPS[kind])}train(2); opt.zero_grad(); {half}\n%ddp save half")
    undisturbed = kernel.run(show := f"{half}; opt.step(); print(state())").stdout
    assert kernel.run(f"%ddp {command} half\n{show}").stdout.endswith(undisturbed)


def test_a_value_that_will_not_unpickle_costs_no_other(kernel):
    kernel.run(
        "class Odd:\n    def __setstate__(self, state): raise ValueError('no')\n"
        "odd = Odd(); odd.part = []; holder = [odd]; fine = [1]"
    )
    said = kernel.run("%ddp resume\nprint(fine, 'odd' in dir())").stdout
    assert "odd: it can't be unpickled (ValueError: no)." in said and said.endswith("[1] False\n")
    assert "holder: it shares an object with `odd`" in said


STATEMENTS = [
    "{a} = [rank, {n}]",
    "{a} = {{'k': {b}}}",
    "{a} = {b}",
    "{a} = torch.arange({n} + 2.0, device=device)",
    "{a} = numpy.random.default_rng().random({n})",
    "{a} = {b}[1:] if hasattr({b}, 'shape') else ({b}, {n})",
    "class Box: shared = {b}\n{a} = Box(); {a}.item = {c}",
    "def wrap(it): return lambda: it\n{a} = wrap({b})",
    "change({a}, {n})",
    "%rank 0 {a} = [{b}]",
    "for _ in range(2): train(step + 1); change({a}, step)",
    "{a} = copy.deepcopy(net)",
    "{a} = [net[0], opt]",
    "{a} = {b}; 1 / rank",
]
HELPERS = """
import copy, numpy
a = b = c = d = None
def change(it, n):
    if isinstance(it, list): it.append(n)
    elif isinstance(it, dict): it[n] = rank
    elif hasattr(it, 'shape'): it += n
def outline(it, seen):
    if it is None or isinstance(it, int): return it
    if id(it) in seen and not isinstance(it, tuple): return 'again', list(seen).index(id(it))
    seen[id(it)] = it if not isinstance(it, tuple) else seen.pop(id(it), it)
    if isinstance(it, tuple): del seen[id(it)]
    if hasattr(it, 'shape'): return it.tolist()
    if isinstance(it, nn.Module): return [p.tolist() for p in it.parameters()], [p is q for p, q in zip(it.parameters(), net.parameters())]
    if isinstance(it, torch.optim.Optimizer): return it is opt
    parts = it.items() if isinstance(it, dict) else it if isinstance(it, list | tuple) else [it()] if callable(it) else [it.item, it.shared]
    return [part if isinstance(part, str) else outline(part, seen) for part in parts]
"""


@pytest.mark.parametrize("seed", range(6))
def test_a_made_up_notebook_goes_on_as_if_undisturbed(kernel, seed):
    chance = random.Random(seed)
    kernel.run(BUILD.format(WRAPS["DDP"]) + HELPERS)
    for _ in range(25):
        a, b, c = chance.choices("abcd", k=3)
        cell = kernel.attempt(
            chance.choice(STATEMENTS).format(a=a, b=b, c=c, n=chance.randint(1, 9))
        )
        assert cell.ename in (None, "ZeroDivisionError"), cell.traceback
    kernel.run("train(step + 1)\n%ddp save made")
    go_on = (
        "for it in (a, b, c, d): change(it, 1)\ntrain(step + 2); print(outline([a, b, c, d], {}))"
    )
    undisturbed = kernel.run(go_on).stdout
    cell = kernel.run("%ddp resume made")
    assert resumed_at(cell) and "Not brought" not in cell.stdout
    assert kernel.run(go_on).stdout == undisturbed
