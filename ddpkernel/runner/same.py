"""`--same`: whether a notebook gives at one size what it gives at another. No I/O."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ddpkernel.runner.check import Tolerance, printed_differences

# Sums are taken in another order at each size, and training carries the rounding along.
DEFAULT_TOLERANCE = Tolerance(rtol=1e-3, atol=1e-5)
Weights = Mapping[str, Mapping[str, float]]  # a sample of each parameter, by index


class CellResult(NamedTuple):
    name: str
    outputs: Sequence[Any]  # none if they are not to be compared
    weights: Weights


def first_difference(
    runs: Mapping[int, Sequence[CellResult]], tolerance: Tolerance
) -> tuple[str, str] | None:
    """A headline and details, for the first cell in which any size parts from the first."""
    (size, reference), *others = runs.items()
    for at, expected in enumerate(reference):
        for other, cells in others:
            sizes = f"between {size} and {other} ranks"
            if found := _weight_apart(expected.weights, cells[at].weights, tolerance):
                return f"after {expected.name}, {found[0]} differs {sizes}", found[1]
            if lines := printed_differences(expected.outputs, cells[at].outputs, tolerance):
                return f"{expected.name} prints something else {sizes}", "\n".join(lines)
    return None


def _weight_apart(ours: Weights, theirs: Weights, tolerance: Tolerance) -> tuple[str, str] | None:
    for key in (key for key in ours if key in theirs):
        for index in sorted(ours[key].keys() & theirs[key].keys()):
            one, other = ours[key][index], theirs[key][index]
            close = abs(one - other) <= tolerance.atol + tolerance.rtol * abs(one)
            if not (close or repr(one) == repr(other)):
                return key, f"{key}{index} is {one:.6g}, and then {other:.6g}"
    return None
