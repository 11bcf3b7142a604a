import pytest
from harness import Kernel


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("loops")


@pytest.fixture(scope="module")
def shared(folder):
    with Kernel(2, cwd=folder, JPY_SESSION_NAME=str(folder / "nb.ipynb")) as running:
        yield running


@pytest.fixture
def kernel(shared):
    if not all(cell.idle for cell in shared.cells.values()):  # the last test failed midway
        shared.manager.restart_kernel(now=True)
        shared.client.wait_for_ready(60)
    shared.cells.clear()
    return shared
