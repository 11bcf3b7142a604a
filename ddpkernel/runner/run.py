"""One run of one notebook at one size, from its file to its outcome."""

import ast
import contextlib
import copy
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import nbformat
from nbclient.exceptions import CellExecutionError

from ddpkernel.front.syntax import Command, normalise, parse_cell
from ddpkernel.protocol.errors import ADVICE, UsageError
from ddpkernel.render.ansi import ANSI
from ddpkernel.runner.baselines import keep_other_sizes, read_baselines
from ddpkernel.runner.check import Tolerance, differences
from ddpkernel.runner.client import Client
from ddpkernel.runner.continuing import find_shortcut
from ddpkernel.runner.files import name_cell, read_notebook, write_notebook
from ddpkernel.runner.same import CellResult, first_difference

NO_CHECK_TAGS = {"ddp-no-check", "nbval-ignore-output"}


@dataclass(frozen=True)
class Options:
    backend: str | None = None
    parameters: dict[str, str] = field(default_factory=dict)
    timeout: float | None = None
    check: bool = False
    update: bool = False
    goes_on: bool = False
    allow_no_baseline: bool = False
    warnings: str = "default"  # error fails on any but the kernel's advice, and all on that too
    same: Tolerance | None = None
    tolerance: Tolerance = field(default_factory=Tolerance)


@dataclass
class Outcome:
    path: Path
    ranks: int | None
    status: str = "passed"  # or skipped, failed, differs, no baseline, broken
    summary: str = ""
    details: str = ""
    seconds: float = 0.0
    cells: list[CellResult] = field(default_factory=list)  # for --same

    def set(self, status: str, summary: str, details: str = "") -> None:
        self.status, self.summary, self.details = status, summary, ANSI.sub("", details)


