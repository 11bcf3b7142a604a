"""What ranks report of training as it goes, for the panel and `%ddp runs`."""

from msgspec import Struct


class Pace(Struct, frozen=True, array_like=True):
    """Where a rank's time goes. The seconds of `operations` count from the step's beginning."""

    since: float  # seconds since the last of these
    loading: float  # of those, in its loaders
    step: float  # the seconds that this step took
    operations: list[tuple[int, float]]  # each with a key that its other ranks give it too
    memory: int
    done: float | None  # the share of its loops


class Sample(Struct, frozen=True, array_like=True):
    """One optimizer step. Ranks choose the same ones."""

    run: int  # counts those of this cell
    optimizer: str
    step: int
    seconds: float  # since the run began in this cell
    loss: str  # its repr, since JSON has no NaN. Empty if there was none
    backwards: int  # whose losses that is the sum of
    is_unscaled: bool  # a GradScaler's factor has been divided out
    rate: float | None
    pace: Pace | None
    settings: dict[str, str] | None  # when they are news
    ends_the_run: bool = False  # and stands for no step
