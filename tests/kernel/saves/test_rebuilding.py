"""What a resume runs again, and what it never does."""

import pytest
from harness import OLD_IPYTHON
from resumes import BUILD, WRAPS, state_at

DDP, FSDP2 = (BUILD.format(WRAPS[kind]) for kind in ("DDP", "FSDP2"))
SHELL = "%sx " if OLD_IPYTHON else "!"  # IPython 7 can't assign from `!` on Python 3.12
EFFECTS = f"""
import numpy, shutil, sqlite3, zipfile
if rank == 0:
    numpy.savetxt('results', [0]); os.system('rm -rf ckpt; mkdir ckpt'); open('moved', 'w').write('x')
    shutil.move('moved', 'ckpt'); zipfile.ZipFile('a.zip', 'w').close(); os.remove('a.zip')
    with sqlite3.connect('db') as db: db.execute('create table t (a)')
    db.close(); del db
X = numpy.memmap(f'{{rank}}.map', float, 'w+', shape=4); X += 255; X /= 255; half = X[2:]
lines = {SHELL}echo once | tee -a shell
"""
SHARD = "from torch.distributed.fsdp import fully_shard\nmesh = dist.device_mesh.init_device_mesh(device.type, (world_size,))\n"
STEP = "def go(model, opt): opt.zero_grad(); model(torch.ones(2) * rank).sum().backward(); opt.step()\n"
SHOW = "go(model, opt); print([p.full_tensor().tolist() for p in model.parameters()])"


def files(directory):
    found = (
        p
        for p in directory.rglob("*")
        if p.is_file() and "saves" not in p.relative_to(directory).parts
    )
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in found}


@pytest.mark.parametrize("build", [DDP, FSDP2], ids=["DDP", "FSDP2"])
def test_no_effect_is_repeated_and_no_prompt(kernel, tmp_path, build):
    cell = kernel.submit(f"name = input('who?')\n{EFFECTS}{build}print(net, file=open('log', 'a'))")
    kernel.answer("me")
    assert not kernel.finish(cell).ename
    kernel.run("train(3)\n%rank 0 numpy.savetxt('results', losses); torch.save(1, 'ckpt/best')")
    before = files(tmp_path)
    assert "Not brought" not in kernel.run("%ddp resume").stdout and files(tmp_path) == before
    kernel.run("assert name == 'me' and lines == ['once']; half[:] = 7; X.flush()")
    kernel.run("assert X.tolist() == numpy.fromfile(f'{rank}.map').tolist() == [1, 1, 7, 7]")


def test_with_no_save_the_set_up_runs_again_but_for_what_would_do_harm(kernel, tmp_path):
    kernel.run(f"os.system(f'echo once >> {{rank}}')\nlog = open(f'{{rank}}.log', 'w')\n{FSDP2}")
    kernel.run("train(2); print('old', file=log, flush=True)")
    kernel.fail("if rank: os._exit(1)", "RankDied")
    before, said = files(tmp_path), kernel.run("%ddp resume").stdout
    assert "(left out: it started a program)" in said and "left these files as they were" in said
    assert files(tmp_path) == before and state_at(kernel, 2)


def test_a_sharded_model_takes_its_inputs_from_the_save_and_leaves_them_as_they_were(kernel):
    kernel.run(f"""{SHARD}{STEP}
def prepare(): open(f'ran {{rank}}', 'x'); return [5, 4]
widths, noise = prepare(), torch.Generator().manual_seed(0)
class Net(nn.Sequential): scale = 1
depth = 2
model = Net(nn.Linear(2, widths[0]), *(nn.Linear(5, 5) for _ in range(depth))).to(device)
depth = 9
block = model[1]
fully_shard(block, mesh=mesh)
for p in model[0].parameters(): p.data.copy_(torch.rand(p.shape, generator=noise, device='cpu'))
del block
fully_shard(model, mesh=mesh)
opt = torch.optim.Adam(model.parameters()); average = [p.detach().clone() for p in model.parameters()]
go(model, opt); model.scale = 3; model[0].requires_grad_(False); average[0] += 1
%ddp save one""")
    show = f"{SHOW}; print(torch.rand(1, generator=noise, device='cpu'), depth, model.scale, average[0].full_tensor())"
    undisturbed, said = kernel.run(show).stdout, kernel.run(f"%ddp resume one\n{show}").stdout
    assert said.endswith(undisturbed) and "Not brought" not in said and "prepare" not in said


