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
    group.addoption("--ddp-update", action="store_true", help="save the outputs as baselines")
    group.addoption("--ddp-same", action="store_true", help="compare the sizes with each other")
    group.addoption("--ddp-timeout", type=float, metavar="SECONDS", help="for each cell")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("ddp_notebooks"):
        if sys.platform != "linux":
            raise pytest.UsageError("ddpkernel needs Linux. On Windows, run it in WSL.")
        if len(_sizes(config)) < 2 and config.getoption("ddp_same"):
            raise pytest.UsageError("--ddp-same compares sizes, as in --ddp-ranks 1,2,4.")
        if config.getoption("ddp_update") and config.getoption("ddp_check"):
            raise pytest.UsageError("Give --ddp-update or --ddp-check, not both.")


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
        sizes, option = _sizes(self.config), self.config.getoption
        if option("ddp_same") or (option("ddp_update") and sizes[1:]):  # they need one another
            yield NotebookRun.from_parent(
                self, name=f"{','.join(map(str, sizes))}-ranks", sizes=sizes
            )
            return
        for size in sizes:
            yield NotebookRun.from_parent(
                self, name=f"{size}-ranks" if size else "run", sizes=[size]
            )


class NotebookRun(pytest.Item):
    def __init__(self, *, sizes: list[int | None], **options: Any) -> None:
        super().__init__(**options)
        self._sizes = sizes

    def runtest(self) -> None:
        from ddpkernel.runner.run import Options, compare_sizes, run_notebook
        from ddpkernel.runner.same import DEFAULT_TOLERANCE

        option = self.config.getoption
        options = Options(
            check=option("ddp_check"),
            update=option("ddp_update"),
            timeout=option("ddp_timeout"),
            same=DEFAULT_TOLERANCE if option("ddp_same") else None,
        )
        outcomes = [run_notebook(self.path, size, options) for size in self._sizes]
        outcomes += filter(None, [options.same and compare_sizes(outcomes, options.same)])
        outcome = min(outcomes, key=lambda one: {"skipped": 2, "passed": 1}.get(one.status, 0))
        if outcome.status == "skipped":
            pytest.skip(outcome.summary)
        if outcome.status != "passed":
            pytest.fail(f"{outcome.status}: {outcome.summary}\n{outcome.details}", pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.path.name}, {self.name}"
