import pytest
from harness import IMPORTS, PRELOADED, Kernel


@pytest.fixture(scope="session")
def saving_kernel(tmp_path_factory):
    with Kernel(
        cwd=tmp_path_factory.mktemp("saves"), JPY_SESSION_NAME="nb.ipynb", PYTHONPATH=PRELOADED
    ) as running:
        yield running


@pytest.fixture
def kernel(saving_kernel, tmp_path):
    """Two new ranks, which work and save in the test's own directory."""
    saving_kernel.run(
        f"%ddp restart -n 2 --save-every off --save-dir {tmp_path / 'saves'}\n{IMPORTS}\nos.chdir({str(tmp_path)!r})"
    )
    return saving_kernel