def run_notebook(
    path: Path,
    ranks: int | None,
    options: Options,
    output: Path | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Outcome:
    outcome, started = Outcome(path, ranks), time.monotonic()
    try:
        _Run(outcome, options, progress).carry_out(output)
    except UsageError as error:
        outcome.set("broken", str(error))
    except OSError as error:
        outcome.set("broken", f"it could not be saved: {error}")
    outcome.seconds = time.monotonic() - started
    return outcome


def compare_sizes(outcomes: Sequence[Outcome], tolerance: Tolerance) -> Outcome | None:
    # Of one notebook. None unless two sizes have passed.
    runs = {one.ranks or 0: one.cells for one in outcomes if one.status == "passed"}
    if len(runs) < 2:
        return None
    outcome = Outcome(
        outcomes[0].path, None, summary=f"the same at {', '.join(map(str, runs))} ranks"
    )
    if found := first_difference(runs, tolerance):
        outcome.set("differs", *found)
    return outcome


class _Run:
    def __init__(
        self, outcome: Outcome, options: Options, progress: Callable[[int, int], None]
    ) -> None:
        self._outcome, self._options = outcome, options
        self._saved = read_notebook(outcome.path)
        self._baselines = read_baselines(self._saved) if options.check else {}
        self._stamp = outcome.path.stat().st_mtime_ns
        self._fresh = copy.deepcopy(self._saved)
        self._own_cells = list(self._fresh.cells)  # without the parameters' cell
        for cell in self._own_cells:
            if cell.cell_type == "code":
                cell.outputs, cell.execution_count = [], None
        if options.parameters:
            _inject(self._fresh, options.parameters)
        self._shortcut = find_shortcut(outcome.path, self._fresh.cells) if options.goes_on else None
        forced = {"--ranks": outcome.ranks, "--backend": options.backend}
        flags = [f"{flag}={value}" for flag, value in forced.items() if value]
        total = len(self._fresh.cells)
        self._client = Client(
            self._fresh,
            flags,
            options.timeout,
            lambda at: progress(at + 1, total),
            bool(options.same),
        )

    def carry_out(self, output: Path | None) -> None:
        outcome = self._outcome
        self._execute()
        sizes = [reply.get("world_size") for reply in self._client.replies.values()]
        outcome.ranks = next(filter(None, reversed(sizes)), outcome.ranks)
        self._fresh.metadata["ddpkernel"] = {"world_size": outcome.ranks}
        if outcome.status == "passed" and self._shortcut:
            outcome.summary = f"went on from {self._name(self._shortcut.at)}"
        if outcome.status == "passed" and self._options.warnings != "default":
            self._fail_on_warnings()
        if outcome.status == "passed" and self._options.check:
            self._check()
        if self._options.same:
            outcome.cells = [*map(self._result_of, self._client.replies)]
        if output:
            write_notebook(output, self._fresh)
        if outcome.status == "passed" and self._options.update:
            if outcome.path.stat().st_mtime_ns != self._stamp:
                raise UsageError("it was changed while it ran, so its baseline was not saved")
            self._fresh.cells = self._own_cells
            keep_other_sizes(self._fresh, self._saved, outcome.ranks)
            write_notebook(outcome.path, self._fresh)
            outcome.summary = "baseline saved"

    def _result_of(self, index: int) -> CellResult:
        cell = self._fresh.cells[index]
        tagged_out = NO_CHECK_TAGS.intersection(cell.metadata.get("tags", ()))
        names_the_size = re.search(r"(?m)^\s*%ddp +(resume|continue)", cell.source)
        outputs = [] if tagged_out or names_the_size else cell.outputs
        return CellResult(self._name(index), outputs, self._client.weights.get(index, {}))

    def _name(self, index: int) -> str:
        cell = self._fresh.cells[index]
        own = [at for at, other in enumerate(self._own_cells) if other is cell]
        return name_cell(own[0], cell) if own else "the parameters"

    def _execute(self) -> None:
        try:
            with self._from_the_newest_save():
                self._client.execute(self._outcome.path)
        except CellExecutionError as error:
            cell, name = self._fresh.cells[self._client.index], self._name(self._client.index)
            if error.ename == "RequirementNotMet":
                self._outcome.set("skipped", error.evalue)
                return
            headline = f"{error.ename}: {error.evalue}".splitlines()[0]
            printed = "".join(output.get("text", "") for output in cell.outputs)[-4000:]
            traceback = [line for output in cell.outputs for line in output.get("traceback", ())]
            self._outcome.set("failed", f"{name}: {headline}", printed + "\n".join(traceback))
        except Exception as error:
            name, stacks = self._name(self._client.index), self._client.stacks
            if stacks is None:
                self._outcome.set("failed", f"{name}: the kernel failed: {error}")
            else:
                self._outcome.set("failed", f"{name} took over {self._options.timeout:g} s", stacks)

    @contextlib.contextmanager
    def _from_the_newest_save(self) -> Iterator[None]:
        cells, shortcut = self._fresh.cells, self._shortcut
        sources = [cell.source for cell in cells[: shortcut.at + 1]] if shortcut else []
        for at, cell in enumerate(cells[: len(sources)]):
            cell.source = shortcut.command if shortcut and at == shortcut.at else ""
        try:
            yield
        finally:
            for cell, source in zip(cells, sources, strict=False):
                cell.source = source

    def _fail_on_warnings(self) -> None:
        lines = [
            f"{self._name(index)}: {warning}"
            for index, reply in self._client.replies.items()
            for warning in reply.get("warnings", ())
            if self._options.warnings == "all" or not warning.startswith(ADVICE)
        ]
        if lines:
            self._outcome.set(
                "failed",
                f"{len(lines)} warning(s), with --warnings {self._options.warnings}",
                "\n".join(lines),
            )

    def _check(self) -> None:
        outcome, baselines = self._outcome, self._baselines
        baseline, lacking = baselines.get(outcome.ranks, baselines.get(None)), ""
        if not baselines:
            lacking = "it has no saved outputs. Save some with --update"
        elif baseline is None:
            sizes = ", ".join(map(str, sorted(filter(None, baselines))))
            lacking = f"its baseline is from {sizes} rank(s), and this run had {outcome.ranks}"
        if lacking:
            outcome.set(
                "passed" if self._options.allow_no_baseline else "no baseline",
                f"not compared: {lacking}",
            )
            return
        ranks_of = {
            id(self._fresh.cells[i]): r.get("ranks") for i, r in self._client.replies.items()
        }
        cells = [(at, cell) for at, cell in enumerate(self._own_cells) if cell.cell_type == "code"]
        reports = [
            f"{name_cell(index, cell)} {difference}"
            for (index, cell), saved in zip(cells, baseline or (), strict=True)
            if id(cell) in ranks_of
            and not NO_CHECK_TAGS.intersection(cell.metadata.get("tags", ()))
            for difference in differences(
                saved, cell.outputs, tuple(ranks_of[id(cell)] or (0,)), self._options.tolerance
            )
        ]
        if reports:
            outcome.set("differs", reports[0].partition(":\n")[0], "\n".join(reports))


def _inject(notebook: Any, parameters: dict[str, str]) -> None:
    """After the cell tagged parameters, as papermill does, or else once the ranks are chosen."""
    cells = list(enumerate(notebook.cells, 1))
    tagged = [at for at, cell in cells if "parameters" in cell.metadata.get("tags", ())]
    starts = [at for at, cell in cells if cell.cell_type == "code" and _chooses_ranks(cell.source)]
    source = "\n".join(f"{name} = {_literal(value)}" for name, value in parameters.items())
    cell = nbformat.v4.new_code_cell(source, id="ddpkernel-parameters")
    notebook.cells.insert((tagged or starts or [0])[0], cell)


def _chooses_ranks(source: str) -> bool:
    try:
        steps = parse_cell(normalise(source)).steps
    except UsageError:
        return False
    return any(isinstance(step, Command) and step.name in ("start", "restart") for step in steps)


def _literal(text: str) -> str:
    try:
        ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return repr(text)
    return ast.unparse(ast.parse(text.strip(), mode="eval"))
