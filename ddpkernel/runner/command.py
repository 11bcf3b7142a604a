"""`ddpkernel run`."""

import keyword
import os
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

from ddpkernel import config
from ddpkernel.protocol.errors import UsageError
from ddpkernel.runner import reports
from ddpkernel.runner.check import Tolerance
from ddpkernel.runner.files import find_notebooks, write_atomically
from ddpkernel.runner.run import Options, Outcome, compare_sizes, run_notebook
from ddpkernel.runner.same import DEFAULT_TOLERANCE


def run_command(arguments: Namespace) -> int:
    sizes, options = config.parse_sizes(arguments.ranks, "--ranks"), _options(arguments)
    if options.same and len(sizes) < 2:
        raise UsageError("--same compares sizes with each other, as in --ranks 1,2,4 --same.")
    if options.goes_on and len(sizes) > 1:
        raise UsageError("--continue takes up one run, so it takes one size.")
    notebooks = list(
        dict.fromkeys(found for path in arguments.paths for found in find_notebooks(path))
    )
    if not notebooks:
        raise UsageError(f"There is no notebook in {', '.join(map(str, arguments.paths))}.")
    runs = [(path, size) for path in notebooks for size in sizes]
    outputs = [_output(arguments.output, path, size, notebooks, len(sizes)) for path, size in runs]
    for written in filter(None, [*outputs, arguments.junit]):
        if written.resolve() in {path.resolve() for path in notebooks}:
            raise UsageError(f"{written} is an input. Only --update writes to one.")

    outcomes: list[Outcome] = []
    for (path, size), output in zip(runs, outputs, strict=True):
        if any(o.path == path and o.status == "broken" for o in outcomes):
            continue
        progress = partial(_show_progress, reports.title(Outcome(path, size)))
        outcomes.append(outcome := run_notebook(path, size, options, output, progress))
        _say(outcome)
        if options.same and size == sizes[-1]:
            compared = compare_sizes([one for one in outcomes if one.path == path], options.same)
            if compared:
                outcomes.append(compared)
                _say(compared)
    print(f"\n{reports.summary(outcomes)}")
    if arguments.junit:
        try:
            write_atomically(arguments.junit, reports.junit(outcomes))
        except OSError as error:
            raise UsageError(f"{arguments.junit} can't be written: {error.strerror}.") from None
    return reports.exit_code(outcomes)


def _say(outcome: Outcome) -> None:
    said = f"{reports.title(outcome)}: {outcome.status}" + (
        outcome.summary and f": {outcome.summary}"
    )
    if sys.stderr.isatty():
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
    print("\n".join(filter(None, [said, outcome.details])), flush=True)


def _options(arguments: Namespace) -> Options:
    parameters = dict(arguments.parameters)
    for name in parameters:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise UsageError(
                f"-p takes a variable's name and then its value, and {name!r} is no name."
            )
    for name in ("timeout", "rtol", "atol"):
        if not 0 <= (getattr(arguments, name) or 0) < float("inf"):
            raise UsageError(f"--{name} must be a number from 0 up.")
    given = {
        n: getattr(arguments, n) for n in ("rtol", "atol") if getattr(arguments, n) is not None
    }
    return Options(
        backend=arguments.backend,
        parameters=parameters,
        timeout=arguments.timeout,
        check=arguments.check,
        update=arguments.update,
        goes_on=arguments.goes_on,
        allow_no_baseline=arguments.allow_no_baseline,
        warnings=arguments.warnings,
        tolerance=Tolerance()._replace(**given),
        same=DEFAULT_TOLERANCE._replace(**given) if arguments.same else None,
    )


def _output(
    place: Path | None, notebook: Path, size: int | None, notebooks: list[Path], sizes: int
) -> Path | None:
    if place is None:
        return None
    if place.suffix == ".ipynb":
        if len(notebooks) * sizes > 1:
            raise UsageError("With several runs, --output takes a directory.")
        return place
    common = os.path.commonpath([os.path.abspath(path.parent) for path in notebooks])
    relative = Path(os.path.relpath(notebook, common))
    return place / (relative.with_suffix(f".{size}-ranks.ipynb") if sizes > 1 else relative)


def _show_progress(title: str, cell: int, cells: int) -> None:
    start, end = ("\r\x1b[K", "") if sys.stderr.isatty() else ("", "\n")
    print(f"{start}{title}: cell {cell} of {cells}", end=end, file=sys.stderr, flush=True)
