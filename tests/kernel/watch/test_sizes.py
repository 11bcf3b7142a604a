import nbformat
import pytest
from notebook_runs import attempt, write

SETUP = """
import torch, torch.nn as nn, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
torch.manual_seed(0)
data, net = torch.randn(20, 8), nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 2))
data, net = data.to(device), net.to(device)
model = fully_shard(net) if fault == "sharded" else nn.parallel.DistributedDataParallel(net)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
"""
TRAIN = """
batches = data[rank::world_size].split(8 // world_size)
for x in batches[: -1 if fault == "dropped" and world_size > 1 else None]:
    loss = model(x).square().mean() / (world_size if fault == "scale" else 1)
    opt.zero_grad(); loss.backward(); opt.step()
"""
REPORT = """
total = loss.detach().clone(); dist.all_reduce(total)
print(f"loss {total.item() / (1 if fault == 'sum' else world_size):.4f}")
"""


def run(directory, *arguments):
    return attempt("ddpkernel", "run", "n.ipynb", *arguments, cwd=directory)


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        pytest.param("sharded", 0, "the same at 1, 2 ranks", marks=pytest.mark.extended),
        pytest.param("sum", 1, "cell 4 (total = ", marks=pytest.mark.extended),
        ("scale", 1, "0.weight differs between 1 and 2 ranks"),
        pytest.param("dropped", 1, "after cell 3", marks=pytest.mark.extended),
    ],
)
def test_same_names_where_sizes_part(tmp_path, fault, status, words):
    cells = ("", "parameters"), SETUP, TRAIN, REPORT, ("print(world_size)", "ddp-no-check")
    write(tmp_path / "n.ipynb", *cells)
    result, said = run(tmp_path, "--ranks", "1,2", "--same", "-p", "fault", fault)
    assert (result, words in said) == (status, True), said


def test_each_size_has_a_baseline_and_advice_fails_only_when_asked(tmp_path):
    path = write(tmp_path / "n.ipynb", "print(world_size)", "open('f', 'w').close()")
    pytest_run = "pytest", "--ddp-notebooks", "--ddp-ranks", "1,2", "n.ipynb"
    assert attempt(*pytest_run, "--ddp-update", cwd=tmp_path)[0] == 0
    assert run(tmp_path, "-n", "1,2", "--check", "--warnings", "error")[0] == 0
    notebook = nbformat.read(path, 4)
    notebook.metadata.ddpkernel.baselines["1"][0][0]["text"] = "7\n"
    nbformat.write(notebook, path)
    status, said = run(tmp_path, "-n", "1,2", "--check", "--warnings", "all")
    assert status == 1 and "- 7\n+ 1" in said and "TrainingWarning" in said, said
    status, said = attempt(*pytest_run, "--ddp-same", cwd=tmp_path)
    assert status == 1 and "prints something else" in said, said