def test_a_sharded_model_is_rebuilt_with_the_settings_that_it_was_built_with(kernel):
    kernel.run(f"""{SHARD}{STEP}
from torch.distributed.fsdp import MixedPrecisionPolicy
config = {{'width': 4, 'dtype': None}}
def build(): return fully_shard(nn.Linear(2, config['width']).to(device), mesh=mesh, mp_policy=MixedPrecisionPolicy(config['dtype']))
model = build(); opt = torch.optim.Adam(model.parameters()); go(model, opt)
weights, moments, shard = model.state_dict(), opt.state_dict(), model.bias.to_local().detach()[1:]
config['width'] = 6; config.update(dtype=torch.bfloat16)
%ddp save one""")
    show = f"{SHOW}; print(config, weights['bias'].to_local(), moments['state'][0]['exp_avg'].to_local(), shard)"
    undisturbed = kernel.run(show).stdout
    assert kernel.run(f"%ddp resume one\n{show}").stdout.endswith(undisturbed)


def test_a_module_that_knows_its_rank_gets_the_new_one_and_a_load_rewinds_its_state(
    kernel, tmp_path
):
    (tmp_path / "place.py").write_text(
        "import os, random\nSIZE = int(os.environ['WORLD_SIZE'])\nchance = random.Random(0)"
    )
    kernel.run("sys.path.insert(0, os.getcwd()); import place\n%ddp save one")
    drawn = kernel.run(draw := "print(place.chance.random())").stdout
    assert kernel.run(f"%ddp load\n{draw}").stdout.endswith(drawn)
    said = kernel.run("%ddp resume -n 3\nassert place.SIZE == 3").stdout
    assert "Computed again on ranks 0-2: `place.SIZE`, `place.chance`." in said


def test_a_sharded_model_that_a_function_trained_and_returned(kernel):
    kernel.run(f"""{SHARD}{STEP}
def fit():
    net = fully_shard(nn.Linear(2, 4).to(device), mesh=mesh); its = torch.optim.Adam(net.parameters())
    for _ in range(3): go(net, its)
    return net, its
%ddp save --every 2
model, opt = fit()
%ddp save --every off""")
    undisturbed = kernel.run(SHOW).stdout
    assert kernel.run(f"%ddp resume auto-3\n{SHOW}").stdout.endswith(undisturbed)
    assert "back as `_kept.net`, `_kept.its`" in kernel.run("%ddp resume auto-2").stdout
    assert (
        kernel.run(f"model, opt = _kept.net, _kept.its; go(model, opt); {SHOW}").stdout
        == undisturbed
    )


def test_a_model_that_cannot_be_rebuilt_is_known_when_it_is_saved(kernel):
    kernel.run(
        f"{SHARD}{STEP}model = fully_shard(nn.Linear(2, 4 + os.system('true')).to(device), mesh=mesh)"
    )
    kernel.run("opt = torch.optim.Adam(model.parameters()); go(model, opt)")
    assert (
        "model: it has to be rebuilt, and its statement in cell" in kernel.run("%ddp save").stdout
    )
    said = kernel.fail("%ddp resume", "SaveError").traceback
    assert "`model` would not come back" in said and "Nothing was changed" in said
    said = kernel.fail("go(model, opt)\nif rank: os._exit(1)", "RankDied").traceback
    assert "but without model" in said and "loses" not in said


def test_a_rebuilt_model_that_differs_is_named(kernel, tmp_path):
    (tmp_path / "width").write_text("4")
    kernel.run(
        f"{SHARD}model = fully_shard(nn.Linear(2, int(open('width').read())).to(device), mesh=mesh); a = 1\n%ddp save one"
    )
    (tmp_path / "width").write_text("6")
    said = kernel.run("%ddp resume one\nprint(a, 'model' in dir())").stdout
    assert "now make another `model`" in said and "[6, 2]" in said and said.endswith("1 False\n")


def test_what_will_not_pickle_is_made_anew_and_said_to_be(kernel):
    kernel.run(
        "import csv, concurrent.futures as futures\nfile = open(f'{rank}.csv', 'w', newline='')\n"
        "writer = csv.writer(file); writer.writerow([1]); pool = futures.ThreadPoolExecutor(1)"
    )
    assert "so its statement makes it anew" in kernel.run("%ddp resume").stdout
    kernel.run("writer.writerow([pool.submit(int, 2).result()]); file.close()")
    kernel.run("assert open(f'{rank}.csv').read().split() == ['1', '2']")


