"""Names the parameters that DDP's errors give only by their indices."""

import re
from typing import Any

from ddpkernel.boundary import contained
from ddpkernel.rank import frames
from ddpkernel.rank.compat import ddp

_INDICES = re.compile(
    r"did not receive grad for rank \d+: ([\d ]+)|Parameter at index (\d+) has"
    r"|params\[(\d+)\] in this"
)
_MOST_NAMED = 20


def explain(error: BaseException, models: list[Any]) -> tuple[str, ...]:
    """`models` are all of the rank's. An error in a backward doesn't pass through its own."""
    with contained:
        if match := _INDICES.search(str(error)):
            [model] = list(ddp.models_on(frames.passed_by(error)))[-1:] or models
            names, indices = ddp.reduced_names(model), "".join(filter(None, match.groups())).split()
            named = ", ".join(f"{at} is {names[int(at)]}" for at in indices[:_MOST_NAMED])
            return (f"Of the parameters above, {named}{', ...' * (len(indices) > _MOST_NAMED)}.",)
    return ()
