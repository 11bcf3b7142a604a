import os
import subprocess
import tempfile

import pytest
from harness import IMPORTS, Kernel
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
collect_ignore = ["notebooks/failures.ipynb", "notebooks/tour.ipynb", "tests/releases"]


def pytest_configure(config):
    """Keeps the tests and notebooks away from the user's own Jupyter and IPython files."""
    home = tempfile.TemporaryDirectory(prefix="ddp-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(home.cleanup)
    for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
        os.environ[name] = tempfile.mkdtemp(dir=home.name)


def pytest_itemcollected(item):
    if item.path.name == "debugging.ipynb":
        item.add_marker("extended")


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        try:
            listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
        except OSError:
            listing = ""
        if listing.count("UUID: GPU-") < marker.args[0]:
            pytest.skip(f"needs {marker.args[0]} GPU(s)")


def shared_kernel(ranks):
    @pytest.fixture(scope="session")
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
