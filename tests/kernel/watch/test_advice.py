"""Warnings and advice on code as people write it: each is true, and silence is too."""

import pytest

BUILD = """
from torch.utils.data import *
torch.manual_seed(0); net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device); model = DDP(net)
opt = torch.optim.SGD(model.parameters(), 0.1); torch.manual_seed(rank)
def step(model): opt.zero_grad(); model(torch.randn(4, 4, device=device)).square().sum().backward(); opt.step()
"""
# As much of each library as the kernel looks at, under its name.
LIBRARIES = {
    "sklearn/__init__.py": "",
    "sklearn/model_selection.py": """
import random
def train_test_split(rows, random_state=None):
    rows = random.Random(random_state).sample(rows, len(rows))
    return [rows[:50], rows[50:]]
""",
    "utils/tensorboard/__init__.py": "from .writer import SummaryWriter",
    "utils/tensorboard/writer.py": """
class SummaryWriter:
    def __init__(self, log_dir): self.log_dir = log_dir
    def add_scalar(self, tag, value, step): pass
""",
}


@pytest.fixture
def kernel(two):
    two.run(BUILD)
    return two


@pytest.mark.parametrize(
    "code",
    [
        "import tempfile\nwith tempfile.NamedTemporaryFile('w', dir={!r}): pass",
        "random_split(TensorDataset(torch.eye(4).to_sparse()), [2, 2], torch.Generator().manual_seed(0));",
        "class Rows(list): tensors = None\nrandom_split(Rows(range(4)), [2, 2], torch.Generator().manual_seed(0));",
        "class Odd(list): pass\nodd = Odd([1, 2]); odd.tensors = [torch.ones(())]\nrandom_split(odd, [1, 1], torch.Generator().manual_seed(0));",
        "os.environ.setdefault('KMP_INIT_AT_FORK', 'FALSE');",  # as importing scikit-learn does
        "with torch.no_grad(): list(DistributedSampler(range(6)))",
        "for i in DistributedSampler(range(5)): step(model)",
    ],
)
def test_silence(kernel, code, tmp_path):
    assert kernel.run(code.format(str(tmp_path))).text == ""


@pytest.mark.parametrize("how", ["with torch.no_grad(): ", "model.eval(); "])
def test_an_evaluation_that_counts_an_item_twice(kernel, how):
    said = kernel.run(f"{how}seen = list(DistributedSampler(range(5)))").stderr
    assert "repeats 1 of its 5 items" in said


@pytest.fixture
def libraries(tmp_path):
    for name, text in LIBRARIES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def test_one_curve_from_every_rank(kernel, libraries):
    kernel.run(
        f"torch.utils.__path__.insert(0, {str(libraries / 'utils')!r})\n"
        "from torch.utils.tensorboard import SummaryWriter; del torch.utils.__path__[0]"
    )
    said = kernel.run("SummaryWriter('runs').add_scalar('loss', 1, 1)").stderr
    assert "Ranks 0-1 all log 'loss' to runs" in said
    for quiet in ("f'runs/{rank}').add_scalar('loss'", "'runs').add_scalar(f'loss/{rank}'"):
        assert not kernel.run(f"SummaryWriter({quiet}, 1, 1)").stderr
    kernel.run("for name in [n for n in sys.modules if 'tensorboard' in n]: del sys.modules[name]")


def test_an_unseeded_split_of_another_library(kernel, libraries):
    kernel.run(
        f"sys.path.insert(0, {str(libraries)!r})\nfrom sklearn.model_selection import train_test_split; del sys.path[0]"
    )
    assert "random_state=0" in kernel.run("train_test_split(list(range(99)));").stderr
    assert not kernel.run("train_test_split(list(range(99)), random_state=0);").stderr
    assert not kernel.run("train_test_split(list(range(rank, 99 + rank)));").stderr
    kernel.run("del sys.modules['sklearn'], sys.modules['sklearn.model_selection']")


def test_validation_through_the_wrapper_on_one_rank(kernel):
    code = "step(model)\nif rank == 0:\n    model.eval(); model(torch.ones(2, 4, device=device)).sum().item()"
    said = kernel.fail(code, "CollectiveDeadlock").traceback
    assert "[rank 0] evaluated through the DDP wrapper" in said and "`model.module(x)`" in said
    assert "join()" not in said and ".eval();\n" not in said and "%rank 0 model.train()" in said


def test_a_deadlock_names_the_error_that_one_rank_caught(kernel):
    code = """
for i in range(4):
    try:
        if rank and i == 2: raise torch.OutOfMemoryError('no room')
        step(model)
    except torch.OutOfMemoryError:
        continue"""
    said = kernel.fail(code, "CollectiveDeadlock").traceback
    assert "[rank 1] had caught an error, and gone on: OutOfMemoryError: no room (cell" in said


def test_a_module_that_is_passed_in_place_of_its_wrapper(kernel):
    said = kernel.run("def epoch(m):\n    for i in range(3): step(m)\nepoch(model.module)").stderr
    assert said.endswith("at line 3: epoch(model.module)\n")
    kernel.run(said.split("`")[-2] + "\n%ddp compare list(model.parameters()) --assert")


def test_a_flag_that_differs_by_design_is_never_made_equal(kernel):
    kernel.run("state = {'leads': True}")
    code = "state['leads'] = rank == 0\nstep(model); 1 / rank; dist.barrier()"
    assert "leads" not in kernel.fail(code, "ZeroDivisionError").traceback.rpartition("by zero")[2]
