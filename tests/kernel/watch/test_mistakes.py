from importlib import metadata

import pytest
from harness import IMPORTS, Kernel
from mistakes import SETUP, training_warnings

TRAIN = "\nepoch(model, loader)"
POISONED = "batches = [(x * (torch.nan if (rank, i) == (1, 3) else 1),) for i, (x,) in enumerate(loader)]\n"
IN_FOURTH = "steps = iter(range(99))\ndef poison(t): return t * (torch.nan if (next(steps), rank) == (3, 1) else 1)\n"
MISTAKES = {
    "inner module": ("epoch(model.module, loader)", "replicas of `model`", "0.weight", "`.module`"),
    "cast": (
        "model.module.double(); epoch(model, [(x.double(),) for x, in loader])",
        "drifted apart (rank 0 / rank 1)",
        "cast",
    ),
    "new layer": (
        "torch.manual_seed(1); model.module.append(nn.Linear(2, 2, device=device)); opt = sgd(model)"
        + TRAIN,
        "3.weight",
        "wrap it again",
    ),
    "unfrozen": (
        "net = mlp(); net[0].requires_grad_(False); model = DDP(net); net.requires_grad_()\n"
        "opt = sgd(model)" + TRAIN,
        "0.weight",
        "wrap it again",
    ),
    "unused layer": (
        "net = mlp(); net[0].spare = nn.Linear(1, 1, device=device); model = DDP(net); opt = sgd(model)\n"
        "epoch(model, [next(iter(loader))]); del model",
        "find_unused_parameters",
    ),
    "rate by rank": ("opt = sgd(model, 0.1 * (rank + 1))" + TRAIN, "learning rate differs"),
    "clipped on one": (
        "epoch(model, loader, lambda: rank or nn.utils.clip_grad_norm_(model.parameters(), 0.01))",
        "on only some ranks",
    ),
    "same batches": ("epoch(model, DataLoader(data, 4))", "same batches", "DistributedSampler"),
    "same batches, sharded": (
        "model = fully_shard(mlp(), mesh=mesh); opt = sgd(model); epoch(model, DataLoader(data, 4))",
        "same batches",
    ),
    "same order": ("for e in range(3): epoch(model, loader)", "set_epoch"),
    "same order, with workers": (
        "loader = DataLoader(data, 2, sampler=sampler, num_workers=1)\n"
        "for e in range(3): epoch(model, loader)",
        "set_epoch",
    ),
    "seeds differ": ("sampler.seed = rank" + TRAIN, "overlap", "same seed"),
    "split": ("torch.seed(); _ = random_split(data, [48, 16])", "random_split", "validation"),
    "torch.save": ("torch.save(model.state_dict(), 'w.pt')", "w.pt", "%%rank 0"),
    "open": ("with open('log.txt', 'w') as f: f.write('x')", "log.txt"),
    "pathlib": ("import pathlib; pathlib.Path('p.txt').write_text('x')", "p.txt"),
    "safetensors": (
        "from safetensors.torch import save_file; save_file(model.state_dict(), 'w.safetensors')",
        "w.safetensors",
    ),
    "optimizer first": (
        "model = mlp(); opt = sgd(model); fully_shard(model, mesh=mesh)" + TRAIN,
        "`opt`",
        "nothing is learning",
    ),
    "NaN input": (POISONED + "epoch(model, batches)", "step 4 on rank 1, in the input"),
    "NaN output": (
        IN_FOURTH + "model.module[1].register_forward_hook(lambda m, i, o: poison(o))" + TRAIN,
        "step 4 on rank 1, in the output",
    ),
    "NaN gradient": (
        IN_FOURTH + "epoch(lambda x: poison(model(x)), loader)",
        "step 4 on rank 1, in the gradient",
    ),
    "NaN input, sharded": (
        POISONED + "model = fully_shard(mlp(), mesh=mesh); opt = sgd(model); epoch(model, batches)",
        "step 4 on rank 1, in the input",
    ),
}
HEALTHY = {
    "epochs": "for e in range(3): sampler.set_epoch(e); epoch(model, loader)",
    "no shuffle": "sampler.shuffle = False\nfor e in range(3): epoch(model, loader)",
    "evaluation": """
held_out = DataLoader(data, 4, sampler=DistributedSampler(data))
for e in range(3):
    sampler.set_epoch(e); epoch(model, loader)
    with torch.no_grad(): [model(x.to(device)) for x, in [*held_out, *DataLoader(data, 4)]]
""",
    "one batch": "epoch(model, [data[:4]] * 9)",
    "ensemble": "model = nn.Linear(8, 2, device=device); opt = sgd(model, rank + 1); epoch(model, DataLoader(data, 4))",
    "BatchNorm": "model = DDP(mlp().append(nn.BatchNorm1d(2, device=device))); opt = sgd(model)"
    + TRAIN,
    "accumulation": """
for i, (x,) in enumerate(loader):
    with (model.no_sync() if i % 2 == 0 else torch.enable_grad()): model(x.to(device)).sum().backward()
    if i % 2: opt.step(); opt.zero_grad()
""",
    "local SGD by hand": """
for i, (x,) in enumerate(loader):
    with model.no_sync(): epoch(model, [(x,)])
    if i % 3 == 2:
        for p in model.parameters(): dist.all_reduce(p.data); p.data /= world_size
""",
    "local SGD, with synced steps between": """
for i, (x,) in enumerate(loader):
    with (torch.enable_grad() if i % 2 else model.no_sync()): epoch(model, [(x,)])
""",
    "join": "with model.join(): epoch(model, list(loader)[: 3 + 4 * rank])",
    "ZeRO": """
from torch.distributed.optim import ZeroRedundancyOptimizer as Zero
opt = Zero(model.parameters(), torch.optim.Adam, lr=0.1); epoch(model, loader)
""",
    "overflow": """
scaler = torch.amp.GradScaler(device.type, init_scale=2.0**127, backoff_factor=2.0**-30)
for x, in loader:
    opt.zero_grad(); scaler.scale(model(x.to(device) * 9).square().sum() * 9).backward()
    scaler.step(opt); scaler.update()
assert scaler.get_scale() < 2.0**127
""",
    "FSDP2": "model = fully_shard(mlp(), mesh=mesh); opt = sgd(model)" + TRAIN,
    "tensor parallel": """
from torch.distributed.tensor.parallel import *
model = parallelize_module(mlp(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
opt = sgd(model); epoch(model, DataLoader(data, 4))
""",
    "pipeline": """
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
part = nn.Linear(8, 8, device=device); opt = sgd(part)
schedule = ScheduleGPipe(PipelineStage(part, rank, world_size, device), 2, nn.MSELoss())
for x, in DataLoader(data, 8):
    x = x.to(device); opt.zero_grad(); schedule.step(*([x] if rank == 0 else []), target=x); opt.step()
""",
    "one group each": """
own = [dist.new_group([r]) for r in range(world_size)][rank]
model = DDP(mlp(), process_group=own); opt = sgd(model, rank + 1); epoch(model, DataLoader(data, 4))
""",
    "two optimizers": """
opt, other = sgd(model.module[0]), sgd(model.module[2])
epoch(model, loader, lambda: (other.step(), other.zero_grad()))
""",
    "seeded split": "_ = random_split(data, [48, 16], torch.Generator().manual_seed(0))",
    "own shard split": "torch.seed(); _ = random_split(TensorDataset(torch.randn(64)), [48, 16])",
    "files": """
open("all.txt", "a").close(); open(f"{rank}.txt", "w").close(); open(os.devnull, "w").close()
if rank == 0: torch.save(model.state_dict(), "w.pt")
""",
    "checkpoint": """
import torch.distributed.checkpoint as dcp
dcp.save(model.state_dict(), checkpoint_id="dcp")
""",
}


