"""What watching for mistakes costs, and how many publicly reported ones it catches."""

import statistics
import tempfile
from pathlib import Path

from harness import IMPORTS, Kernel
from mistakes import SETUP, training_warnings
from notebook_runs import attempt, write

# Whole runs vary by more than the cost, so the watcher's own calls are timed.
COST = """
import time
from ddpkernel.rank.watch.forwards import Forwards
from ddpkernel.rank.watch.watcher import Watcher
spent = {{"step": 0.0, "end": 0.0}}
def timed(real, part):
    def call(*args):
        start = time.perf_counter()
        try: return real(*args)
        finally: spent[part] += time.perf_counter() - start
    return call
from ddpkernel.rank.watch.progress import Progress
Progress._note_loss = timed(Progress._note_loss, "step")
Forwards._note = timed(Forwards._note, "step")
for name, part in (("step_begins", "step"), ("step_ends", "step"), ("end_cell", "end")):
    setattr(Watcher, name, timed(getattr(Watcher, name), part))
model = DDP(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range({layers}))))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
"""
STEPS = """
spent.update(step=0, end=0); start = time.perf_counter()
for _ in range({steps}): opt.zero_grad(); model(torch.randn(32, 1024) + rank).mean().backward(); opt.step()
step = (time.perf_counter() - start) / {steps}
"""


def watch():
    for layers, steps in ((8, 50), (96, 2)):
        with Kernel(2) as kernel:
            kernel.run(IMPORTS + "\n" + COST.format(layers=layers))
            rounds = []
            for _ in range(3):
                kernel.run(STEPS.format(steps=steps))
                said = kernel.run(f"%rank 0 print(step, spent['step'] / {steps}, spent['end'])")
                rounds.append([1000 * float(word) for word in said.stdout.split()[-3:]])
        step, own, end = map(statistics.median, zip(*rounds, strict=True))
        print(f"{layers} layers: {own:.2f} ms of a {step:.0f} ms step, and {end:.1f} ms at the end")


def million_steps():
    """Memory, while the panel and the watcher follow a long run."""
    with Kernel(1) as kernel:
        kernel.run(f"{IMPORTS}\nw = torch.ones(1, requires_grad=True); opt = torch.optim.SGD([w])")
        code = (
            "for i in range(10**6):\n    w.sum().backward(); opt.step()\n    i % 10**5 or print(i)"
        )
        cell = kernel.send(
            "execute_request", {"code": code, "silent": False}, metadata={"cellId": "c"}
        )
        for step in (100_000, 900_000):
            kernel.until(lambda step=step: f"{step}\n" in cell.stdout, 1000)
            size = sum(process.memory_full_info().pss for process in kernel.processes())
            print(f"At step {step:,}, all processes hold {size / 1e6:.1f} MB")


TRAIN = "\nepoch(model, loader)"
WRAP = "FSDP({}, device_id=torch.device('cpu'){})"
SPLIT = "for x in data.tensors[0][rank::world_size].split(8 // world_size):\n    opt.zero_grad(); "
# By GitHub repository and issue number. Each is the report's mechanism, on a small model.
REPORTS = {
    "pytorch/pytorch#104336": "model.double().float()" + TRAIN,  # a cast, for its move to the CPU
    "pytorch/pytorch#136009": """
scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** (rank + 1))
for x, in loader:
    opt.zero_grad(); scaler.scale(model(x).mean()).backward(); scaler.step(opt); scaler.update()
""",
    "pytorch/pytorch#128949": """
net = mlp(); net[0].spare = nn.Linear(1, 1); model = DDP(net); opt = sgd(model)
epoch(model, [next(iter(loader))])
""",
    "pytorch/pytorch#12603": "model.module[0].weight = nn.Parameter(torch.eye(8)); opt = sgd(model)\n"
    "epoch(model, [next(iter(loader))])",
    "pytorch/torchtitan#166": """
from torch.distributed.fsdp import ShardingStrategy
torch.manual_seed(rank)
"""
    + f"model = {WRAP.format('nn.Linear(8, 2)', ', sharding_strategy=ShardingStrategy.NO_SHARD')}"
    + "; opt = sgd(model)"
    + TRAIN,
    "coqui-ai/Trainer#144": "epoch(model, DataLoader(data, 2, shuffle=True))",
    "openspeech-team/openspeech#149": "epoch(model, DataLoader(data, batch_sampler=torch.arange(64).view(8, 8).tolist()))",
    "NVlabs/LongLive#71": "epoch(model, DataLoader(data, 4, sampler=DistributedSampler(data, seed=977 * rank)))",
    "pytorch/pytorch#31771": "for _ in range(3): epoch(model, loader)",
    "mehta-lab/VisCy#408": """
class Own:
    def __iter__(self): return iter(torch.randperm(64, generator=torch.Generator().manual_seed(rank)).view(8, 8).tolist())
for _ in range(3): epoch(model, DataLoader(data, batch_sampler=Own()))
""",
    "TensorAuto/OpenTau#498": "torch.manual_seed(1234 + rank); _ = random_split(data, [60, 4])",
    "DLLXW/baby-llama2-chinese#56": "if rank == 0: torch.save(model.module.state_dict(), 'm.pt')\nelse: torch.save(model.state_dict(), 'm.pt')",
    "MLI-lab/DeepDeWedge#41": "for i in range(9): torch.save(data[i], f'item{i}.pt')",
    "huggingface/accelerate#3256": f"net = mlp(); opt = sgd(net); model = {WRAP.format('net', '')}"
    + TRAIN,
    "pytorch/pytorch#149205": """
model = fully_shard(mlp(), mesh=mesh, reshard_after_forward=False); model(torch.ones(8))
opt = sgd(model)"""
    + TRAIN,
    "ByteDance-Seed/VeOmni#118": """
net = mlp(); net[2].bias = None
for p in net.parameters(): nn.init.zeros_(p)
model = fully_shard(net, mesh=mesh); opt = sgd(model)"""
    + TRAIN,
    "huggingface/transformers#25686": "nn.init.constant_(model.module[0].weight, torch.nan)"
    + TRAIN,
    "huggingface/transformers#34242": SPLIT
    + "model(x)[x[:, 0] > -0.5].square().nanmean().backward(); opt.step()",
    "modelscope/ms-swift#10150": SPLIT
    + """own = model(x)
    parts = [torch.empty_like(own) for _ in range(world_size)]
    dist.all_gather(parts, own.detach()); parts[rank] = own; z = torch.cat(parts)
    (z @ z.T).logsumexp(1).mean().backward(); opt.step()
""",
    "vturrisi/solo-learn#229": SPLIT
    + "z = model(x); (z @ z.T).logsumexp(1).mean().backward(); opt.step()",
}


def reports():
    caught = {"a warning": 0, "--same": 0, "nothing": 0}
    with tempfile.TemporaryDirectory() as directory, Kernel(2, cwd=directory) as kernel:
        for name, code in REPORTS.items():
            kernel.run("%reset -f")
            kernel.run(IMPORTS + SETUP)
            said = training_warnings(kernel.run(code))
            by = "a warning" if said else "nothing"
            if code.startswith(SPLIT):  # only these train on the same batches at each size
                write(Path(directory) / "n.ipynb", IMPORTS + SETUP, code)
                _, report = attempt(
                    "ddpkernel", "run", "n.ipynb", "-n", "1,2", "--same", cwd=directory
                )
                by = "--same" if "differs between" in report else by
            caught[by] += 1
            print(name, "is caught by", by, *said)
    print(caught)


BENCHMARKS = (watch, million_steps, reports)
