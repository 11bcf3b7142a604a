"""The simulator itself, under plain Python and torchrun."""

import subprocess

import pytest
from harness import SIMULATED, clean_environment

from ddpkernel.ports import Reservations

pytestmark = [
    pytest.mark.skipif(not SIMULATED, reason="needs the simulator"),
    pytest.mark.nccl_core,
]

PRELUDE = """
import os, sys, threading, torch, torch.distributed as dist
from torch import nn
rank = int(os.environ['RANK'])
device = torch.device(f'cuda:{rank}' if sys.argv[1] == 'nccl' else 'cpu')
if device.type == 'cuda': torch.cuda.set_device(device)
dist.init_process_group(sys.argv[1])
store = dist.FileStore('store', -1)
"""
TRAINING = """
from torch.distributed.fsdp import fully_shard
mesh = dist.device_mesh.init_device_mesh(device.type, (2,))
for wrap in (nn.parallel.DistributedDataParallel, lambda net: fully_shard(net, mesh=mesh)):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=False)
    batches, losses = torch.randn(2, 30, 4, 8)[rank].to(device), []
    for batch in batches:
        optimizer.zero_grad(); loss = model(batch).square().mean(); loss.backward(); optimizer.step()
        losses.append(loss.detach())
    if not rank: print([loss.item() for loss in losses], [b.tolist() for b in model.buffers()])
dist.barrier()
"""


def torchrun(folder, code, backend="nccl"):
    (folder / "script.py").write_text(f"{PRELUDE}{code}\nsys.stdout.flush(); os._exit(0)")
    (folder / "store").unlink(missing_ok=True)
    reservations = Reservations()
    port = reservations.hold("127.0.0.1")
    # A SIGTERM, on which torchrun ends its ranks.
    command = f"timeout 90 torchrun --nproc-per-node 2 --master-port {port} script.py {backend}"
    done = subprocess.run(
        command.split(), cwd=folder, env=clean_environment(), capture_output=True, text=True
    )
    reservations.close()
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_ddp_and_fsdp_train_as_on_gloo_to_every_digit(tmp_path):
    on_gpus = torchrun(tmp_path, TRAINING)
    assert len(on_gpus.splitlines()) == 2 and on_gpus == torchrun(tmp_path, TRAINING, "gloo")


def test_the_cpu_runs_ahead_and_an_abort_lets_queued_kernels_run_on_what_was_there(tmp_path):
    printed = torchrun(
        tmp_path,
        """
t = torch.ones(1, device=device); dist.all_reduce(t); t.item()
if rank: store.get('queued')
dist.all_reduce(t); later = t + 1
if not rank:
    print(torch.cuda.current_stream().query()); store.set('queued', ''); print(later.item())
    dist.all_reduce(t); later = t + 1
    dist.group.WORLD.abort(); print(later.item()); store.set('done', '')
store.get('done')""",
    )
    assert printed.split() == ["False", "5.0", "5.0"]


def test_a_graph_replays_its_collective_and_holds_up_an_abort(tmp_path):
    printed = torchrun(
        tmp_path,
        """
t = torch.ones(1, device=device); dist.all_reduce(t); graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph): dist.all_reduce(t); t += 1
graph.replay(); graph.replay(); value = t.item()
abort = threading.Thread(target=dist.group.WORLD.abort); abort.start(); abort.join(0.5)
held = abort.is_alive(); graph.reset(); abort.join()
if not rank: print(value, held)""",
    )
    assert printed.split() == ["11.0", "True"]


def test_a_bad_index_fails_a_later_call_and_every_one_after(tmp_path):
    printed = torchrun(
        tmp_path,
        """
rows = nn.Embedding(4, 4).to(device)(torch.tensor([9], device=device))
for call in (lambda: rows.sum().item(), lambda: torch.ones(1, device=device)):
    try: call()
    except RuntimeError as error: rank or print('device-side assert' in str(error))""",
    )
    assert printed.split() == ["True", "True"]