@pytest.mark.parametrize("odd", ["net.pool = ThreadPoolExecutor(1)", "net = torch.jit.script(net)"])
def test_a_model_that_will_not_pickle_is_rebuilt_and_filled(kernel, odd):
    if "jit" in odd and kernel.run("hasattr(torch.jit, 'script')").text == "False\n":
        pytest.skip("this torch no longer has TorchScript")
    kernel.run(
        f"from concurrent.futures import ThreadPoolExecutor\n{STEP}net = nn.Linear(2, 2).to(device)\n"
        f"{odd}\nopt = torch.optim.Adam(net.parameters()); go(net, opt)\n%ddp save one"
    )
    undisturbed = kernel.run(show := "go(net, opt); print(net.bias.tolist())").stdout
    said = kernel.run(f"%ddp resume one\n{show}").stdout
    assert said.endswith(undisturbed) and "Not brought" not in said
    kernel.run("assert not hasattr(net, 'pool') or net.pool.submit(int).result() == 0")


def test_at_another_size_only_what_came_from_it_is_computed_again(kernel):
    kernel.run("""
import numpy; from torch.utils.data import DataLoader, DistributedSampler
class CFG: batch, seed = 12 // world_size, 3
data = numpy.random.default_rng().permutation(24 + CFG.seed - 3).tolist()
sampler = DistributedSampler(data, shuffle=False); sampler.set_epoch(4)
loader = DataLoader(data, CFG.batch, sampler=sampler); steps = 3 * len(loader)
total = torch.ones(1, device=device); dist.all_reduce(total); mean = total.item() / world_size
%rank 1 print(data)""")
    before = kernel.run("%rank 1 print(data)").stdout
    said = kernel.run("%ddp resume -n 3").stdout
    assert "Computed again on ranks 0-2: `CFG.batch`, `sampler`, `loader`, `steps`." in said
    assert "keep their old values: `mean`." in said and "Rank 2 gets rank 1's variables" in said
    kernel.run("assert (CFG.batch, steps, mean, sampler.epoch) == (4, 6, 1, 4)")
    kernel.run(
        "assert loader.sampler is sampler and loader.dataset is data and next(iter(sampler)) == rank"
    )
    assert kernel.run("%rank 1 print(data)").stdout == before


HIDDEN_IN_A_MODULE = """
import dataclasses, enum, functools, random, torch
from counting import counted
RNG = random.Random(0)
draw = RNG.random
bound = functools.partial(random.Random.random, RNG)
def by_default(rng=RNG, *, seen=[]): seen.append(0); return rng.random(), len(seen)
def counter():
    count = 0
    def tick():
        nonlocal count
        count += 1
        return count
    return tick
tick = counter()
@torch.no_grad()
def decorated(rng=RNG): return rng.random()
def warm(): warm.n += 1; return warm.n
warm.n = 0
class Ids:
    _last = 0
    @staticmethod
    def take(rng=RNG): Ids._last += 1; return Ids._last, rng.random()
    @classmethod
    def other(cls, rng=RNG): return rng.random()
@counted
def from_elsewhere(calls): return calls
REGISTRY = {'tick': counter()}
@dataclasses.dataclass
class Options:
    sizes: list = dataclasses.field(default_factory=list)
class Phase(enum.Enum):
    WARM = 1
    def __init__(self, _): self.seen = 0
def everything():
    Phase.WARM.seen += 1
    return (draw(), bound(), by_default(), tick(), decorated(), warm(), Ids.take(), Ids.other(),
        from_elsewhere(), REGISTRY['tick'](), Options(), Phase.WARM.seen)
"""
COUNTING = """
import functools
def counted(function):
    calls = 0
    @functools.wraps(function)
    def wrapper(*args):
        nonlocal calls
        calls += 1
        return function(*args, calls)
    return wrapper
"""


def test_what_the_functions_and_classes_of_a_module_hold_comes_back(kernel, tmp_path):
    (tmp_path / "hiding.py").write_text(HIDDEN_IN_A_MODULE)
    (tmp_path / "counting.py").write_text(COUNTING)
    kernel.run("sys.path.insert(0, os.getcwd()); import hiding; hiding.everything();")
    assert kernel.run("%ddp save one").text == "Saved step 0 as `one`.\n"
    expected = kernel.run(show := "print(hiding.everything(), hiding.RNG.random())").stdout
    for command in ("load", "resume", "load"):
        assert kernel.run(f"%ddp {command} one\n{show}").stdout.endswith(expected)


