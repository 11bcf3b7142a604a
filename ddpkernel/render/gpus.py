"""What a failed cell's error says of GPUs: their memory, their queued work, and their loss."""

from ddpkernel.protocol.incidents import Incident
from ddpkernel.protocol.ranksets import name_ranks
from ddpkernel.protocol.training import MemoryUse
from ddpkernel.render.labels import agree, alike, at_most, label, quoted
from ddpkernel.render.sources import Sources
from ddpkernel.render.tables import size_text

_WORTH_EXPLAINING = 0.1  # of all that a rank holds


def about_memory(incident: Incident) -> list[str]:
    lines = [
        f"{label(ranks)} {agree(ranks, 'holds', 'each hold')} {text}"
        for ranks, text in alike({rank: _holding(use) for rank, use in incident.memory.items()})
    ]
    lines = at_most(lines, 8)
    if incident.memory:
        lines.append("What only the traceback holds is freed by the next cell that isn't %debug.")
    for ranks, names in alike({r: f.kept for r, f in incident.failures.items() if f.kept}):
        where = "" if len(ranks) == len(incident.activity) else f" on {name_ranks(ranks)}"
        kept = ", ".join(at_most([f"`_kept.{name}`" for name in names], 8))
        lines.append(
            f"What the function was training is kept{where} as {kept}, beside its other locals. "
            "Give it a name before you run the function again."
        )
    return lines


def _holding(use: MemoryUse) -> str:
    parts = [f"{name} {size_text(size)}" for name, size in use.largest]
    if use.elsewhere > use.held * _WORTH_EXPLAINING:
        graphs = f", such as the graph of {', '.join(use.with_graphs[:4])}" * bool(use.with_graphs)
        parts.append(f"{size_text(use.elsewhere)} in no variable{graphs}")
    return f"{size_text(use.held)} on the GPU" + (f": {'; '.join(parts)}." if parts else ".")


def about_queued_work(incident: Incident, sources: Sources) -> list[str]:
    lines = at_most(
        [
            f"On {name_ranks(ranks)}, {op.call.op} ({sources.describe(op.site)}) has no result. "
            "NCCL lets the code after it run on meanwhile, so don't trust what that computed."
            for ranks, op in alike(incident.ran_past, lambda op: (op.call.op, op.site))
        ],
        4,
    )
    if named := quoted(incident.reset_graphs):
        lines.append(
            f"{named} must be captured again. It held a "
            "collective, so it had to be emptied for the repair."
        )
    if "" in incident.reset_graphs:
        lines.append(
            "CUDA graphs that held a collective had to be emptied for the repair. "
            "Capture them again. For those of torch.compile, call torch.compiler.reset()."
        )
    return lines


def about_lost_gpus(incident: Incident) -> list[str]:
    """It takes the place of "Variables are kept"."""
    lost = tuple(sorted(incident.lost_gpus))
    others = sorted(incident.activity.keys() - set(lost) - incident.deaths.keys())
    error = incident.lost_gpus[lost[0]].removeprefix("CUDA error: ")
    has, its = agree(lost, "has its", "have their").split()
    lines = [
        f"{name_ranks(lost).capitalize()} {has} lost every tensor on {its} GPU, and can't use it "
        f"or a group on it again ({error}). What is on the CPU is still there"
        + (f", and so are the variables of {name_ranks(others)}." if others else "."),
    ]
    lines += (
        [] if incident.continue_offer else [incident.resume or "`%ddp restart` gives new ranks."]
    )
    late = (
        "CUDA reports such an error late, at any later line. With `--env CUDA_LAUNCH_BLOCKING=1` "
        "after that command, it is raised at the true one."
    )
    late = late.replace("that command", "the command below") if incident.continue_offer else late
    return lines if incident.launch_blocking else [*lines, late]
