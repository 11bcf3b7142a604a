"""The panel, `%ddp runs`, and sweeps that start each trial from one save."""

import csv
import json
import re
from importlib import metadata

import pytest
from harness import IMPORTS, NCCL, Kernel
from notebook_runs import attempt, torchrun, write

from ddpkernel.protocol.events import IS_THE_PANEL
from ddpkernel.runner.check import Tolerance, differences

BUILD = """
torch.manual_seed(0); net = nn.Linear(2, 1).to(device); model = DDP(net)
opt, x = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), torch.ones(2, device=device) + rank
def loss_of(value): return model(x).sum() * 0 + value
def step(): opt.zero_grad(); model(x).square().sum().backward(); opt.step()
"""
SWEEP = """
results = {}
for lr in (0.01, 0.02, 0.01):
    %ddp load base model opt
    opt.param_groups[0]['lr'] = lr
    schedule = torch.optim.lr_scheduler.StepLR(opt, 2)
    for i in range(5):
        step(); schedule.step()
    results[len(results)] = net.bias.item()
"""
HELD = """
from torch.distributed.fsdp import fully_shard
torch.manual_seed(0); mesh = dist.device_mesh.init_device_mesh(device.type, (world_size,))
class Holder: pass
own, scale, seen = Holder(), nn.Parameter(torch.ones(1, device=device)), []
own.net = inner = fully_shard(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).to(device), mesh=mesh)
state = {'opt': torch.optim.Adam(inner.parameters(), 0.1), 'other': torch.optim.SGD([scale], 0.1)}
alias, other = [seen], state['other']
def fit():
    loss = (inner(torch.stack([x, 2 * x])) * scale).exp().sum(); loss.backward()
    state['opt'].step(); other.step(); seen.append(loss.item())
fit()
"""
TRIALS = """
for trial in range(2):
    %ddp load base own state scale seen
    fit(); fit(); inner.eval(); scale.requires_grad_(False)
    results['trial', trial] = list(alias[0]), scale.item()
assert results['trial', 0] == results['trial', 1], results
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def shared(folder):
    write(folder / "nb.ipynb", IMPORTS + BUILD, "step()")
    with Kernel(2, cwd=folder, JPY_SESSION_NAME=str(folder / "nb.ipynb")) as kernel:
        yield kernel


@pytest.fixture
def kernel(shared):
    shared.run(IMPORTS + BUILD)
    return shared


def last_runs(kernel, count):
    """Their rows, by the headings."""
    last = int(re.findall(r"(?m)^(\d+)  ", kernel.run("%ddp runs").text)[-1])
    [data] = kernel.run(f"%ddp runs {last - count + 1}-{last}").data
    header, *rows = re.findall(r"<tr>(.*?)</tr>", data["text/html"])
    cells = [re.findall(r">([^<]*)</t[hd]>", row) for row in (header, *rows)]
    return [dict(zip(cells[0], row, strict=True)) for row in cells[1:]], data["text/html"]


@pytest.mark.nccl_core
@pytest.mark.parametrize(
    ("body", "loss", "label"),
    [
        (
            "loss = loss_of(1 + rank); loss.backward(); loss.detach().mul_(9); opt.step()",
            "1.5",
            "loss<",
        ),
        (
            "for _ in range(4): (loss_of(2) / 4).backward()\n    opt.step()",
            "2",
            "(sum of 4 backwards)",
        ),
        (
            "scaler.scale(loss_of(3)).backward(); scaler.step(opt); scaler.update()",
            "3",
            "(unscaled)",
        ),
        (
            "loss_of(4).backward(); opt.step(); loss_of(5).backward(); other.step()",
            "4, 5",
            "of other",
        ),
    ],
)
def test_the_loss_is_the_mean_of_the_ranks_and_is_labelled(kernel, body, loss, label):
    kernel.run("scaler, other = torch.amp.GradScaler(device.type), torch.optim.SGD([x])")
    kernel.run(f"for i in range(7):\n    {body}")
    [run], html = last_runs(kernel, 1)
    assert (run["steps"], run["last loss"], run["ended"]) == (
        "7",
        loss,
        "finished",
    ) and label in html


def test_a_continued_run_is_one_run(kernel):
    kernel.fail("bad = 3\nfor i in range(8):\n    1 / (bad - i); step()", "ZeroDivisionError")
    [before], _ = last_runs(kernel, 1)
    kernel.run("bad = -1\n%ddp continue")
    [after], _ = last_runs(kernel, 1)
    assert (before["steps"], before["ended"]) == ("3", "failed with ZeroDivisionError")
    assert (after["run"], after["steps"], after["ended"]) == (before["run"], "8", "finished")


@pytest.mark.nccl_core
def test_a_sweep_starts_each_trial_from_one_point_and_the_runs_outlast_the_kernel(kernel, folder):
    kernel.run("step()")
    kernel.run("%ddp save base")
    kernel.run(SWEEP + "assert results[0] == results[2] != results[1], results\n%ddp save end")
    runs, _ = last_runs(kernel, 3)
    assert [(run["steps"], run["optimizer.lr, lr"], run["last save"]) for run in runs] == [
        ("5", "0.01", ""),
        ("5", "0.02", ""),
        ("5", "0.01", "end"),
    ]
    assert list(runs[0])[6:] == ["optimizer.lr, lr"]
    kernel.run(f"%ddp runs {runs[1]['run']} --csv out.csv")
    rows = list(csv.DictReader((folder / "out.csv").read_text().splitlines()))
    assert {row["run"] for row in rows} == {runs[1]["run"]} and rows[-1]["step"] == "6"
    assert f"{float(rows[-1]['loss']):.4g}" == runs[1]["last loss"]
    with Kernel(2, cwd=folder, JPY_SESSION_NAME=str(folder / "nb.ipynb")) as later:
        assert last_runs(later, 3)[0] == runs


def test_a_rate_that_is_set_after_the_scheduler_was_made_is_the_one_shown(kernel):
    kernel.run("torch.optim.lr_scheduler.StepLR(opt, 100);")
    for rate in (0.25, 0.5):
        kernel.run(f"opt.param_groups[0]['lr'] = {rate}\nfor _ in range(3): step()")
    runs, _ = last_runs(kernel, 2)
    assert [run["optimizer.lr"] for run in runs] == ["0.25", "0.5"]


def test_a_load_changes_what_is_named_and_otherwise_says_what_it_changed(kernel):
    kernel.run("lr, curves = 1, []\nfor lr in (1,): step(); curves.append(1)\n%ddp save one")
    kernel.run("was = net.bias.item()\nfor lr in (2,): step(); curves.append(2)")
    kernel.run("now = net.bias.item()\n%ddp load one opt, lr")
    kernel.run("assert (net.bias.item(), lr, curves) == (now, 1, [1, 2])")
    kernel.run("%ddp load one model\nassert (net.bias.item(), curves) == (was, [1, 2])")
    assert "`curves`" in kernel.run("%ddp load one").text.partition("It has put back")[2]
    for words, said in [("modle", "Did you mean"), ("model net.bias", "whole variables")]:
        assert said in kernel.attempt(f"%ddp load one {words}").traceback
    assert "rewind the loop" in kernel.fail("if 1:\n    %ddp load one", "UsageError").traceback
    assert "no save" in kernel.fail("if 1:\n    %ddp load nope model", "SaveError").traceback


@pytest.mark.skipif(
    metadata.version("torch").startswith(("2.7.", "2.8.")) and not NCCL,
    reason="FSDP2 sums its gradients on this gloo under torchrun, where the kernel averages them",
)
def test_an_exported_sweep_gives_what_the_notebook_does(kernel, tmp_path):
    cells = [
        IMPORTS + BUILD + HELD,
        "step()",
        "%ddp save base",
        SWEEP + TRIALS,
        "%rank 0 print(results)",
    ]
    expected = [kernel.run(cell) for cell in cells][-1].stdout.removeprefix("[rank 0] ")
    write(tmp_path / "n.ipynb", *cells, "%ddp runs")
    status, said = attempt("ddpkernel", "export", "n.ipynb", "-o", "n.py", cwd=tmp_path)
    assert not status and "only in memory" in said and "`%ddp runs` is left out" in said
    with open(tmp_path / "n.py", "a") as script:  # gloo sometimes aborts as Python exits
        script.write("import sys; sys.stdout.flush(); os._exit(0)\n")
    assert torchrun(2, "n.py", cwd=tmp_path) == expected


def test_a_long_cell_on_a_page_shows_who_waits_for_what(kernel, tmp_path):
    code = f"""
