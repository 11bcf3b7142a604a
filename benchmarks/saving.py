"""What a save costs beside torch's own, and whether deaths and resizes leave an undisturbed run."""

import os
import tempfile
import time
from pathlib import Path

import resumes
from figures import in_turn, show
from harness import IMPORTS, PRELOADED, Kernel

# With Adam's two moments, 1 GB.
STATE = """
import psutil, resource, shutil, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
net = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(20)))
model = {}
opt = torch.optim.Adam(model.parameters())
def step(): opt.zero_grad(); model(torch.ones(2048)).sum().backward(); opt.step()
step(); opt.zero_grad()
def local(): return [getattr(t, '_local_tensor', t).detach() for p in model.parameters() for t in (p, *opt.state[p].values())]
def bare(): dcp.save(dict(zip(('model', 'opt'), get_state_dict(model, opt))), checkpoint_id='bare')
"""
WRAPS = {"DDP": "DDP(net)", "FSDP2": "fully_shard(nn.Sequential(*map(fully_shard, net)))"}
COPY = "__import__('ctypes').CDLL(None).malloc_trim(0); dist.barrier(); t = time.perf_counter(); c = [x.clone() for x in local()]\n"
COPY += "t = time.perf_counter() - t; del c\n%rank 0 print(t)"
STALL = """
def saver(): return get_ipython().kernel._saves.saver
def timed():
    global t, grown
    __import__('gc').collect(); __import__('ctypes').CDLL(None).malloc_trim(0)
    before, t = psutil.Process().memory_info().rss, time.perf_counter(); copy = saver().copy(None)
    t, grown = time.perf_counter() - t, psutil.Process().memory_info().rss - before
dist.barrier(); timed()
%rank 0 print(t)
"""


def save_cost():
    for kind, wrap in WRAPS.items():
        with tempfile.TemporaryDirectory() as directory, Kernel(2, cwd=directory) as kernel:
            kernel.run(IMPORTS + STATE.format(wrap))

            def seconds(code, kernel=kernel):
                kernel.run("%rank 0 for_ = [shutil.rmtree(d, True) for d in ('bare', 'ddp-saves')]")
                began = time.perf_counter()
                kernel.run(code)
                return time.perf_counter() - began

            def printed(code, kernel=kernel):
                return float(kernel.run(code).stdout.split()[-1])

            show(
                f"Saving 1 GB, {kind}",
                in_turn(5, ddpkernel=lambda: seconds("%ddp save"), dcp=lambda: seconds("bare()")),
            )
            show(
                f"The stall, {kind}",
                in_turn(5, ddpkernel=lambda: printed(STALL), copy=lambda: printed(COPY)),
            )
            share = printed("%rank 0 print(grown / sum(x.nbytes for x in local()))")
            print(f"  It holds {share:.2f} of the rank's own state meanwhile")


LORA = """
import numpy
base = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24))).requires_grad_(False)
model = DDP(nn.Sequential(base, nn.Linear(1024, 8), nn.Linear(8, 1024)))
opt = torch.optim.Adam(p for p in model.parameters() if p.requires_grad)
def step(): opt.zero_grad(); model(torch.ones(1024)).sum().backward(); opt.step()
data = numpy.random.default_rng(0).random(125_000_000); step()
"""


def timed(kernel, code):
    began = time.perf_counter()
    kernel.finish(cell := kernel.submit(code), 600)
    assert not cell.ename, cell.traceback
    return time.perf_counter() - began


def second_save():
    """Of adapters on a frozen base of 100 MB, beside 1 GB of data."""
    with tempfile.TemporaryDirectory() as directory, Kernel(2, cwd=directory) as kernel:
        kernel.run(IMPORTS + LORA)
        files = {}
        for name in ("first", "second"):
            before, seconds = sum(files.values()), timed(kernel, f"step()\n%ddp save {name}")
            files |= {p.stat().st_ino: p.stat().st_size for p in Path(directory).rglob("*")}
            print(
                f"The {name} save: {(sum(files.values()) - before) / 1e6:.1f} MB, {seconds:.2f} s"
            )


def resume_cost():
    with (
        tempfile.TemporaryDirectory() as directory,
        Kernel(2, cwd=directory, PYTHONPATH=PRELOADED) as kernel,
    ):
        for seconds in (0, 10):
            resumes.build(kernel, "DDP", 2)
            kernel.run(f"data = time.sleep({seconds}) or torch.ones(9)\ntrain(3)")
            print(
                f"Resuming DDP after {seconds} s of preprocessing: {timed(kernel, '%ddp resume'):.2f} s"
            )
        for count in (100_000, 1_000_000):
            kernel.run(f"%ddp restart\nclass Row: pass\nrows = [Row() for _ in range({count})]")
            kernel.run("for at, row in enumerate(rows): row.at, row.text = at, str(at)")
            save, resume = (
                timed(kernel, "%ddp save many"),
                timed(kernel, "%ddp restart\n%ddp resume many"),
            )
            print(f"{count:,} objects: saved in {save:.2f} s, and resumed in {resume:.2f} s")


def deaths():
    """Any difference from the undisturbed run, at the same size, ends it with an AssertionError."""
    each = int(os.environ.get("DEATHS", 60)) // len(resumes.WRAPS)
    with (
        tempfile.TemporaryDirectory() as directory,
        Kernel(cwd=directory, PYTHONPATH=PRELOADED) as kernel,
    ):
        for kind in resumes.WRAPS:
            difference = resumes.disturb(kernel, kind, each, seed=1)
            print(
                f"{kind}: {each} deaths, all as undisturbed. After a resize, within {difference:.1g}"
            )


BENCHMARKS = (save_cost, second_save, resume_cost, deaths)
