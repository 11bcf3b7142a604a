"""Deaths and resizes in training, judged against an undisturbed run. The benchmark runs more."""

import ast
import random
import re

from harness import IMPORTS

WRAPS = {
    "DDP": "model = DDP(net, bucket_cap_mb=1e-4)",
    "ZeRO": "model = DDP(net)\nfrom torch.distributed.optim import ZeroRedundancyOptimizer\n"
    "Adam = lambda parameters, **options: ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, **options)",
    "FSDP2": "from torch.distributed.fsdp import fully_shard\n"
    "mesh = dist.device_mesh.init_device_mesh(device.type, (world_size,))\n"
    "fully_shard(net[0], mesh=mesh); model = fully_shard(net, mesh=mesh)",
    "FSDP1": "from torch.distributed.fsdp import FullyShardedDataParallel as FSDP\n"
    "net[0] = FSDP(net[0], device_id=device); model = FSDP(net, device_id=device)",
    "FSDP1, original parameters": "from torch.distributed.fsdp import FullyShardedDataParallel as FSDP\n"
    "model = FSDP(net, device_id=device, use_orig_params=True)",
    "tensor parallel": "from torch.distributed.tensor import parallel\n"
    "mesh = dist.device_mesh.init_device_mesh(device.type, (world_size,)); mine = slice(None)\n"
    "model = parallel.parallelize_module(net, mesh, {'0': parallel.ColwiseParallel(), '2': parallel.RowwiseParallel()})",
}
BUILD = """
torch.manual_seed(0); warnings.simplefilter('ignore')
net = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 3)).to(device)
Adam, share = torch.optim.AdamW, 12 // world_size
mine = slice(rank * share, (rank + 1) * share)
{}
opt = Adam(model.parameters(), lr=0.01); sched = torch.optim.lr_scheduler.ExponentialLR(opt, 0.98)
step, losses = 0, []
def train(until, fault=lambda: None):
    global step
    while step < until:
        fault()
        x = torch.randn(12, 5, device=device)[mine]
        opt.zero_grad(); loss = (model(x) - 1).square().mean(); loss.backward(); opt.step(); sched.step()
        losses.append(loss.item()); step += 1
def state():
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)).values()
    return [step, len(losses), sched.last_epoch, *(x for w in weights for x in w.flatten().tolist())]
"""


def build(kernel, kind, size):
    kernel.run(f"%ddp restart -n {size} --save-every off\n{IMPORTS}")
    kernel.run(BUILD.format(WRAPS[kind]))


def state_at(kernel, step):
    shown = kernel.run(f"train({step}); found = state()\n%rank 0 print(found)").stdout
    return ast.literal_eval(shown.removeprefix("[rank 0] "))


def resumed_at(cell):
    return int(re.search(r"Resumed at step (\d+)", cell.stdout)[1])


def die_and_resume(kernel, victim, step, until):
    """Checks what the error promised, and returns the step that the resume reached."""
    fault = f"lambda: rank == {victim} and step == {step} and os._exit(1)"
    said = kernel.fail(f"train({until}, {fault})", "RankDied").traceback
    # A death may come before the cell's first save is written. An earlier one has no loop to go on.
    command = "resume" if "from the save `before-all`" in said else "continue"
    lost = re.search(rf"`%ddp {command}` rebuilds all ranks .*, and loses (no|\d+) step", said)
    assert lost, said
    reached = resumed_at(kernel.run("%ddp resume"))
    assert reached == step - int(lost[1].replace("no", "0")), said
    return reached


def disturb(kernel, kind, count, seed=0):
    """Each round has a death, after which all is equal bit for bit. A resize ends it."""
    chance, ends = random.Random(f"{kind} {seed}"), range(10, 10 * count + 11, 10)
    build(kernel, kind, 3 if kind != "tensor parallel" else 2)
    undisturbed = {end: state_at(kernel, end) for end in ends}
    size = int(kernel.run("world_size").text)
    build(kernel, kind, size)
    kernel.run(f"%ddp save before-all\n%ddp save --every {chance.randint(2, 4)}")
    for end in ends[:-1]:
        die_and_resume(kernel, chance.randrange(size), end - chance.randint(1, 8), end)
        kernel.run(f"%ddp load {newest(kernel)}")  # its generators are as an undisturbed run's
        assert state_at(kernel, end) == undisturbed[end]
    kernel.run(f"%ddp resume -n {chance.choice([1, 4] if 'FSDP1' not in kind else [2, 4])}")
    differences = [
        abs(a - b) for a, b in zip(state_at(kernel, ends[-1]), undisturbed[ends[-1]], strict=True)
    ]
    return max(differences)


def newest(kernel):
    return re.search(r"\n((auto|before)-\S+)", kernel.run("%ddp load --list").text)[1]
