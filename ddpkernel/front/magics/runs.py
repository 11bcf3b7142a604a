"""`%ddp runs`."""

import csv
import re
from pathlib import Path

from ddpkernel.analysis import runs_report
from ddpkernel.front.context import Context, Run
from ddpkernel.front.syntax import Command
from ddpkernel.protocol.errors import UsageError, suggest
from ddpkernel.protocol.ranksets import format_ranks

_MOST_SHOWN = 16


async def prepare_runs(context: Context, command: Command) -> Run:
    ranges, file = _read(command.words)

    async def run() -> None:
        history = context.saves.history
        if not (known := {one.number: one for one in history.runs}):
            context.publisher.print(
                "There are no runs yet. Any cell that steps an optimizer makes one."
            )
            return
        for numbers in (one for one in ranges if not any(number in one for number in known)):
            raise UsageError(
                f"There is no run {numbers.start}. The runs are {format_ranks(known)}."
            )
        chosen = [one for n, one in known.items() if not ranges or any(n in one for one in ranges)]
        shown = chosen if ranges else chosen[-_MOST_SHOWN:]
        context.publisher.show(
            runs_report.report(shown, history.last_saves(), len(chosen) - len(shown))
        )
        if file:
            path = context.saves.catalogue.notebook.directory / Path(file).expanduser()
            try:
                with open(path, "w", newline="", encoding="utf-8") as out:
                    csv.writer(out).writerows(runs_report.csv_rows(chosen))
            except OSError as error:
                raise UsageError(f"{file} can't be written: {error.strerror}.") from None
            context.publisher.print(f"Wrote {file}.")

    return run


def _read(words: list[str]) -> tuple[list[range], str]:
    ranges, file, pending = list[range](), "", list(words)
    while pending:
        flag, equals, value = (word := pending.pop(0)).partition("=")
        if flag == "--csv":
            if not (file := value if equals else "".join(pending[:1])):
                raise UsageError("--csv of %ddp runs needs the name of a file.")
            del pending[: not equals]
        elif word.startswith("--"):
            raise UsageError(f"%ddp runs has no option {word!r}. {suggest(flag, ['--csv'])}")
        else:
            ranges += map(_numbers, filter(None, word.split(",")))
    return ranges, file


def _numbers(word: str) -> range:
    if not (found := re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", word)):
        raise UsageError(f"%ddp runs takes the numbers of runs, as in 2 5 or 2-5, not {word!r}.")
    return range(int(found[1]), int(found[2] or found[1]) + 1)
