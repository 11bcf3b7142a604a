"""`pytest --ddp-notebooks`. Every pytest run loads this, so it imports the rest only when asked."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ddpkernel")
    group.addoption("--ddp-notebooks", action="store_true", help="run notebooks on ddpkernel")
    group.addoption("--ddp-ranks", metavar="N,N", help="run each at these sizes")
    group.addoption("--ddp-check", action="store_true", help="compare with the saved outputs")
    group.addoption("--ddp-timeout", type=float, metavar="SECONDS", help="for each cell")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("ddp_notebooks"):
        if sys.platform != "linux":
            raise pytest.UsageError("ddpkernel needs Linux. On Windows, run it in WSL.")
        _sizes(config)


def _sizes(config: pytest.Config) -> list[int | None]:
    from ddpkernel.config import parse_sizes
    from ddpkernel.protocol.errors import UsageError

    try:
        return parse_sizes(config.getoption("ddp_ranks"), "--ddp-ranks")
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.File | None:
    if file_path.suffix == ".ipynb" and parent.config.getoption("ddp_notebooks"):
        return NotebookFile.from_parent(parent, path=file_path)
    return None


class NotebookFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        for size in _sizes(self.config):
            yield NotebookRun.from_parent(self, name=f"{size}-ranks" if size else "run", size=size)


class NotebookRun(pytest.Item):
    def __init__(self, *, size: int | None, **options: Any) -> None:
        super().__init__(**options)
        self._size = size

    def runtest(self) -> None:
        from ddpkernel.runner.run import Options, run_notebook

        option = self.config.getoption
        options = Options(check=option("ddp_check"), timeout=option("ddp_timeout"))
        outcome = run_notebook(self.path, self._size, options)
        if outcome.status == "skipped":
            pytest.skip(outcome.summary)
        if outcome.status != "passed":
            pytest.fail(f"{outcome.status}: {outcome.summary}\n{outcome.details}", pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.path.name}, {self.name}"
