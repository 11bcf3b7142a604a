"""What a save costs beside torch's own, and whether deaths and resizes leave an undisturbed run."""

import os
import tempfile
import time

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
%ddp save --every 1000000
handlers = get_ipython().kernel._saves; real = handlers._stage_automatically
def timed(*args):
    global t, grown
    __import__('ctypes').CDLL(None).malloc_trim(0)
    before, t = psutil.Process().memory_info().rss, time.perf_counter(); real(*args)
    t, grown = time.perf_counter() - t, psutil.Process().memory_info().rss - before
handlers._stage_automatically = timed
step(); del handlers._stage_automatically; opt.zero_grad()
%rank 0 print(t)
%ddp save --every off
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


BENCHMARKS = (save_cost, deaths)