@pytest.fixture
def healthy(two):
    two.run(SETUP)
    return two


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_earns_one_warning_with_its_line(healthy, name):
    code, *words = MISTAKES[name]
    cell = healthy.run(code)
    (warning,) = training_warnings(cell)
    assert [word for word in words if word not in warning] == [], warning
    assert "line " in cell.stderr
    assert not training_warnings(healthy.run("1"))


@pytest.mark.parametrize("name", HEALTHY)
def test_what_is_healthy_earns_none(healthy, name):
    if name == "pipeline" and metadata.version("torch").startswith("2.9."):
        pytest.skip("torch 2.9's pipelines crash on gloo, also under torchrun")
    assert not training_warnings(healthy.run(HEALTHY[name]))


def test_its_place_is_a_line_that_the_user_wrote(healthy):
    healthy.run("%%rank 0\nopen('saver.py', 'w').write('import torch\\ntorch.save(1, \"s.pt\")')")
    assert 'saver.py, line 2: torch.save(1, "s.pt")\n' in healthy.run("%run saver.py").stderr
    assert healthy.run("%time torch.save(1, 't.pt')").stderr.endswith("  at line 1\n")


def test_pythons_filters_govern_it(healthy):
    cell = "with warnings.catch_warnings():\n  warnings.filterwarnings({})\n  torch.save(1, 'w.pt')"
    ours = "category=ddpkernel.TrainingWarning"
    assert not training_warnings(healthy.run(cell.format(f"'ignore', {ours}")))
    assert not training_warnings(healthy.run(cell.format("'ignore', '.*all write'")))
    assert training_warnings(healthy.run(cell.format("'ignore', 'something else'")))
    assert training_warnings(healthy.run(cell.format("'error'")))
    assert healthy.attempt(cell.format(f"'error', {ours}")).ename == "TrainingWarning"
    healthy.check_group()


def test_a_long_cell_is_told_while_it_runs(healthy):
    cell = healthy.submit("batches = list(loader)\nwhile True: epoch(model.module, batches)")
    healthy.until(lambda: "drifted apart" in cell.text, 30)
    healthy.interrupt()
    assert len(training_warnings(healthy.finish(cell))) == 1


def test_watching_changes_nothing_and_can_be_switched_off(healthy, tmp_path):
    code = """
torch.manual_seed(1); epoch(model, DataLoader(data, 4, shuffle=True))
print([p.tolist() for p in model.parameters()], torch.rand(1).item())
"""
    watched = healthy.run(code)
    with Kernel(cwd=tmp_path) as other:
        for cell in ("%ddp start -n 2 --no-watch", IMPORTS, SETUP):
            other.run(cell)
        unwatched = other.run(code)
    assert watched.stdout == unwatched.stdout
    assert training_warnings(watched)
    assert not training_warnings(unwatched)


def test_compare_names_the_odd_rank_and_sees_modes_and_classes(four):
    four.run(SETUP + TRAIN)
    assert "differ" not in four.run("%ddp compare").text
    four.run("%%rank 2\nmodel.module[0].eval(); model.module[1] = nn.ReLU()")
    report = four.run("%ddp compare").text
    assert "rank 2" in report.splitlines()[0]
    assert "0.training" in report
    assert "ReLU" in report
