"""The doctor's proof: two real ranks deadlock, train, fail and recover."""

import ast
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
from nbclient.exceptions import CellExecutionError

from ddpkernel.runner.client import Client

_SUM = "t = torch.ones(1, device=device); dist.all_reduce(t); assert t.item() == 2"
_FACTS = """%%rank 0
import debugpy.server.api
from ddpkernel.rank import patches
from ddpkernel.rank.compat import support
print((device.type, dist.get_backend(), len(patches.PATCHES), support.missing(thorough=True)))"""
_TRAINING = """
def build(wrap):
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)
    model = wrap(torch.nn.Sequential(*layers).to(device))
    return model, torch.optim.AdamW(model.parameters())
def step(model, optimizer, fault=lambda: None):
    optimizer.zero_grad()
    loss = model(torch.ones(2, 4, device=device) * (rank + 1)).square().mean()
    fault()
    loss.backward()
    optimizer.step()
def weights(model):
    return [getattr(p, "to_local", p.detach)().tolist() for p in model.parameters()]
def DDP(net):
    return torch.nn.parallel.DistributedDataParallel(net)
def FSDP2(net):
    from torch.distributed.fsdp import fully_shard
    mesh = dist.device_mesh.init_device_mesh(device.type, (2,))
    fully_shard(net[0], mesh=mesh)
    return fully_shard(net, mesh=mesh)
"""
_KINDS = ("DDP", "FSDP2")


class Check(NamedTuple):
    level: str  # ok, warning or failed
    name: str
    finding: str
    remedy: str = ""


def check(name: str, good: object, finding: str, remedy: str, level: str = "failed") -> Check:
    return Check("ok", name, finding) if good else Check(level, name, finding, remedy)


def _cells() -> dict[str, Any]:
    steps = {
        "two ranks": "import torch, torch.distributed as dist",
        "facts": _FACTS,
        "a collective": _SUM,
        "a deadlock": "if rank: dist.barrier()",
        "its repair": _SUM + _TRAINING,
    }
    for kind in _KINDS:
        steps[kind] = f"hurt, spared = build({kind}), build({kind}); step(*hurt); step(*spared)"
        steps[f"{kind} failure"] = "step(*hurt, lambda: 1 / rank)"
        steps[f"{kind} repair"] = (
            "for _ in range(2): step(*hurt); step(*spared)\n"
            "assert weights(hurt[0]) == weights(spared[0]), 'it differs from an undisturbed one'"
        )
    steps["probing"] = "%ddp stacks --native"
    cells = {name: nbformat.v4.new_code_cell(code) for name, code in steps.items()}
    for name in ("a deadlock", *(f"{kind} failure" for kind in _KINDS)):
        cells[name].metadata.tags = ["raises-exception"]
    return cells


def trial() -> Iterator[Check]:
    cells = _cells()
    notebook = nbformat.v4.new_notebook(cells=list(cells.values()))
    client = Client(notebook, ["--ranks=2"], 120, lambda _: None)
    try:
        with tempfile.TemporaryDirectory() as directory:
            client.execute(Path(directory, "doctor.ipynb"))
    except Exception as error:
        cause = client.stacks or str(error)
        if isinstance(error, CellExecutionError):
            cause = f"{error.ename}: {error.evalue}"
        remedy = "Fix what is named here and above. To rule out NCCL, set DDPKERNEL_BACKEND=gloo."
        yield Check("failed", list(cells)[client.index], cause, remedy)
    else:
        yield from _findings(cells)


def _findings(cells: dict[str, Any]) -> Iterator[Check]:
    def printed(name: str, stream: str = "stdout") -> str:
        return "".join(o.text for o in cells[name].outputs if o.get("name") == stream).strip()

    def errors(name: str) -> list[str]:
        return [output.ename for output in cells[name].outputs if "ename" in output]

    device, backend, patches, missing = ast.literal_eval(printed("facts"))
    yield Check("ok", "two ranks", f"started on {device} with {backend}, and summed correctly")
    for line in printed("two ranks", "stderr").splitlines():
        if (notice := line.partition("UserWarning: ")[2]) and notice not in missing:
            yield Check("warning", "start-up", notice)
    driver = next((str(p) for p in map(Path, ("/dev/nvidiactl", "/dev/kfd")) if p.exists()), "")
    if driver and device == "cpu":
        remedy = "Install a build of torch for them, and check CUDA_VISIBLE_DEVICES."
        yield Check("warning", "GPUs", f"there is {driver}, and torch uses no GPU", remedy)
    for sentence in missing:
        yield Check("warning", "patches", sentence)
    if not missing:
        yield Check(
            "ok", "patches", f"none of the {patches} to torch, IPython and Python is missing"
        )
    remedy = "Try another version of torch."
    found = errors("a deadlock") == ["CollectiveDeadlock"]
    outcome = "diagnosed and repaired" if found else "missed"
    yield check("recovery", found, f"a planted deadlock was {outcome}", remedy)
    for kind in _KINDS:
        found = errors(f"{kind} failure") == ["ZeroDivisionError"]
        finding = "a model failed, was repaired, and trained on to an undisturbed one's weights"
        yield check(kind, found, finding if found else "a planted error was misreported", remedy)
    problem = printed("probing").partition("could not be read from outside: ")[2]
    finding = "can't be read" if problem else "can be read"
    yield check("C++ frames", not problem, finding, problem, "warning")
