import pytest
from harness import PRELOADED, Kernel


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("loops")


@pytest.fixture(scope="module")
def shared(folder):
    notebook = str(folder / "nb.ipynb")
    with Kernel(2, cwd=folder, JPY_SESSION_NAME=notebook, PYTHONPATH=PRELOADED) as running:
        yield running


@pytest.fixture
def kernel(shared):
    if not all(cell.idle for cell in shared.cells.values()):  # the last test failed midway
        shared.manager.restart_kernel(now=True)
        shared.client.wait_for_ready(60)
    shared.cells.clear()
    return shared
