import functools
import os
import shutil
import subprocess
import sys
import tempfile

import pytest
from harness import IMPORTS, NCCL, Kernel
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=200,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# test_notebooks.py and test_releases.py run these, and look at their outputs too.
collect_ignore = [
    *(f"notebooks/{n}.ipynb" for n in ("failures", "mistakes", "tour")),
    "tests/releases",
]


def pytest_configure(config):
    """Keeps the tests and notebooks away from the user's own Jupyter and IPython files."""
    if NCCL and not has_gpu():
        raise pytest.UsageError("TEST_ON_NCCL needs a GPU that this torch can use.")
    home = tempfile.TemporaryDirectory(prefix="ddp-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(home.cleanup)
    for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
        os.environ[name] = tempfile.mkdtemp(dir=home.name)


def pytest_itemcollected(item):
    if item.path.name == "debugging.ipynb":
        item.add_marker("extended")


def pytest_runtest_setup(item):
    if NCCL and item.get_closest_marker("gloo_only"):
        pytest.skip("is of gloo's own behaviour")
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")


@functools.cache
def has_gpu():
    ask = [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]
    return (
        bool(shutil.which("nvidia-smi")) and not subprocess.run(ask, capture_output=True).returncode
    )


def shared_kernel(ranks):
    # Not wider: which files share a worker is chance, and cells leave filters and imports behind.
    @pytest.fixture(scope="module")
    def kernel(tmp_path_factory):
        directory = tmp_path_factory.mktemp("nb")
        with Kernel(ranks, cwd=directory, TMPDIR=str(directory)) as running:
            yield running

    return kernel


shared_two, shared_four = shared_kernel(2), shared_kernel(4)


def emptied(kernel):
    if not all(cell.idle for cell in kernel.cells.values()):  # the last test failed midway
        kernel.manager.restart_kernel(now=True)
        kernel.client.wait_for_ready(60)
    kernel.cells.clear()
    # Frozen, or each reset would spend a second collecting among torch's own objects.
    kernel.run("%reset -f\n__import__('gc').freeze()")
    kernel.run(IMPORTS)
    return kernel


@pytest.fixture
def two(shared_two):
    return emptied(shared_two)


@pytest.fixture
def four(shared_four):
    return emptied(shared_four)