@pytest.mark.parametrize("between", ["", "%ddp save one\n%ddp resume one\n"], ids=["live", "saved"])
def test_a_failed_iteration_is_undone_in_decorators_and_metaclasses(kernel, tmp_path, between):
    (tmp_path / "warming.py").write_text(f"""{COUNTING}
class Single(type):
    made = {{}}
    def __call__(kind): return kind.made.setdefault(kind, super().__call__())
class Meter(metaclass=Single):
    n = 0
    @counted
    def add(self, calls):
        import tally
        self.n += 1; tally.n += 1
        return self.n, calls, tally.n""")
    (tmp_path / "tally.py").write_text("n = 0")
    kernel.run(f"sys.path.insert(0, os.getcwd()); import warming\n{DDP}bad = 2")
    loop = """for i in range(4):
    counts = warming.Meter().add()
    was = [p.requires_grad for p in net.parameters()]; net.requires_grad_(False)
    assert i != bad
    for p, on in zip(net.parameters(), was): p.requires_grad = on
    train(step + 1)"""
    kernel.fail(loop, "AssertionError")
    assert "may differ" not in kernel.run(f"{between}bad = None\n%ddp continue").stdout
    kernel.run("assert counts == (4, 4, 4) and all(p.requires_grad for p in net.parameters())")


def test_a_load_rewinds_an_average_of_shards_and_a_resume_keeps_a_loops_alias(kernel):
    kernel.run(f"""{SHARD}{STEP}model = nn.Linear(2, 4).to(device)
for part in (model,): fully_shard(part, mesh=mesh)
opt = torch.optim.Adam(model.parameters())
average = {{name: p.detach().clone() for name, p in model.named_parameters()}}""")
    train = """for _ in range(2):
    go(model, opt)
    for name, p in model.named_parameters(): average[name].lerp_(p.detach(), 0.5)
print(average['bias'].full_tensor().tolist())"""
    kernel.run(f"{train}\n%ddp save one")
    expected = kernel.run(train).stdout
    for command in ("load", "resume"):
        assert kernel.run(f"%ddp {command} one\n{train}").stdout.endswith(expected)
    kernel.run("assert part is model")


def test_a_cache_that_has_results_is_named(kernel, tmp_path):
    cached = "import functools\n@functools.cache\ndef {}(n): return [n]\n"
    (tmp_path / "caching.py").write_text(cached.format("theirs"))
    kernel.run(f"sys.path.insert(0, os.getcwd()); import caching\n{cached.format('ours')}")
    assert "cached" not in kernel.run("%ddp save one").text
    said = kernel.run("ours(1), caching.theirs(1)\n%ddp save one").text
    assert "ours" in said and "caching.theirs" in said and "computed again" in said, said


def test_a_log_keeps_its_name_and_its_handler_can_be_saved_again(kernel):
    kernel.run("""
import logging
log = open(f'log{rank}', 'w'); print('one', file=log, flush=True)
logger = logging.getLogger('mine'); logger.addHandler(logging.FileHandler(f'handled{rank}'))
%ddp save one
%ddp resume one""")
    kernel.run("print('two', file=log, flush=True); assert open(log.name).read() == 'one\\ntwo\\n'")
    assert kernel.run("%ddp save two").text == "Saved step 0 as `two`.\n"


def test_at_another_size_a_generator_that_is_seeded_by_rank_goes_on(kernel):
    seeded = "torch.Generator().manual_seed(100 + rank)"
    kernel.run(f"g = {seeded}\nparts = [{seeded}]")
    kernel.run("def draw(g): return torch.rand(1, generator=g, device='cpu').item()")
    kernel.run("draw(g), draw(parts[0])\n%ddp save one")
    kernel.run(f"""%ddp resume one -n 3
twin = {seeded}
if rank < 2: draw(twin)
assert draw(g) == draw(parts[0]) == draw(twin)""")


def test_the_users_modules_keep_their_state_and_a_change_is_said(kernel, tmp_path):
    module = tmp_path / "mine.py"
    module.write_text("SEEN = []\nclass Options: rate = 1\ndef f(): return 1\n")
    kernel.run("sys.path.insert(0, os.getcwd()); import mine; from mine import SEEN, f")
    kernel.run("SEEN.append(rank); mine.Options.rate = 2\n%ddp save one")
    assert "changed" not in kernel.run("%ddp resume").stdout
    kernel.run("assert mine.SEEN is SEEN and SEEN == [rank] and mine.Options.rate == 2")
    module.write_text("SEEN = []\nclass Options: rate = 30\ndef f(): return 20\n")
    assert "as they are now: `mine`." in kernel.run("%ddp resume one").stdout
    kernel.run("assert (f(), mine.Options.rate, SEEN) == (20, 30, [rank])")
    module.unlink()
    assert "needs the module `mine`" in kernel.fail("%ddp resume one", "SaveError").traceback
    kernel.run("f()")
