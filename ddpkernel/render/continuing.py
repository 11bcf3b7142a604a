"""What the kernel says of `%ddp continue`."""

from collections.abc import Iterable, Sequence

from ddpkernel.protocol.continuing import Standing
from ddpkernel.render.labels import at_most

COMMAND = "`%ddp continue`"


def place(standing: Standing) -> str:
    step = f"step {standing.step:,}"
    return f"{standing.where} ({step})" if standing.where else step


def _differences(standings: Iterable[Standing], more: Sequence[str] = ()) -> str:
    found = [*dict.fromkeys(text for one in standings for text in one.differs), *more]
    return f" It may differ from an undisturbed run: {'; '.join(at_most(found, 4))}." * bool(found)


def offer(leader: Standing, standings: Iterable[Standing]) -> str:
    return f"{COMMAND} goes on from {place(leader)}.{_differences(standings)}"


def going_on(
    leader: Standing, standings: Sequence[Standing], skipped: int | None, more: Sequence[str]
) -> str:
    without = "" if skipped is None else f", without batch {skipped:,}"
    changed = dict.fromkeys(f"`{name}`" for one in standings for name in one.changed)
    kept = f", with your changes to {', '.join(at_most([*changed], 8))}" * bool(changed)
    return f"Going on from {place(leader)}{without}{kept}.{_differences(standings, more)}"


def cannot_from_a_save(name: str, obstacle: str) -> str:
    return f"{COMMAND} can't go on from the save `{name}`: {obstacle}. `%ddp resume` still works."


def retrying(cause: str, attempt: int, retries: int) -> str:
    return f"{cause}. Trying again ({attempt} of {retries})."


def gave_up(step: int) -> str:
    return f"It has failed twice at step {step:,}, so it is not tried again."