def batches():
    while True: time.sleep(0.05 * rank); yield
for i, _ in zip(range(9999), batches()):
    step()
    ends = torch.tensor(os.path.exists({str(tmp_path / "end")!r}) * 1.0, device=device); dist.all_reduce(ends)
    if ends: break"""
    cell = kernel.send("execute_request", {"code": code, "silent": False}, metadata={"cellId": "c"})
    kernel.until(lambda: re.search(r"step \d+ .* lr 0.1 .* steps/s . about \d+ min", cell.text))
    shares = [[*map(int, found)] for found in re.findall(r"(\d+)% for ranks and (\d+)%", cell.text)]
    (tmp_path / "end").touch()
    assert shares[0][0] > shares[1][0] and shares[1][1] > shares[0][1], cell.text
    [panel] = [
        one for one in kernel.finish(cell).outputs if IS_THE_PANEL in one.get("metadata", {})
    ]
    assert "finished after" in panel["data"]["text/plain"] and len(json.dumps(panel)) < 50_000
    again = kernel.run("%ddp output").outputs
    assert not differences([panel], [], (0, 1), Tolerance()) and again[1]["data"] == panel["data"]


def test_each_load_begins_a_run_and_an_error_after_it_is_not_the_last_ones(kernel):
    kernel.run("rows = torch.utils.data.DistributedSampler(range(8))\n%ddp save zero")
    code = "for trial in (2, 1, 0):\n    %ddp load zero model\n    1 / trial\n    for i in rows: step()"
    assert not kernel.fail(code, "ZeroDivisionError").stderr
    runs, _ = last_runs(kernel, 2)
    assert [(run["steps"], run["ended"], run["trial"]) for run in runs] == [
        ("4", "finished", "2"),
        ("4", "finished", "1"),
    ]
