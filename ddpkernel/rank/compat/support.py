"""What this torch lacks of all that a rank uses. Versions are probed, and never compared."""

from ddpkernel.rank import patches
from ddpkernel.rank.compat import ddp, fsdp, reductions


def missing(thorough: bool) -> list[str]:
    """A sentence for each thing. Unless `thorough`, it imports nothing that a rank has not."""
    sentences = [patches.describe(patch) for patch in patches.missing(thorough)]
    if reductions.reader() is None:
        sentences.append("This torch hides a collective's reduction, so those are not compared.")
    kinds = {"DDP": ddp.unsupported()} | ({"FSDP2": fsdp.unsupported()} if thorough else {})
    return sentences + [
        f"{why[0].upper()}{why[1:]}, so {kind} models are not reset after a failure."
        for kind, why in kinds.items()
        if why
    ]
